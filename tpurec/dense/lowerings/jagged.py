"""FBGEMM's operators on jagged tensors, whose bag b is `values[offsets[b]:offsets[b + 1]]`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchrec  # noqa: F401 (loads FBGEMM)

from tpurec.dense.lowerings.registry import Array, Scalar, lowers, require

fbgemm = torch.ops.fbgemm

lowers(fbgemm.asynchronous_inclusive_cumsum.default)(lambda x: x.cumsum(-1))
lowers(fbgemm.asynchronous_exclusive_cumsum.default)(lambda x: x.cumsum(-1) - x)


@lowers(fbgemm.asynchronous_complete_cumsum.default)
def lengths_to_offsets(lengths: Array) -> Array:
    return jnp.cumulative_sum(lengths, axis=-1, include_initial=True)


@lowers(fbgemm.jagged_to_padded_dense.default, fbgemm.jagged_to_padded_dense_forward.default)
def to_padded(
    values: Array, offsets: Sequence[Array], max_lengths: Sequence[int], padding_value: Scalar = 0
) -> Array:
    require(offsets[-1][-1] <= len(values))
    rows, absent = jnp.arange(len(offsets[0]) - 1), len(values)
    is_present = jnp.ones(rows.shape, bool)
    for level, length in zip(offsets, max_lengths, strict=True):
        rows, stops = level[rows][..., None] + jnp.arange(length), level[rows + 1][..., None]
        is_present = is_present[..., None] & (rows < stops)
    filler = jnp.full((1, *values.shape[1:]), padding_value, values.dtype)
    return jnp.concatenate([values, filler])[jnp.where(is_present, rows, absent)]


@lowers(fbgemm.jagged_1d_to_dense.default, fbgemm.jagged_2d_to_dense.default)
def to_dense(
    values: Array, offsets: Array, max_sequence_length: int, padding_value: Scalar = 0
) -> Array:
    return to_padded(values, [offsets], [max_sequence_length], padding_value)


@lowers(fbgemm.dense_to_jagged_forward.default, fbgemm.jagged_to_padded_dense_backward.default)
def from_padded(dense: Array, offsets: Sequence[Array], total_L: int) -> Array:
    """The transpose of `to_padded`."""
    levels = len(offsets) + 1
    blank = jnp.zeros((total_L, *dense.shape[levels:]), dense.dtype)
    rows = to_padded(jnp.arange(total_L), offsets, dense.shape[1:levels], total_L)
    return blank.at[rows].add(dense, mode="drop")


@lowers(fbgemm.dense_to_jagged.default)
def to_jagged(dense: Array, offsets: Sequence[Array], total_L: int) -> tuple[Array, Any]:
    return from_padded(dense, offsets, total_L), offsets


@lowers(fbgemm.offsets_range.default)
def positions_in_bags(starts: Array, range_size: int) -> Array:
    rows = jnp.arange(range_size)
    return rows - starts[jnp.searchsorted(starts, rows, side="right") - 1]


@lowers(fbgemm.segment_sum_csr.default)
def sum_bags(batch_size: int, offsets: Array, values: Array) -> Array:
    bags = jnp.searchsorted(offsets * batch_size, jnp.arange(len(values)), side="right") - 1
    return jax.ops.segment_sum(values, bags, len(offsets) - 1, indices_are_sorted=True)
