"""Groups shards into the arrays that engines allocate."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpurec.planners.placements import Placement
from tpurec.planners.tables import DTYPE_BYTES, OPTIMIZER_STATE, Slot, row_bytes
from tpurec.planners.topologies import GIB

MAX_ARRAY_BYTES = 16 * GIB
"""The TPU compiler's limit for one array on one device."""

MAX_ROWS = 2**31 - 2**20
"""Rows on a device are numbered in int32, with room above them for padding."""


class StackKind(NamedTuple):
    """What tables must have in common to share an array and a kernel call."""

    collection: str
    engine: str
    width: int
    dtype: str
    optimizer: str
    replicated: bool
    split_columns: bool


@dataclass(frozen=True)
class Piece:
    """A shard inside a stack. `offsets` holds its first row on each of its devices."""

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
    def peers(self) -> int:
        """How many devices each device asks for rows: all, or only itself."""
        return 1 if self.kind.replicated else self.num_devices

    def owners(self, piece: Piece) -> int:
        """How many devices a piece's rows are dealt over. A replica has them all."""
        return 1 if self.kind.replicated else len(piece.devices)

    def shape(self, slot: Slot) -> tuple[int, ...]:
        rows = self.num_devices * self.rows_per_device
        per_row = OPTIMIZER_STATE[self.kind.optimizer].get(slot) == "row"
        return (rows,) if per_row else (rows, self.kind.width)


def stack_kind(placement: Placement) -> StackKind:
    table = placement.table
    return StackKind(
        table.collection,
        placement.engine,
        placement.shard_width,
        table.dtype,
        table.optimizer,
        placement.replicated,
        split_columns=len(placement.shards) > 1,
    )


def build_stacks(placements: Iterable[Placement], num_devices: int) -> list[Stack]:
    """Stack tables in order. A table's shards stay together, since its rows reduce across them."""
    by_kind = defaultdict(list)
    for placement in placements:
        by_kind[stack_kind(placement)].append(placement)

    stacks = []
    for kind, members in by_kind.items():
        pieces: list[Piece] = []
        used = np.zeros(num_devices, np.int64)
        for placement in members:
            added, grown = _append(placement, used)
            if pieces and grown.max() > _row_limit(kind):
                stacks.append(Stack(kind, num_devices, int(used.max()), tuple(pieces)))
                pieces = []
                added, grown = _append(placement, np.zeros_like(used))
            if grown.max() > _row_limit(kind):
                raise ValueError(
                    f"Table {placement.table.path!r} would put {grown.max():,} rows on one device "
                    f"as {placement.sharding}. At its width one array holds {_row_limit(kind):,} "
                    "(16 GiB, or 2^31 rows). Shard it row_wise, or over more devices."
                )
            pieces += added
            used = grown
        stacks.append(Stack(kind, num_devices, int(used.max()), tuple(pieces)))
    return stacks


def _append(placement: Placement, used: np.ndarray) -> tuple[list[Piece], np.ndarray]:
    used = used.copy()
    pieces = []
    for shard in placement.shards:
        rows = placement.rows_per_device(shard)
        on_shard = used[shard.devices.start : shard.devices.stop]
        offsets = tuple(on_shard.tolist())
        pieces.append(Piece(placement.table.name, shard.columns, shard.devices, rows, offsets))
        on_shard += rows
    return pieces, used


def _row_limit(kind: StackKind) -> int:
    has_wide_state = "element" in OPTIMIZER_STATE[kind.optimizer].values()
    itemsize = 4 if has_wide_state else DTYPE_BYTES[kind.dtype]
    return min(MAX_ROWS, (MAX_ARRAY_BYTES - 1) // (kind.width * itemsize))
