"""What the kernels of every platform take, and its meaning. All of it is one device's share."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from tpurec.planners.spec.tables import Slot

PADDING = np.int32(2**31 - 1)
"""The row and the bag of an unused entry. It is out of range for every array."""

Arrays = dict[Slot, jax.Array]


class Entries(NamedTuple):
    """Entry i adds `per_sample_weights[i]` times row `rows[i]` to bag `bags[i]`. A bag's entries are adjacent.

    `column_groups` numbers a device's ids so that the column shards of one id have the same number.
    """

    rows: Any
    bags: Any
    per_sample_weights: Any = None
    column_groups: Any = None


class PieceSettings(NamedTuple):
    """The first row of each piece on this device, ascending, and its table's `Settings`."""

    starts: jax.Array
    settings: jax.Array


def aligned_array(shape: tuple[int, ...], dtype: Any = np.int32) -> np.ndarray:
    """XLA on CPU reads an array in place only if it starts on a 64-byte boundary."""
    size = math.prod(shape)
    spacious = np.empty(size + 16, dtype)
    start = -spacious.__array_interface__["data"][0] % 64 // 4
    return spacious[start : start + size].reshape(shape)


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Rows of `array`, with zeros for padding."""
    return array.at[indices].get(mode="fill", fill_value=0)


def scaled(values: jax.Array, per_sample_weights: jax.Array | None) -> jax.Array:
    return values if per_sample_weights is None else values * per_sample_weights[:, None]
