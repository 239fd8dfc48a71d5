"""Overwrites a table with an elementwise function of tables, in place and under any placements.

Each device passes over its own rows in blocks. It reads an operand's rows from its own shard if
they are there, and otherwise gets them from their owners.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.kernels.rounding import decode, encode
from tpurec.embeddings.runtime import global_arrays
from tpurec.embeddings.runtime.mesh import AXIS, on_each_device
from tpurec.embeddings.storage import Storage
from tpurec.planners.sizing.stacks import Piece, Stack

Elementwise = Callable[[Sequence[jax.Array], jax.Array], jax.Array]
"""Takes a float32 block of each operand, and some numbers. Equal ones share a program."""

MAX_ROWS = 2**30
"""Ids are computed in int32, and a block's may reach past the table's end."""


class Operand(NamedTuple):
    """A table's weights in their stack. `array` is a position among a call's arrays."""

    stack: Stack
    storage: Storage
    table: str
    array: int


class _Part(NamedTuple):
    """Some columns of one of an operand's shards, and how a device gets at their rows."""

    storage: Storage
    array: int
    columns: range
    is_local: bool
    is_slice: bool


class _Run(NamedTuple):
    """For each device, a run of the target: `count` rows with the ids `rank + k * owners`.

    `reach` is the count of the shard's longest run.
    """

    start: Any
    count: Any
    rank: Any
    owners: Any
    reach: Any


def passes(
    target: Operand,
    num_rows: int,
    function: Elementwise,
    operands: Sequence[Operand],
    numbers: Sequence[float],
) -> Iterator[tuple[jax.stages.Wrapped, Any]]:
    """Programs, each with its last argument. They take the target's array, which is array 0 and
    is consumed, then a list of the other arrays, and return the first."""
    mesh = target.storage.mesh
    by_device = np.tile(np.array(numbers, np.float32), (mesh.size, 1))
    for piece in target.stack.pieces_by_table[target.table]:
        for run in _runs(target.stack, piece, num_rows):
            found = [list(_parts(operand, piece, run)) for operand in operands]
            parts = tuple(tuple(part for part, _ in own) for own in found)
            starts = [[starts for _, starts in own] for own in found]
            askers = 1 if all(part.is_local for own in parts for part in own) else mesh.size
            most = min(int(run.reach[0]), xla.BLOCK_ELEMENTS // (askers * target.storage.width))
            size = 1 << max(most, 1).bit_length() - 1
            program = _program(target.storage, _slices(target), size, function, parts)
            yield program, global_arrays.split((run, starts, by_device), mesh)


def _slices(operand: Operand) -> bool:
    """Whether any block of a run is a slice. SparseCore leaves no room after a short run."""
    return operand.storage.block_unit == 1 and not operand.stack.kind.on_sparsecore


def _starts(stack: Stack, piece: Piece) -> np.ndarray:
    """The first row of each run, as [device, rank]. It is -1 on the devices that lack the run."""
    (devices, first_rows), owners = stack.runs(piece), stack.owners(piece)
    starts = np.full((stack.num_devices, owners), -1, np.int32)
    starts[devices, np.arange(len(devices)) % owners] = first_rows
    return starts


def _runs(stack: Stack, piece: Piece, num_rows: int) -> Iterator[_Run]:
    starts, owners = _starts(stack, piece), stack.owners(piece)
    for rank in np.argsort(starts < 0, kind="stable").T[: stack.cores]:
        start = starts[np.arange(len(rank)), rank]
        count = np.where(start < 0, 0, -((rank - num_rows) // owners))
        fields = np.broadcast_arrays(start.clip(0), count, rank, owners, -(-num_rows // owners))
        yield _Run(*np.array(fields, np.int32))


def _parts(operand: Operand, target: Piece, run: _Run) -> Iterator[tuple[_Part, np.ndarray]]:
    """Those that make up the columns of `target`, in order, each with its `_starts`."""
    for piece in operand.stack.pieces_by_table[operand.table]:
        first = piece.columns.start
        stop = min(piece.columns.stop, target.columns.stop)
        if columns := range(max(first, target.columns.start) - first, stop - first):
            starts, active = _starts(operand.stack, piece), np.flatnonzero(run.count)
            is_aligned = bool(
                starts.shape[1] == run.owners[0] and (starts[active, run.rank[active]] >= 0).all()
            )
            is_local = is_aligned or operand.stack.kind.replicated
            is_slice = is_aligned and _slices(operand)
            yield _Part(operand.storage, operand.array, columns, is_local, is_slice), starts


@functools.lru_cache(maxsize=1024)
def _program(
    storage: Storage,
    is_slice: bool,
    size: int,
    function: Elementwise,
    parts: tuple[tuple[_Part, ...], ...],
) -> jax.stages.Wrapped:
    def on_device(array: jax.Array, others: list[jax.Array], data: Any) -> jax.Array:
        run, starts, numbers = jax.tree.map(lambda x: x[0], data)

        def places_of(turn: jax.Array | int) -> jax.Array:
            return jnp.minimum(turn * size, run.reach - size) + jnp.arange(size)

        def rows_of(places: jax.Array) -> jax.Array:
            return jnp.where(places < run.count, run.start + places, PADDING)

        def next_block(turn: jax.Array | int, array: jax.Array) -> jax.Array:
            places, arrays = places_of(turn), [array, *others]
            blocks = [
                jnp.hstack([_read(p, arrays[p.array], s, run, places) for p, s in pairs])
                for pairs in map(zip, parts, starts)
            ]
            values = function(blocks, numbers)
            values = jnp.pad(values, ((0, 0), (0, storage.width - values.shape[1])))
            if is_slice:
                old = storage.read_block(array, run.start + places[0], size)
            else:
                old = storage.take(array, rows_of(places))
            is_new = (places >= turn * size) & (places < run.count)  # the last block overlaps
            return jnp.where(is_new[:, None], encode(values, storage.dtype), old)

        def write(turn: jax.Array | int, array: jax.Array, block: jax.Array) -> jax.Array:
            if is_slice:
                return storage.write_block(array, run.start + places_of(turn)[0], block)
            return storage.put(array, rows_of(places_of(turn)), block)

        return xla.sweep(-(-run.reach // size), next_block, write, array, storage.on_host)

    program = on_each_device(on_device, storage.mesh)
    return jax.jit(program, out_shardings=storage.placement(), donate_argnums=0)


def _read(
    part: _Part, array: jax.Array, starts: jax.Array, run: _Run, places: jax.Array
) -> jax.Array:
    """A part's values for these places in the device's run."""
    storage, columns = part.storage, slice(part.columns.start, part.columns.stop)
    if part.is_slice:
        start = jnp.maximum(starts[run.rank], 0) + places[0]
        return decode(storage.read_block(array, start, len(places)), storage.dtype)[:, columns]
    ids = jnp.where(places < run.count, run.rank + places * run.owners, -1)
    if not part.is_local:
        ids = jax.lax.all_gather(ids, AXIS, tiled=True)
    within, rank = jnp.divmod(ids, len(starts))
    rows = jnp.where((ids >= 0) & (starts[rank] >= 0), starts[rank] + within, PADDING)
    values = storage.read(array, rows)[:, columns]
    if part.is_local:
        return values
    # All but the owner send zeros. Summed as integers, they change no bit of its row.
    bits = jax.lax.psum_scatter(values.view(jnp.uint32), AXIS, tiled=True)
    return bits.view(jnp.float32)
