"""Pooling and updates in plain XLA: the reference, and the path for any device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.embeddings.formulas import Settings, apply_formula
from tpurec.embeddings.kernels.operands import PADDING, Arrays, Entries, PieceSettings
from tpurec.embeddings.precision import GRIDS, decode, encode, round_randomly
from tpurec.planners.stacks import StackKind

BLOCK_ELEMENTS = 2**18


zeros = jnp.zeros


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Rows of `array`, with zeros for padding."""
    return array.at[indices].get(mode="fill", fill_value=0)


def _scaled(values: jax.Array, gains: jax.Array | None) -> jax.Array:
    return values if gains is None else values * gains[:, None]


def pool(kind: StackKind, weight: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
    rows = decode(take(weight, entries.rows), kind.dtype)
    return jax.ops.segment_sum(_scaled(rows, entries.gains), entries.bags, num_bags)


def gain_gradients(
    kind: StackKind, weight: jax.Array, entries: Entries, gradients: jax.Array
) -> jax.Array:
    rows = decode(take(weight, entries.rows), kind.dtype)
    return (rows * take(gradients, entries.bags)).sum(-1)


def update(
    kind: StackKind,
    arrays: Arrays,
    entries: Entries,
    gradients: jax.Array,
    pieces: PieceSettings,
    after: Any = None,
    add_twins: Callable[[jax.Array], jax.Array] | None = None,
) -> Arrays:
    """Sum the gradients of each touched row, then step those rows once.

    `after` holds results that read the weights; waiting for them spares a copy of the table.
    `add_twins` sums a value for each entry across the column shards of its id.
    """
    arrays, _ = jax.lax.optimization_barrier((arrays, after))
    count = entries.rows.size
    rows, groups = jnp.unique(entries.rows, return_inverse=True, size=count, fill_value=PADDING)
    summed = jax.ops.segment_sum(
        _scaled(take(gradients, entries.bags), entries.gains), groups, count
    )

    def whole_row(sums: jax.Array) -> jax.Array:
        return sums if add_twins is None else sums.at[groups].set(add_twins(sums[groups]))

    settings = _settings_of(rows, pieces)
    before = {slot: take(array, rows) for slot, array in arrays.items()}
    stepped = _step_rows(kind, rows, before, summed, settings, whole_row)
    rows = jnp.where(settings.active[:, 0] > 0, rows, PADDING)
    return {slot: array.at[rows].set(stepped[slot], mode="drop") for slot, array in arrays.items()}


def update_untouched(
    kind: StackKind, arrays: Arrays, touched: jax.Array, pieces: PieceSettings
) -> Arrays:
    """Step with a zero gradient the other rows of tables whose optimizer moves every row."""
    skip = jnp.zeros(len(arrays["weight"]), bool).at[touched].set(True, mode="drop")

    def step(rows: jax.Array, block: Arrays) -> tuple[Arrays, jax.Array]:
        settings = _settings_of(rows, pieces)
        gradients = jnp.zeros(block["weight"].shape, jnp.float32)
        stepped = _step_rows(kind, rows, block, gradients, settings, lambda sums: sums)
        return stepped, (settings.every_row[:, 0] > 0) & ~skip[rows]

    return rewrite_in_blocks(arrays, step)


def rewrite_in_blocks(
    arrays: Arrays, rewrite: Callable[[jax.Array, Arrays], tuple[Arrays, jax.Array]]
) -> Arrays:
    """Pass over all rows in place. `rewrite` returns a block's new values, and which to keep."""
    num_rows = len(next(iter(arrays.values())))
    width = max(array.size // num_rows for array in arrays.values())
    size = min(num_rows, max(1, BLOCK_ELEMENTS // width))

    def start_of(index: Any) -> jax.Array:
        return jnp.minimum(index * size, num_rows - size)

    def next_block(index: Any, arrays: Arrays) -> Arrays:
        start = start_of(index)
        rows = start + jnp.arange(size)
        old = {slot: jax.lax.dynamic_slice_in_dim(a, start, size) for slot, a in arrays.items()}
        new, chosen = rewrite(rows, old)
        chosen &= rows >= index * size  # the last block overlaps the one before
        return {slot: jnp.where(chosen, new[slot].T, old[slot].T).T for slot in arrays}

    # Each turn writes the block of the turn before, and only then reads. If reads came first,
    # XLA would fuse them into the writes of the other arrays, and copy all to stay correct.
    def visit(index: jax.Array, carried: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        arrays = jax.tree.map(
            lambda array, block: jax.lax.dynamic_update_slice_in_dim(
                array, block, start_of(index), 0
            ),
            *carried,
        )
        return arrays, next_block(index + 1, arrays)

    return jax.lax.fori_loop(0, -(-num_rows // size), visit, (arrays, next_block(0, arrays)))[0]


def piece_of(rows: jax.Array, starts: jax.Array) -> jax.Array:
    method = "compare_all" if len(starts) <= 32 else "scan"
    return jnp.searchsorted(starts, rows, side="right", method=method) - 1


def _settings_of(rows: jax.Array, pieces: PieceSettings) -> Settings:
    piece = piece_of(rows, pieces.starts)
    return Settings(*(column[piece][:, None] for column in pieces.settings.T))


def _step_rows(
    kind: StackKind,
    rows: jax.Array,
    stored: Arrays,
    gradients: jax.Array,
    settings: Settings,
    whole_row: Callable[[jax.Array], jax.Array],
) -> Arrays:
    as_matrix = {slot: values.reshape(len(rows), -1) for slot, values in stored.items()}
    w = decode(stored["weight"], kind.dtype)
    m, v = as_matrix.get("first"), as_matrix.get("second")
    w, m, v = apply_formula(kind.optimizer, w, gradients, m, v, settings, whole_row)
    if kind.dtype in GRIDS:
        seed, columns = settings.rounding_seed, jnp.arange(kind.width)
        w = round_randomly(w, GRIDS[kind.dtype], seed, rows[:, None], columns)
    stepped = {"weight": encode(w, kind.dtype), "first": m, "second": v}
    return {slot: stepped[slot].reshape(values.shape) for slot, values in stored.items()}
