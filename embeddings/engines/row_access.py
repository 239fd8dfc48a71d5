"""Allocates, reads, writes and fills whole rows, in the same way for every engine."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jax.typing import ArrayLike

from tpurec.embeddings.fills import Fill, draw, wide_ids
from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING, Arrays
from tpurec.embeddings.kernels.rounding import encode, storage_dtype
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import on_each_device, replicated
from tpurec.embeddings.storage import NativeStorage, Storage
from tpurec.planners.sizing.stacks import Piece, Stack
from tpurec.planners.spec.buffers import power_of_two


class Runs(NamedTuple):
    """Each device's runs in order: first row, number in `stack.pieces`, and first id."""

    starts: np.ndarray
    pieces: np.ndarray
    first_ids: np.ndarray


def runs_by_device(stack: Stack) -> Runs:
    held: list[list[tuple[int, int, int]]] = [[] for _ in range(stack.num_devices)]
    for number, piece in enumerate(stack.pieces):
        for rank, (device, start) in enumerate(zip(*stack.runs(piece), strict=True)):
            first_id = rank % stack.owners(piece)
            if first_id < piece.rows or not stack.kind.on_sparsecore:  # else it has no room
                held[device].append((start, number, first_id))
    most = max(map(len, held))
    padded = [sorted(own) + [(int(PADDING), 0, 0)] * (most - len(own)) for own in held]
    return Runs(*np.moveaxis(np.array(padded, np.int32), 2, 0).copy())


@functools.lru_cache(maxsize=1024)
def _program(on_device: Callable[..., jax.Array], storage: Storage, *static: object) -> Wrapped:
    """A program that returns the storage's array, and consumes the old one if it takes one."""
    return jax.jit(
        on_each_device(functools.partial(on_device, storage, *static), storage.mesh),
        out_shardings=storage.placement(),
        donate_argnums=() if on_device is _zeros else 0,
    )


def _zeros(storage: Storage) -> jax.Array:
    return storage.zeros()


def allocate(storage: Storage) -> jax.Array:
    return _program(_zeros, storage)()


def _columns(storage: Storage, piece: Piece) -> range:
    return piece.columns if storage.row_shape else range(1)


def load(stack: Stack, storage: Storage, tables: Mapping[str, np.ndarray]) -> jax.Array:
    whole = np.zeros((stack.num_devices, storage.rows, storage.width), jnp.dtype(storage.dtype))
    for piece in stack.pieces:
        columns, owners = _columns(storage, piece), stack.owners(piece)
        values = tables[piece.table][:, columns.start : columns.stop]
        for rank, (device, start) in enumerate(zip(*stack.runs(piece), strict=True)):
            own = values[rank % owners :: owners]
            whole[device, start : start + len(own), : len(columns)] = own
    arranged = storage.arrange(whole.view(storage_dtype(storage.dtype)))
    return global_arrays.place(arranged, storage.placement())


def read(
    stack: Stack, storage: Storage, array: jax.Array, table: str, ids: np.ndarray
) -> np.ndarray:
    pieces = stack.pieces_by_table[table]
    values = np.empty((len(ids), _columns(storage, pieces[-1]).stop), np.float32)
    for piece in pieces if storage.row_shape else pieces[:1]:  # each shard has a row's state
        columns = _columns(storage, piece)
        for block, rows, where in _blocks(stack, piece, ids):
            gathered = _rows_on_host(storage, array, rows)
            values[block, columns.start : columns.stop] = gathered[where][:, : len(columns)]
    return values


def write(
    stack: Stack,
    storage: Storage,
    array: jax.Array,
    table: str,
    ids: np.ndarray,
    values: np.ndarray,
) -> jax.Array:
    if (np.diff(ids) <= 0).any():  # of an id that comes twice, the last values count
        ids, from_end = np.unique(ids[::-1], return_index=True)
        values = values[::-1][from_end]
    for piece in stack.pieces_by_table[table]:
        columns = _columns(storage, piece)
        for block, rows, where in _blocks(stack, piece, ids):
            spread = np.zeros((*rows.shape, storage.width), np.float32)
            spread[*where, : len(columns)] = values[block, columns.start : columns.stop]
            if stack.kind.replicated:
                rows[1:], spread[1:] = rows[0], spread[0]
            operands = global_arrays.split((rows, spread), storage.mesh)
            # Waiting keeps blocks from piling up in the queue.
            array = _program(_scatter, storage)(array, *operands).block_until_ready()
    return array


