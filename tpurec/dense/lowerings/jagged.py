"""FBGEMM's operators on jagged tensors, whose bag b is `values[offsets[b]:offsets[b + 1]]`."""

import functools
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


TO_PADDED = {fbgemm.jagged_to_padded_dense, fbgemm.jagged_to_padded_dense_forward}
TO_PADDED |= {fbgemm.jagged_1d_to_dense, fbgemm.jagged_2d_to_dense}
TO_JAGGED = {fbgemm.dense_to_jagged, fbgemm.dense_to_jagged_forward}


def require_enough_rows(offsets: Array, rows: int | Array) -> None:
    require(offsets[-1] <= rows, "the offsets go past the rows of a jagged tensor.")


def _rows_at(rows: Array, places: Array, is_present: Array, filler: Scalar = 0) -> Array:
    if not len(rows):
        return jnp.full((*places.shape, *rows.shape[1:]), filler, rows.dtype)
    is_present = is_present.reshape(*places.shape, *[1] * (rows.ndim - 1))
    return jnp.where(
        is_present, jnp.take(rows, places, 0, mode="clip"), jnp.array(filler, rows.dtype)
    )


# The next two are each other's transposes. JAX's own would be scatters, which are far slower.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _spread(values: Array, offsets: Array, filler: Array, total: int, length: int) -> Array:
    places = offsets[:-1, None] + jnp.arange(length)
    return _rows_at(values, places, places < offsets[1:, None], filler)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _packed(dense: Array, offsets: Array, total: int, length: int) -> Array:
    rows = jnp.arange(total)
    bags = jnp.zeros(total, int).at[offsets[1:-1]].add(1, mode="drop").cumsum()
    places = rows - offsets[bags]
    is_present = (places >= 0) & (places < length) & (rows < offsets[-1])
    flat = dense.reshape(len(dense) * length, *dense.shape[2:])
    return _rows_at(flat, bags * length + places, is_present)


_spread.defvjp(
    lambda values, offsets, filler, *sizes: (_spread(values, offsets, filler, *sizes), offsets),
    lambda total, length, offsets, g: (_packed(g, offsets, total, length), None, None),
)
_packed.defvjp(
    lambda dense, offsets, *sizes: (_packed(dense, offsets, *sizes), offsets),
    lambda total, length, offsets, g: (_spread(g, offsets, 0, total, length), None),
)


@lowers(fbgemm.jagged_to_padded_dense.default, fbgemm.jagged_to_padded_dense_forward.default)
def to_padded(
    values: Array, offsets: Sequence[Array], max_lengths: Sequence[int], padding_value: Scalar = 0
) -> Array:
    require_enough_rows(offsets[-1], len(values))
    for level, length in zip(offsets[::-1], max_lengths[::-1], strict=True):
        values = _spread(values, level, padding_value, len(values), length)
    return values


@lowers(fbgemm.jagged_1d_to_dense.default, fbgemm.jagged_2d_to_dense.default)
def to_dense(
    values: Array, offsets: Array, max_sequence_length: int, padding_value: Scalar = 0
) -> Array:
    return to_padded(values, [offsets], [max_sequence_length], padding_value)


@lowers(fbgemm.dense_to_jagged_forward.default, fbgemm.jagged_to_padded_dense_backward.default)
def from_padded(dense: Array, offsets: Sequence[Array], total_L: int) -> Array:
    """The transpose of `to_padded`."""
    require_enough_rows(offsets[-1], total_L)
    for level, total in zip(
        offsets, [*(len(own) - 1 for own in offsets[1:]), total_L], strict=True
    ):
        dense = _packed(dense, level, total, dense.shape[1])
    return dense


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
