"""Finds the rows of a table with the largest dot products, in plain XLA.

Each device ranks its own rows a block at a time, and only its k best travel. The shards of a table
that is split by columns must first be joined, so there each block of rows travels too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.runtime.mesh import AXIS, REPLICATED, SHARDED
from tpurec.planners.spec.buffers import power_of_two

BLOCK_SCORES = 2**22
"""A block has about so many scores, and no more weights."""

NO_ID = -1

_MEMBERS = 16

_Best = tuple[jax.Array, jax.Array]
"""Scores and their ids, each [query, candidate]."""


class Blocks(NamedTuple):
    """A device's blocks of `size` rows, whose ids are `stride` apart.

    `read` takes a block's number, and gives its rows and its first id.
    """

    number: int
    size: int
    stride: int
    read: Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class _Groups(NamedTuple):
    """For each query, the k groups of rows with the largest maxima, which hold its k best rows.

    A maximum is far cheaper to find than a ranking.
    """

    maxima: jax.Array
    first_ids: jax.Array
    scores: jax.Array


def top_k(
    engine: Engine,
    table: str,
    num_rows: int,
    array: jax.Array,
    k: int,
    queries: jax.Array,
    exclude: jax.Array,
) -> _Best:
    """`exclude` has ids for each query, padded by `NO_ID`, which also marks a missing result."""
    pieces = engine.stack.pieces_by_table[table]
    most = block_rows(k, queries)
    blocks = _own_blocks if len(pieces) == 1 else _joined_blocks

    def on_device(array: jax.Array, queries: jax.Array, exclude: jax.Array) -> _Best:
        own = blocks(engine, table, num_rows, most, array)
        return rank_blocks(own, num_rows, k, queries, jnp.arange(len(queries))[:, None], exclude)

    specs = {"in_specs": (SHARDED, REPLICATED, REPLICATED), "out_specs": REPLICATED}
    ranking = jax.shard_map(on_device, mesh=engine.mesh, check_vma=False, **specs)  # type: ignore[call-overload]
    return ranking(array, jax.lax.stop_gradient(queries).astype(jnp.float32), exclude)


def block_rows(k: int, queries: jax.Array) -> int:
    """The most rows of a block."""
    return power_of_two(max(k, BLOCK_SCORES // max(*queries.shape, 1)))


def rank_blocks(
    blocks: Blocks, num_rows: int, k: int, queries: jax.Array, owners: jax.Array, exclude: jax.Array
) -> _Best:
    """Each device's part of `top_k`. `owners` has the query of each id in `exclude`."""
    count, size, stride, block_at = blocks
    members = min(_MEMBERS, size)

    def merge(number: jax.Array, best: _Groups) -> _Groups:
        rows, first = block_at(number)
        scores = _scores(queries, rows, first, stride, owners, exclude, num_rows)
        return _best_groups(
            best, scores.reshape(len(queries), members, size // members), first, stride
        )

    shape = len(queries), k
    none = _Groups(
        jnp.full(shape, -jnp.inf),
        jnp.zeros(shape, jnp.int32),
        jnp.full((*shape, members), -jnp.inf),
    )
    best = jax.lax.fori_loop(0, count, merge, none)
    ids = best.first_ids[..., None] + stride * (size // members) * jnp.arange(members)
    own = _largest(k, *(x.reshape(len(queries), k * members) for x in (best.scores, ids)))
    scores, ids = _largest(k, *jax.lax.all_gather(own, AXIS, axis=1, tiled=True))
    return scores, jnp.where(scores == -jnp.inf, NO_ID, ids)


def _own_blocks(engine: Engine, table: str, num_rows: int, most: int, array: jax.Array) -> Blocks:
    """Replicas share the work."""
    stack = engine.stack
    (piece,) = stack.pieces_by_table[table]
    devices, starts = stack.runs(piece)
    stride, step = len(devices), len(devices) if stack.kind.replicated else 1
    runs = np.full((stack.num_devices, stack.cores, 2), (0, num_rows), np.int32)
    taken = np.zeros(stack.num_devices, int)
    for first, (device, start) in enumerate(zip(devices, starts, strict=True)):
        runs[device, taken[device]] = start + first * stack.kind.replicated, first
        taken[device] += 1
    size = min(most, power_of_two(-(-num_rows // stride)))
    in_run = -(-num_rows // (stride * size))

    def block_at(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        run, block = jnp.divmod(number, in_run)
        start, first = jnp.asarray(runs)[jax.lax.axis_index(AXIS), run]
        places = block * size + jnp.arange(size)
        rows = jnp.where(first + stride * places < num_rows, start + step * places, PADDING)
        values = engine.storages["weight"].read(array, rows)[:, : len(piece.columns)]
        return values, first + stride * block * size

    return Blocks(stack.cores * in_run, size, stride, block_at)


def _joined_blocks(
    engine: Engine, table: str, num_rows: int, most: int, array: jax.Array
) -> Blocks:
    stack, count = engine.stack, engine.stack.num_devices
    size = min(max(1, most // power_of_two(count)), power_of_two(-(-num_rows // count)))

    def block_at(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids, shards = number * count * size + jnp.arange(count * size), []
        device = jax.lax.axis_index(AXIS)
        for piece in stack.pieces_by_table[table]:
            devices, starts = map(jnp.asarray, stack.runs(piece))
            places, runs = jnp.divmod(ids, stack.owners(piece))
            is_own = (devices[runs] == device) & (ids < num_rows)
            rows = jnp.where(is_own, starts[runs] + places, PADDING)
            shards.append(engine.storages["weight"].read(array, rows)[:, : len(piece.columns)])
        values = jax.lax.psum_scatter(jnp.concatenate(shards, 1), AXIS, tiled=True)
        return values, ids[0] + device * size

    return Blocks(-(-num_rows // (count * size)), size, 1, block_at)


def _scores(
    queries: jax.Array,
    rows: jax.Array,
    first: jax.Array,
    stride: int,
    owners: jax.Array,
    exclude: jax.Array,
    num_rows: int,
) -> jax.Array:
    scores = queries @ rows.T
    if exclude.size:
        places, rest = jnp.divmod(exclude - first, stride)
        places = jnp.where((places >= 0) & (rest == 0), places, len(rows))
        scores = scores.at[owners, places].set(-jnp.inf, mode="drop")
    return jnp.where(first + stride * jnp.arange(len(rows)) < num_rows, scores, -jnp.inf)


def _best_groups(best: _Groups, scores: jax.Array, first: jax.Array, stride: int) -> _Groups:
    """`scores` are a block's, as [query, member, group]."""
    k, queries = best.maxima.shape[1], jnp.arange(len(scores))[:, None]
    # The best so far come first, so that few of the others enter the CPU's heap.
    maxima, chosen = jax.lax.top_k(jnp.concatenate([best.maxima, scores.max(1)], 1), k)
    is_new, old, new = chosen >= k, jnp.minimum(chosen, k - 1), jnp.maximum(chosen - k, 0)
    return _Groups(
        maxima,
        jnp.where(is_new, first + stride * new, best.first_ids[queries, old]),
        jnp.where(is_new[..., None], scores[queries, :, new], best.scores[queries, old]),
    )


def _largest(k: int, scores: jax.Array, ids: jax.Array) -> _Best:
    scores, places = jax.lax.top_k(scores, k)
    return scores, jnp.take_along_axis(ids, places, 1)
