"""Moves runs of consecutive rows between a store's stacks and the hosts.

A stack spreads a table's rows over the devices. Here each block has one holder, a device that
collects its rows from their owners, or hands them out. A host sees only the blocks of its own
devices. All processes make the same calls.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.kernels.rounding import storage_dtype
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import AXIS, on_each_device, sharded
from tpurec.embeddings.runtime.threads import mapped
from tpurec.embeddings.storage import Storage
from tpurec.embeddings.store import TableStore, row_blocks
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.tables import Slot


class Block(NamedTuple):
    """Consecutive rows of a table's weights, or of one slot of its optimizer state."""

    table: str
    slot: Slot
    rows: range


class Transfer(NamedTuple):
    """Rows that are consecutive on their owner, and evenly spaced in the holder's block."""

    owner: int
    holder: int
    block: Block
    on_owner: tuple[int, int]
    in_channel: slice
    in_block: tuple[slice, slice]


class TransferSchedule(NamedTuple):
    """The turns in which blocks travel. A channel between two devices has `capacity` rows a turn.

    `local` numbers this process's devices.
    """

    stack: Stack
    capacity: int
    local: Sequence[int]

    def turns(self, holders: Mapping[Block, int], writing: bool) -> list[list[Transfer]]:
        """The transfers that involve this process. All processes get as many turns."""
        count = self.stack.num_devices
        lengths = np.zeros((count, count), np.int64)  # by holder and owner
        is_local = np.isin(np.arange(count), self.local)
        turns = defaultdict(list)
        for block, holder in holders.items():
            for columns, step, runs in self._runs(block, holder, writing):
                owners, _, _, sizes = runs
                ends = lengths[holder].copy()
                np.add.at(lengths[holder], owners, sizes)
                for owner, row, first, left in runs.T[is_local[owners] | is_local[holder]].tolist():
                    while left:
                        turn, at = divmod(int(ends[owner]), self.capacity)
                        size = min(left, self.capacity - at)
                        in_block = slice(first, first + size * step, step), columns
                        places = (row, row + size), slice(at, at + size), in_block
                        turns[turn].append(Transfer(owner, holder, block, *places))
                        ends[owner] += size
                        row, first, left = row + size, first + size * step, left - size
        return [turns[turn] for turn in range(-(-lengths.max() // self.capacity))]

    def _runs(
        self, block: Block, holder: int, writing: bool
    ) -> Iterator[tuple[slice, int, np.ndarray]]:
        """For each shard: its columns, the step between a run's ids, and a matrix of its runs.

        The matrix's rows are the owner, the first row there, the first in the block, and the size.
        """
        stack = self.stack
        pieces, per_row = stack.pieces_by_table[block.table], stack.kind.is_per_row(block.slot)
        for piece in pieces[:1] if per_row and not writing else pieces:  # each has a row's state
            (owners, starts), step = stack.runs(piece), stack.owners(piece)
            first_ids = np.arange(len(owners)) % step
            before = -((first_ids - block.rows.start) // step)
            sizes = -((first_ids - block.rows.stop) // step) - before
            if stack.kind.replicated and not writing:
                sizes *= owners == holder
            in_block = first_ids + before * step - block.rows.start
            columns = slice(1) if per_row else slice(piece.columns.start, piece.columns.stop)
            yield columns, step, np.stack([owners, starts + before, in_block, sizes])


Part = tuple[str, Slot]
"""A table's weights, or one slot of its optimizer state."""

Spans = Mapping[Part, Sequence[range]]

_WHOLE: Spans = {}

_NARROWEST = 16
"""Narrower rows go no more at a time, since a TPU's scratch memory pads each to 128 words."""


def even_blocks(rows: int, width: int) -> list[range]:
    """As many blocks as `row_blocks` makes, but with the last one about as long as the others."""
    size = -(-rows // sum(1 for _ in row_blocks(rows, width)))
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


def read_blocks(
    store: TableStore, parts: Iterable[Part], take: Callable[[Block, np.ndarray], None]
) -> None:
    """Call `take` with each of the parts' `even_blocks`, in one process for each."""
    if store.is_small:
        read = [(block, store.read(*block)) for block in _blocks(store, parts)]
        with processes.together("read tables"):
            for block, values in read[processes.rank() :: processes.count()]:
                take(block, values)
        return
    for route, held in _rounds(store, _blocks(store, parts)):
        _read_round(route, store.materialize()[route.number][route.slot], held, take)


def write_blocks(
    store: TableStore,
    parts: Iterable[Part],
    give: Callable[[Block], np.ndarray],
    at_once: int = 1,
    spans: Spans = _WHOLE,
) -> None:
    """Overwrite parts with what `give` returns for each block that this process needs.

    Args:
        at_once: if more than 1, so many blocks are asked for ahead of their turn, on threads.
        spans: the rows to write, for parts whose other rows keep their values.
    """
    parts = list(parts)

    def given(blocks: Iterable[Block]) -> Iterator[np.ndarray]:
        return map(give, blocks) if at_once == 1 else mapped(give, blocks, at_once)

    if store.is_small:  # which waits on the host, so that the first batch still decides the plan
        whole = [Block(*part, rows) for part in parts for rows in _spans_of(store, part, spans)]
        with processes.together("write tables"):
            values = list(given(whole))
        for block, own in zip(whole, values, strict=True):
            store.write(*block, own)
        return
    for part in parts:
        if part not in spans:
            store.fill(*part, Fill())  # spares the draw of initial weights
    rounds = list(_rounds(store, _blocks(store, parts, spans)))
    in_order = given(block for route, held in rounds for block in route.own(held))
    for route, held in rounds:
        _write_round(route, store.materialize()[route.number], held, in_order)


def _spans_of(store: TableStore, part: Part, spans: Spans) -> Sequence[range]:
    return spans.get(part, [range(store.shape(*part)[0])])


def _blocks(store: TableStore, parts: Iterable[Part], spans: Spans = _WHOLE) -> Iterator[Block]:
    for part in parts:
        for span in _spans_of(store, part, spans):
            for rows in even_blocks(len(span), store.shape(*part)[1]):
                yield Block(*part, span[rows.start : rows.stop])


class _Route(NamedTuple):
    """The way to one array. Its programs have one shape, so each compiles once."""

    store: TableStore
    number: int
    slot: Slot
    storage: Storage
    channels: TransferSchedule

    def own(self, held: Mapping[Block, int]) -> list[Block]:
        """The blocks whose holders are this process's devices."""
        return [block for block, holder in held.items() if holder in self.channels.local]

    def zeros(self) -> dict[int, np.ndarray]:
        return self.filled(0, storage_dtype(self.storage.dtype), self.storage.width)

    def filled(
        self, value: int | np.int32, dtype: np.dtype | type, *row_shape: int
    ) -> dict[int, np.ndarray]:
        """For each device of this process, an array with a channel for every device."""
        shape = (self.storage.mesh.size, self.channels.capacity, *row_shape)
        return {device: np.full(shape, value, dtype) for device in self.channels.local}

    def rows_of(self, turn: Iterable[Transfer]) -> dict[int, np.ndarray]:
        rows = self.filled(PADDING, np.int32)
        for one in turn:
            if one.owner in rows:
                rows[one.owner][one.holder, one.in_channel] = np.arange(*one.on_owner)
        return rows

    def upload(self, by_device: Mapping[int, np.ndarray]) -> jax.Array:
        mesh = self.storage.mesh
        return jax.make_array_from_callback(
            (mesh.size, *next(iter(by_device.values())).shape),
            sharded(mesh),
            lambda index: by_device[index[0].start or 0][None],  # type: ignore[index]
        )


def _rounds(store: TableStore, every: Iterable[Block]) -> Iterator[tuple[_Route, dict[Block, int]]]:
    """Blocks with their holders. In a round each holds one full block, or several short ones."""
    layout, by_array = store.layout(), defaultdict(list)
    for block in every:
        by_array[layout.stack_of[block.table], block.slot].append(block)
    devices = layout.mesh.devices.flatten()
    local = [at for at, one in enumerate(devices) if one.process_index == jax.process_index()]
    room = next(row_blocks(2**62, 1)).stop
    for (number, slot), blocks in by_array.items():
        stack, storage = layout.engines[number].stack, layout.engines[number].storages[slot]
        rows = max(1, 4 * xla.BLOCK_ELEMENTS // max(stack.kind.width, _NARROWEST))
        capacity = min(storage.rows, -(-rows // len(devices)))
        route = _Route(store, number, slot, storage, TransferSchedule(stack, capacity, local))
        held: dict[Block, int] = {}
        holder = used = 0
        for block in blocks:
            size = len(block.rows) * store.shape(block.table, slot)[1]
            if used and used + size > room:
                holder, used = holder + 1, 0
            if holder == len(devices):
                yield route, held
                held, holder = {}, 0
            held[block], used = holder, used + size
        yield route, held


def _read_round(
    route: _Route, array: jax.Array, held: dict[Block, int], take: Callable[..., None]
) -> None:
    blocks = {
        block: np.empty((len(block.rows), route.store.shape(*block[:2])[1]), array.dtype)
        for block in route.own(held)
    }
    for turn in route.channels.turns(held, writing=False):
        collected = _collect(route.storage, array, route.upload(route.rows_of(turn)))
        channels = {
            s.index[0].start or 0: np.asarray(s.data)[0] for s in collected.addressable_shards
        }
        for one in turn:
            if one.holder in channels:
                values = blocks[one.block][one.in_block]
                values[:] = channels[one.holder][one.owner, one.in_channel, : values.shape[1]]
    with processes.together("read tables"):
        for block, bits in blocks.items():
            take(block, bits.view(jnp.dtype(route.storage.dtype)))


def _write_round(
    route: _Route,
    arrays: dict[Slot, jax.Array],
    held: dict[Block, int],
    values_in_order: Iterator[np.ndarray],
) -> None:
    dtype = route.storage.dtype
    with processes.together("write tables"):
        blocks = {
            block: np.asarray(next(values_in_order), jnp.dtype(dtype)).view(storage_dtype(dtype))
            for block in route.own(held)
        }
    for turn in route.channels.turns(held, writing=True):
        channels, rows = route.zeros(), route.rows_of(turn)
        for one in turn:
            if one.holder in channels:
                values = blocks[one.block][one.in_block]
                channels[one.holder][one.owner, one.in_channel, : values.shape[1]] = values
        orders = {d: np.argsort(own, None, "stable").astype(np.int32) for d, own in rows.items()}
        operands = map(route.upload, (channels, rows, orders))
        with uninterrupted():
            arrays[route.slot] = _hand_out(route.storage)(arrays[route.slot], *operands)
        arrays[route.slot].block_until_ready()  # or turns would pile up in the queue


@functools.partial(jax.jit, static_argnums=0)
def _collect(storage: Storage, array: jax.Array, rows: jax.Array) -> jax.Array:
    def on_device(array: jax.Array, rows: jax.Array) -> jax.Array:
        channels = storage.take(array, rows.ravel()).reshape(*rows.shape, -1)
        return jax.lax.all_to_all(channels, AXIS, 1, 1)

    return on_each_device(on_device, storage.mesh)(array, rows)


@functools.lru_cache(maxsize=256)
def _hand_out(storage: Storage) -> jax.stages.Wrapped:
    def on_device(array: jax.Array, channels: jax.Array, rows: jax.Array, order: Any) -> jax.Array:
        values = jax.lax.all_to_all(channels, AXIS, 1, 1).reshape(-1, *storage.row_shape)
        return storage.put(array, rows.ravel()[order[0]], values[order[0]])

    program = on_each_device(on_device, storage.mesh)
    return jax.jit(program, out_shardings=storage.placement(), donate_argnums=0)
