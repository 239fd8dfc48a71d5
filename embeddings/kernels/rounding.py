"""Half-precision weights, and their stochastic rounding.

They are stored as uint16 bits: Numba has no such floats, and XLA on CPU would widen a whole
bfloat16 table to update one row. Like the optimizers' formulas, `round_randomly` serves both.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.optimizers import ZERO, Value, where

GRIDS = {
    "float16": (np.float32(2.0**-10), np.float32(2.0**-14)),
    "bfloat16": (np.float32(2.0**-7), np.float32(2.0**-119)),
}
"""For each format, the gap between neighbours at 1, and the value below which gaps stay equal."""

EXPONENT_BITS = np.uint32(0x7F800000)


def storage_dtype(dtype: str) -> np.dtype:
    return np.dtype(np.float32 if dtype == "float32" else np.uint16)


def decode(stored: jax.Array, dtype: str) -> jax.Array:
    return jax.lax.bitcast_convert_type(stored, jnp.dtype(dtype)).astype(jnp.float32)


def encode(values: jax.Array, dtype: str) -> jax.Array:
    return jax.lax.bitcast_convert_type(values.astype(dtype), storage_dtype(dtype))


def as_uint32(x: Value) -> Value:
    return jnp.asarray(x).astype(jnp.uint32)


def as_float32(x: Value) -> Value:
    return jnp.asarray(x).astype(jnp.float32)


def floor(x: Value) -> Value:
    return jnp.floor(x)


def power_of_two_below(x: Value) -> Value:
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) & EXPONENT_BITS
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _scramble(x: Value) -> Value:
    x = as_uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D))
    x = as_uint32((x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B))
    return as_uint32(x ^ (x >> np.uint32(16)))


def round_randomly(x: Value, grid: Value, seed: Value, row: Value, column: Value) -> Value:
    """Move `x` to one of its two neighbours on `grid`, so that its expected value is unchanged."""
    gap_at_one, smallest = grid
    magnitude = power_of_two_below(x)
    gap = gap_at_one * where(magnitude > smallest, magnitude, smallest)
    for_row = _scramble(_scramble(as_uint32(seed)) ^ as_uint32(row))
    bits = _scramble(as_uint32(for_row + as_uint32(column))) >> np.uint32(8)
    below = floor(x / gap) * gap
    rounded = where(as_float32(bits) * np.float32(2.0**-24) * gap < x - below, below + gap, below)
    return where((seed > ZERO) & (magnitude < np.float32(np.inf)), rounded, x)
