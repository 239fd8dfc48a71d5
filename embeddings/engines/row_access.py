"""Reads, writes and fills the rows of a stack in which each shard is a run of whole rows."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.fills import Fill, draw
from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING, Arrays
from tpurec.embeddings.mesh import AXIS, on_each_device, sharded
from tpurec.embeddings.precision import decode, encode
from tpurec.planners.buffers import power_of_two
from tpurec.planners.stacks import Piece, Stack


def pieces_by_device(stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """For each device, the first rows of its pieces and their numbers in `stack.pieces`."""
    held: list[list[tuple[int, int]]] = [[] for _ in range(stack.num_devices)]
    for number, piece in enumerate(stack.pieces):
        for device, offset in zip(piece.devices, piece.offsets, strict=True):
            held[device].append((offset, number))
    most = max(map(len, held))
    padded = np.array([own + [(int(PADDING), 0)] * (most - len(own)) for own in held], np.int32)
    return padded[..., 0], padded[..., 1]


def load(
    stack: Stack, like: jax.ShapeDtypeStruct, dtype: str, tables: Mapping[str, np.ndarray]
) -> jax.Array:
    per_row = like.ndim == 1
    shape = (stack.num_devices, stack.rows_per_device, 1 if per_row else stack.kind.width)
    whole = np.zeros(shape, jnp.dtype(dtype))
    for piece in stack.pieces:
        columns = range(1) if per_row else piece.columns
        values = tables[piece.table][:, columns.start : columns.stop]
        for rank, (device, offset) in enumerate(zip(piece.devices, piece.offsets, strict=True)):
            own = values if stack.kind.replicated else values[rank :: len(piece.devices)]
            whole[device, offset : offset + len(own), : len(columns)] = own
    return jax.device_put(whole.view(like.dtype).reshape(like.shape), like.sharding)


def read(
    stack: Stack, mesh: Mesh, array: jax.Array, dtype: str, table: str, ids: np.ndarray
) -> np.ndarray:
    pieces = stack.pieces_by_table[table]
    per_row = array.ndim == 1
    values = np.empty((len(ids), 1 if per_row else pieces[-1].columns.stop), np.float32)
    for piece in pieces[:1] if per_row else pieces:  # each shard has the whole row's state
        columns = range(1) if per_row else piece.columns
        for block, rows, where in _blocks(stack, piece, ids):
            gathered = np.asarray(_gather(mesh, dtype, array, rows))
            values[block, columns.start : columns.stop] = gathered[where][:, : len(columns)]
    return values


def write(
    stack: Stack,
    mesh: Mesh,
    array: jax.Array,
    dtype: str,
    table: str,
    ids: np.ndarray,
    values: np.ndarray,
) -> jax.Array:
    for piece in stack.pieces_by_table[table]:
        columns, width = (range(1), 1) if array.ndim == 1 else (piece.columns, stack.kind.width)
        for block, rows, where in _blocks(stack, piece, ids):
            spread = np.zeros((*rows.shape, width), np.float32)
            spread[*where, : len(columns)] = values[block, columns.start : columns.stop]
            if stack.kind.replicated:
                rows[1:], spread[1:] = rows[0], spread[0]
            # Waiting keeps blocks from piling up in the queue.
            array = _scatter(mesh, dtype, array, rows, spread).block_until_ready()
    return array


def _blocks(
    stack: Stack, piece: Piece, ids: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
    """Blocks of `ids`, their rows as [device, position], and each id's index into those."""
    owners = stack.owners(piece)
    size = max(1, 4 * xla.BLOCK_ELEMENTS // stack.kind.width)
    for start in range(0, len(ids), size):
        block = slice(start, start + size)
        local_rows, ranks = np.divmod(ids[block], owners)
        counts, order = np.bincount(ranks), np.argsort(ranks, kind="stable")
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        capacity = power_of_two(max(int(counts.max()), min(size, 256)))
        rows = np.full((stack.num_devices, capacity), PADDING)
        where = (piece.devices.start + ranks, positions)
        rows[where] = local_rows + np.array(piece.offsets)[ranks]
        yield block, rows, where


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(mesh: Mesh, dtype: str, array: jax.Array, rows: Any) -> jax.Array:
    def on_device(array: jax.Array, rows: jax.Array) -> jax.Array:
        return decode(xla.take(array, rows), dtype).reshape(*rows.shape, -1)

    return on_each_device(on_device, mesh)(array, rows)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(mesh: Mesh, dtype: str, array: jax.Array, rows: Any, values: Any) -> jax.Array:
    def on_device(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        stored = encode(values, dtype).reshape(-1, *array.shape[1:])
        return array.at[rows[0]].set(stored, mode="drop")

    return on_each_device(on_device, mesh)(array, rows, values)


class _PieceFill(NamedTuple):
    chosen: Any
    first_device: Any
    owners: Any
    first_column: Any
    columns: Any
    seed: Any
    shift: Any
    scale: Any


def fill(
    stack: Stack, mesh: Mesh, array: jax.Array, dtype: str, fills: Mapping[str, Fill]
) -> jax.Array:
    starts, numbers = pieces_by_device(stack)
    for distribution in {fill.distribution for fill in fills.values()}:
        by_piece = []
        for piece in stack.pieces:
            fill = fills.get(piece.table, Fill())
            by_piece.append(
                _PieceFill(
                    chosen=piece.table in fills and fill.distribution == distribution,
                    first_device=piece.devices.start,
                    owners=stack.owners(piece),
                    first_column=piece.columns.start,
                    columns=len(piece.columns),
                    seed=np.uint32(fill.seed),
                    shift=np.float32(fill.shift),
                    scale=np.float32(fill.scale),
                )
            )
        by_device = _PieceFill(*(np.array(field)[numbers] for field in zip(*by_piece, strict=True)))
        random = distribution if by_device.scale.any() else None
        array = _fill(mesh, dtype, random, array, jax.device_put(starts, sharded(mesh)), by_device)
    return array


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _fill(
    mesh: Mesh, dtype: str, random: str | None, array: jax.Array, starts: Any, fills: _PieceFill
) -> jax.Array:
    def on_device(array: jax.Array, starts: jax.Array, fills: _PieceFill) -> jax.Array:
        def rewrite(rows: jax.Array, block: Arrays) -> tuple[Arrays, jax.Array]:
            piece = xla.piece_of(rows, starts[0])
            own = _PieceFill(*(field[0, piece][:, None] for field in fills))
            rank = (jax.lax.axis_index(AXIS) - own.first_device) % own.owners
            ids = (rows - starts[0, piece])[:, None] * own.owners + rank
            columns = jnp.arange(array.size // len(array))
            values = own.shift
            if random:
                values += own.scale * draw(random, own.seed, ids, own.first_column + columns)
            values = jnp.where(columns < own.columns, values, 0).reshape(block["weight"].shape)
            return {"weight": encode(values, dtype)}, own.chosen[:, 0]

        return xla.rewrite_in_blocks({"weight": array}, rewrite)["weight"]

    return on_each_device(on_device, mesh)(array, starts, fills)
