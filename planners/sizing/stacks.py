"""Groups shards into the arrays that engines allocate."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.buffers import LANES, round_up
from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.tables import (
    DTYPE_BYTES,
    OPTIMIZER_STATE,
    SUMS_OVER_ROW,
    Slot,
    Table,
    row_bytes,
)
from tpurec.planners.spec.topologies import GIB

MAX_ARRAY_BYTES = 16 * GIB
"""The TPU compiler's limit for one array on one device."""

MAX_ROWS = 2**31 - 2**20
"""Rows on a device are numbered in int32, with room above them for padding."""


class StackKind(NamedTuple):
    """What tables must have in common to share an array and a kernel call.

    `width` is the stored one, which on SparseCore is `shard_width` with padding.
    """

    collection: str
    engine: str
    width: int
    dtype: str
    optimizer: str
    replicated: bool
    split_columns: bool
    shard_width: int = 0

    @property
    def on_sparsecore(self) -> bool:
        return self.engine == "sparsecore"

    @property
    def sums_across_shards(self) -> bool:
        return self.split_columns and self.optimizer in SUMS_OVER_ROW

    def is_per_row(self, slot: Slot) -> bool:
        return OPTIMIZER_STATE[self.optimizer].get(slot) == "row"

    def dtype_of(self, slot: Slot) -> str:
        return self.dtype if slot == "weight" else "float32"

    def words(self, slot: Slot) -> int:
        """A row's size in 32-bit words."""
        return (
            1 if self.is_per_row(slot) else -(-self.width * DTYPE_BYTES[self.dtype_of(slot)] // 4)
        )


@dataclass(frozen=True)
class Piece:
    """A shard inside a stack. `offsets` holds its first row on each of its devices.

    On SparseCore the shards are laid end to end and the whole is spread over the cores, so there
    is one offset, and `rows` counts those of all devices.
    """

    table: str
    columns: range
    devices: range
    rows: int
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Stack:
    """One array for each slot, spanning the mesh, with the same number of rows on every device."""

    kind: StackKind
    num_devices: int
    rows_per_device: int
    pieces: tuple[Piece, ...]
    cores: int = 1  # SparseCores of a device, each with an equal run of its rows

    @cached_property
    def pieces_by_table(self) -> dict[str, list[Piece]]:
        pieces = defaultdict(list)
        for piece in self.pieces:
            pieces[piece.table].append(piece)
        return dict(pieces)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return ("weight", *OPTIMIZER_STATE[self.kind.optimizer])

    @property
    def bytes_per_device(self) -> int:
        kind = self.kind
        return self.rows_per_device * row_bytes(kind.width, kind.dtype, kind.optimizer)

    @property
    def bucketizes_ids(self) -> bool:
        """Whether the host sorts ids by owner, for an exchange of our own."""
        return self.peers > 1 and not self.kind.on_sparsecore

    @property
    def peers(self) -> int:
        """How many devices each device asks for rows: all, or only itself."""
        return 1 if self.kind.replicated else self.num_devices

    def owners(self, piece: Piece) -> int:
        """How many devices, or cores, a piece's rows are spread over. A replica has them all."""
        return 1 if self.kind.replicated else len(piece.devices) * self.cores

    def runs(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The device and the first row of each run. Run k has the ids k, k + owners, and so on."""
        if not self.kind.on_sparsecore:
            return np.array(piece.devices), np.array(piece.offsets)
        row, core = np.divmod(piece.offsets[0] + np.arange(self.owners(piece)), self.owners(piece))
        return core // self.cores, core % self.cores * (self.rows_per_device // self.cores) + row

    def shape(self, slot: Slot) -> tuple[int, ...]:
        rows = self.num_devices * self.rows_per_device
        return (rows,) if self.kind.is_per_row(slot) else (rows, self.kind.width)


def stack_kind(placement: Placement) -> StackKind:
    table, width = placement.table, placement.shard_width
    return StackKind(
        table.collection,
        placement.engine,
        round_up(width, sparsecore.ALIGNMENT) if placement.engine == "sparsecore" else width,
        table.dtype,
        table.optimizer,
        placement.replicated,
        len(placement.shards) > 1,
        width,
    )


def build_stacks(
    placements: Iterable[Placement], num_devices: int, sparsecores: int = 0
) -> list[Stack]:
    """Stack tables in order. A table's shards stay together, since its rows reduce across them.

    `sparsecores` is the number on each device; with none, they are emulated.
    """
    by_kind = defaultdict(list)
    for placement in placements:
        by_kind[stack_kind(placement)].append(placement)

    stacks = []
    for kind, members in by_kind.items():
        cores = (sparsecores or sparsecore.EMULATED_CORES) if kind.on_sparsecore else 1
        empty = np.zeros(1 if kind.on_sparsecore else num_devices, np.int64)
        limit = row_limit(kind, num_devices)
        groups: list[tuple[int, list[Piece]]] = []
        used = empty
        for placement in members:
            added, used = _append(placement, used)
            if not groups or _rows_per_device(kind, used, num_devices, cores) > limit:
                added, used = _append(placement, empty)
                groups.append((0, []))
            rows = _rows_per_device(kind, used, num_devices, cores)
            if rows > limit:
                raise ValueError(past_array_limit(placement.table, placement.sharding, rows, limit))
            groups[-1][1].extend(added)
            groups[-1] = (rows, groups[-1][1])
        stacks += [Stack(kind, num_devices, rows, tuple(own), cores) for rows, own in groups]
    return stacks


def past_array_limit(table: Table, sharding: str, rows: int, limit: int) -> str:
    return (
        f"Table {table.path!r} would put {rows:,} rows on one device as {sharding}. At its width "
        f"one array holds {limit:,} (16 GiB, or 2^31 rows). Shard it row_wise or on more devices."
    )


def _append(placement: Placement, used: np.ndarray) -> tuple[list[Piece], np.ndarray]:
    used = used.copy()
    pieces = []
    for shard in placement.shards:
        rows = placement.rows_per_device(shard)
        if placement.engine == "sparsecore":
            rows = placement.table.num_embeddings
        on_shard = used[shard.devices.start : shard.devices.stop]
        offsets = tuple(on_shard.tolist())
        pieces.append(Piece(placement.table.name, shard.columns, shard.devices, rows, offsets))
        on_shard += rows
    return pieces, used


def _rows_per_device(kind: StackKind, used: np.ndarray, num_devices: int, cores: int) -> int:
    if not kind.on_sparsecore:
        return int(used.max())
    return round_up(int(used[0]), num_devices * cores * LANES) // num_devices


def row_limit(kind: StackKind, num_devices: int) -> int:
    """The most rows that one stack may have on a device."""
    rows = MAX_ROWS // num_devices if kind.on_sparsecore else MAX_ROWS
    if kind.engine == "host":
        return rows
    widest = max(kind.words(slot) for slot in ("weight", *OPTIMIZER_STATE[kind.optimizer]))
    return min(rows, MAX_ARRAY_BYTES // (4 * widest) - 2 * LANES)