def _blocks(
    stack: Stack, piece: Piece, ids: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
    """Blocks of `ids`, their rows as [device, position] in order, and each id's index there."""
    run_devices, run_starts = stack.runs(piece)
    size = max(1, 4 * xla.BLOCK_ELEMENTS // stack.kind.width)
    for start in range(0, len(ids), size):
        block = slice(start, start + size)
        within, ranks = np.divmod(ids[block], stack.owners(piece))
        devices, own_rows = run_devices[ranks], run_starts[ranks] + within
        counts, order = np.bincount(devices), np.argsort(devices << 32 | own_rows, kind="stable")
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        capacity = power_of_two(max(int(counts.max()), min(size, 256)))
        rows = np.full((stack.num_devices, capacity), PADDING)
        rows[devices, positions] = own_rows
        yield block, rows, (devices, positions)


def _rows_on_host(storage: Storage, array: jax.Array, rows: np.ndarray) -> np.ndarray:
    if isinstance(storage, NativeStorage) and processes.count() == 1:
        return storage.read_directly(array, rows)
    return np.asarray(_gather(storage, array, global_arrays.split(rows, storage.mesh)))


@functools.partial(jax.jit, static_argnums=0)
def _gather(storage: Storage, array: jax.Array, rows: ArrayLike) -> jax.Array:
    def on_device(array: jax.Array, rows: jax.Array) -> jax.Array:
        return storage.read(array, rows[0]).reshape(*rows.shape, -1)

    gathered = on_each_device(on_device, storage.mesh)(array, rows)
    if processes.count() == 1:
        return gathered
    return jax.lax.with_sharding_constraint(gathered, replicated(storage.mesh))


def _scatter(storage: Storage, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    stored = encode(values, storage.dtype).reshape(-1, *storage.row_shape)
    return storage.put(array, rows[0], stored)


class _RunFill(NamedTuple):
    """How to fill one run of rows. In a program, each field is an array [device, run]."""

    chosen: ArrayLike
    owners: ArrayLike
    first_column: ArrayLike
    columns: ArrayLike
    seed: ArrayLike
    shift: ArrayLike
    scale: ArrayLike


def fill(stack: Stack, storage: Storage, array: jax.Array, fills: Mapping[str, Fill]) -> jax.Array:
    runs = runs_by_device(stack)
    # Sorted, since a pod halts unless all hosts launch the same programs in the same order.
    for distribution in sorted({fill.distribution for fill in fills.values()}):
        by_piece = []
        for piece in stack.pieces:
            fill = fills.get(piece.table, Fill())
            by_piece.append(
                _RunFill(
                    chosen=piece.table in fills and fill.distribution == distribution,
                    owners=stack.owners(piece),
                    first_column=piece.columns.start,
                    columns=len(piece.columns),
                    seed=np.uint32(fill.seed),
                    shift=np.float32(fill.shift),
                    scale=np.float32(fill.scale),
                )
            )
        by_run = _RunFill(*(np.array(field)[runs.pieces] for field in zip(*by_piece, strict=True)))
        random = distribution if np.any(by_run.scale) else None
        operands = global_arrays.split((runs, by_run), storage.mesh)
        array = _program(_fill, storage, random)(array, *operands)
    return array


def _fill(
    storage: Storage, random: str | None, array: jax.Array, runs: Runs, fills: _RunFill
) -> jax.Array:
    def rewrite(rows: jax.Array, block: Arrays) -> tuple[Arrays, jax.Array]:
        run = xla.piece_of(rows, runs.starts[0])
        start, rank, chosen, owners, first_column, width, seed, values, scale = (
            jnp.asarray(field)[0, run, None] for field in (runs.starts, runs.first_ids, *fills)
        )
        columns = jnp.arange(storage.width)
        if random:
            ids = wide_ids(rows[:, None] - start, owners, rank)
            values += scale * draw(random, seed, ids, first_column + columns)
        values = jnp.where(columns < width, values, 0).reshape(block["weight"].shape)
        return {"weight": encode(values, storage.dtype)}, chosen[:, 0]

    return xla.rewrite_in_blocks({"weight": storage}, {"weight": array}, rewrite)["weight"]
