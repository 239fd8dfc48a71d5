"""What the kernels of every platform take, and its meaning. All of it is one device's share."""

import math
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from tpurec.planners.spec.tables import Slot

PADDING = np.int32(2**31 - 1)
"""The row and the bag of an unused entry. It is out of range for every array."""

Arrays = dict[Slot, jax.Array]


Buffer: TypeAlias = np.ndarray | jax.Array
"""An array of a batch: NumPy's while the host packs it, and JAX's in a program."""


class Entries(NamedTuple):
    """The ids of a batch as rows of a stack. All fields have one shape, [entries] on one device.

    Entry i adds `per_sample_weights[i]` times row `rows[i]` to bag `bags[i]`. A bag's entries are
    adjacent. `column_groups` gives the column shards of one id the same number.
    """

    rows: Buffer  # int32
    bags: Buffer  # int32
    per_sample_weights: Buffer | None = None  # float32
    column_groups: Buffer | None = None  # int32


class PieceSettings(NamedTuple):
    """The first row of each piece on this device, ascending, and its table's `Settings`."""

    starts: Buffer  # int32 [pieces]
    settings: Buffer  # float32 [pieces, fields]


def aligned_array(shape: tuple[int, ...], dtype: DTypeLike = np.int32) -> np.ndarray:
    """XLA on CPU reads an array in place only if it starts on a 64-byte boundary."""
    size = math.prod(shape)
    spacious = np.empty(size + 64, dtype)
    start = -spacious.ctypes.data % 64 // spacious.itemsize
    return spacious[start : start + size].reshape(shape)


def take(array: jax.Array, indices: Buffer) -> jax.Array:
    """Rows of `array`, with zeros for padding."""
    return array.at[indices].get(mode="fill", fill_value=0)


def scaled(values: jax.Array, weights: Buffer | None) -> jax.Array:
    return values if weights is None else values * weights[:, None]
