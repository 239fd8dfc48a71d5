"""The optimizer's step in XLA, on rows that any storage gathers and writes back."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from tpurec.embeddings.kernels.operands import (
    PADDING,
    Arrays,
    Buffer,
    Entries,
    PieceSettings,
    scaled,
    take,
)
from tpurec.embeddings.kernels.rounding import GRIDS, decode, encode, round_randomly
from tpurec.embeddings.optimizers import Settings, apply_formula
from tpurec.embeddings.storage import Storage
from tpurec.planners.sizing.stacks import StackKind
from tpurec.planners.spec.buffers import round_up
from tpurec.planners.spec.tables import Slot

BLOCK_ELEMENTS = 2**18

Storages = Mapping[Slot, Storage]
Tree = TypeVar("Tree")


def update(
    kind: StackKind,
    storages: Storages,
    arrays: Arrays,
    entries: Entries,
    gradients: jax.Array,
    pieces: PieceSettings,
    after: object = None,
    sum_column_shards: Callable[[jax.Array], jax.Array] | None = None,
) -> Arrays:
    """Sum the gradients of each touched row, then step those rows once.

    `after` holds results that read the weights; waiting for them spares a copy of the table.
    `sum_column_shards` sums a value for each entry across the column shards of its id.
    """
    is_active = _settings_of(entries.rows, pieces).active[:, 0] > 0
    # No row is negative, but XLA cannot know, so it waits. It may drop a barrier on CPU.
    for result in jax.tree.leaves(after):
        is_active &= (entries.rows >= 0) | (result[(0,) * result.ndim] > 0)
    entries = entries._replace(rows=jnp.where(is_active, entries.rows, PADDING))
    rows, groups, order, summed = sum_by_distinct_row(entries, gradients)

    def whole_row(sums: jax.Array) -> jax.Array:
        if sum_column_shards is None:
            return sums
        by_entry = jnp.zeros_like(sums).at[order].set(sums[groups])
        return sums.at[groups].set(sum_column_shards(by_entry)[order], indices_are_sorted=True)

    settings = _settings_of(rows, pieces)
    before = {slot: storages[slot].take(array, rows) for slot, array in arrays.items()}
    stepped = step_rows(kind, rows, before, summed, settings, whole_row)
    return {slot: storages[slot].put(a, rows, stepped[slot]) for slot, a in arrays.items()}


def sum_by_distinct_row(entries: Entries, gradients: jax.Array) -> tuple[jax.Array, ...]:
    """The distinct rows, each sorted entry's place among them, the entries' order, and the sums.

    It sorts once. `jnp.unique` and an unsorted sum would sort three times, and each sort takes
    the TPU compiler ten seconds.
    """
    count = len(entries.rows)
    in_order, order = jax.lax.sort((jnp.asarray(entries.rows), jnp.arange(count)), num_keys=1)
    groups = jnp.cumsum(jnp.pad(in_order[1:] != in_order[:-1], (1, 0)))
    rows = jnp.full(count, PADDING).at[groups].set(in_order, indices_are_sorted=True)
    weights = None if entries.per_sample_weights is None else entries.per_sample_weights[order]
    by_entry = scaled(take(gradients, entries.bags[order]), weights)
    sums = jax.ops.segment_sum(by_entry, groups, count, indices_are_sorted=True)
    return rows, groups, order, sums


def update_untouched(
    kind: StackKind, storages: Storages, arrays: Arrays, touched: Buffer, pieces: PieceSettings
) -> Arrays:
    """Step with a zero gradient the other rows of tables whose optimizer moves every row."""
    skip = jnp.zeros(storages["weight"].rows, bool).at[touched].set(True, mode="drop")

    def step(rows: jax.Array, block: Arrays) -> tuple[Arrays, jax.Array]:
        settings = _settings_of(rows, pieces)
        gradients = jnp.zeros(block["weight"].shape, jnp.float32)
        stepped = step_rows(kind, rows, block, gradients, settings, lambda sums: sums)
        return stepped, (settings.every_row[:, 0] > 0) & ~skip[rows]

    return rewrite_in_blocks(storages, arrays, step)


def rewrite_in_blocks(
    storages: Storages,
    arrays: Arrays,
    rewrite: Callable[[jax.Array, Arrays], tuple[Arrays, jax.Array]],
) -> Arrays:
    """Pass over all rows in place. `rewrite` returns a block's new values, and which to keep."""
    weight = storages["weight"]
    num_rows = weight.rows
    size = min(num_rows, round_up(max(1, BLOCK_ELEMENTS // weight.width), weight.block_unit))

    def start_of(index: jax.Array | int) -> jax.Array:
        return jnp.minimum(index * size, num_rows - size)

    def next_block(index: jax.Array | int, arrays: Arrays) -> Arrays:
        start = start_of(index)
        rows = start + jnp.arange(size)
        old = {slot: storages[slot].read_block(a, start, size) for slot, a in arrays.items()}
        new, chosen = rewrite(rows, old)
        chosen &= rows >= index * size  # the last block overlaps the one before
        return {slot: jnp.where(chosen, new[slot].T, old[slot].T).T for slot in arrays}

    def write(index: jax.Array | int, arrays: Arrays, block: Arrays) -> Arrays:
        start = start_of(index)
        return {
            slot: storages[slot].write_block(arrays[slot], start, block[slot]) for slot in arrays
        }

    return sweep(-(-num_rows // size), next_block, write, arrays, weight.on_host)


def sweep(
    turns: jax.Array | int,
    next_block: Callable[[Any, Tree], Tree],
    write: Callable[[Any, Tree, Tree], Tree],
    arrays: Tree,
    on_host: bool,
) -> Tree:
    """In each turn, compute a block from `arrays` and write it to them, in place."""
    if on_host:  # there the compiler moves an array that is read right after a write
        return jax.lax.fori_loop(0, turns, lambda n, a: write(n, a, next_block(n, a)), arrays)

    # Each turn writes the block of the turn before, and only then reads. If reads came first,
    # XLA would fuse them into the writes of the other arrays, and copy all to stay correct.
    def visit(index: jax.Array, carried: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        arrays = write(index, *carried)
        return arrays, next_block(index + 1, arrays)

    return jax.lax.fori_loop(0, turns, visit, (arrays, next_block(0, arrays)))[0]


def piece_of(rows: Buffer, starts: Buffer) -> jax.Array:
    method = "compare_all" if len(starts) <= 32 else "scan"
    return jnp.searchsorted(starts, rows, side="right", method=method) - 1


def _settings_of(rows: Buffer, pieces: PieceSettings) -> Settings:
    piece = piece_of(rows, pieces.starts)
    return Settings(*(column[piece][:, None] for column in pieces.settings.T))


def step_rows(
    kind: StackKind,
    rows: jax.Array,
    stored: Arrays,
    gradients: jax.Array,
    settings: Settings,
    whole_row: Callable[[jax.Array], jax.Array],
) -> Arrays:
    as_matrix = {slot: values.reshape(len(rows), -1) for slot, values in stored.items()}
    w = decode(stored["weight"], kind.dtype)
    m, v = as_matrix.get("momentum1"), as_matrix.get("momentum2")
    w, m, v = apply_formula(kind.optimizer, w, gradients, m, v, settings, whole_row)
    if kind.dtype in GRIDS:
        seed, columns = settings.rounding_seed, jnp.arange(w.shape[1])
        w = round_randomly(w, GRIDS[kind.dtype], seed, rows[:, None], columns)
    stepped = {"weight": encode(w, kind.dtype), "momentum1": m, "momentum2": v}
    return {slot: stepped[slot].reshape(values.shape) for slot, values in stored.items()}
