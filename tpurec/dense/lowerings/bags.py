"""`nn.EmbeddingBag`, for small tables that a tower holds as dense parameters."""

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.indexing import embedding
from tpurec.dense.lowerings.registry import Array, aten, floating, lowers, require

_MEAN, _MAX = 1, 2


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Array,
    ids: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array, Array, Array, Array]:
    """The pooled rows, each id's bag, each bag's size, and the id of each maximum."""
    rising = (jnp.diff(offsets, append=len(ids)) >= 0).all() & (offsets[:1] == 0).all()
    require(rising, "offsets must rise from 0 to at most the number of ids.")
    count = len(offsets) - include_last_offset
    bags = jnp.searchsorted(offsets[:count], jnp.arange(len(ids)), side="right") - 1
    counted = jnp.where(ids == padding_idx, count, bags)  # a segment out of range is left out
    sizes = jax.ops.segment_sum(jnp.ones_like(ids), counted, count)
    _refuse_scaling(scale_grad_by_freq)
    rows = floating(embedding(weight, ids, padding_idx))
    if mode == _MAX and len(ids):
        fixed = jax.lax.stop_gradient(rows)
        is_largest = fixed == jax.ops.segment_max(fixed, counted, count)[bags]
        places = jnp.where(is_largest, jnp.arange(len(ids))[:, None], len(ids))
        first = jax.ops.segment_min(places, counted, count)
        pooled = jnp.where(sizes[:, None] > 0, jnp.take_along_axis(rows, first, 0, "clip"), 0)
        return pooled, bags, sizes, ids[first]
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    pooled = jax.ops.segment_sum(rows, counted, count)
    pooled = pooled / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else pooled
    return pooled, bags, sizes, jnp.zeros_like(sizes)


@lowers(aten._embedding_bag_dense_backward.default)
def embedding_bag_backward(
    gradient: Array,
    ids: Array,
    bags: Array,
    sizes: Array,
    largest: Array,
    num_rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int = -1,
) -> Array:
    _refuse_scaling(scale_grad_by_freq)
    total = jnp.zeros((num_rows, gradient.shape[1]), gradient.dtype)
    if mode == _MAX and len(ids):
        return total.at[largest, jnp.arange(total.shape[1])].add(gradient * (sizes > 0)[:, None])
    shares = jnp.where(ids == padding_idx, 0, 1 / sizes[bags] if mode == _MEAN else 1)
    shares = shares if per_sample_weights is None else shares * per_sample_weights
    return total.at[ids].add((gradient[bags] * shares[:, None]).astype(total.dtype))


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    gradient: Array, weight: Array, ids: Array, _: Array, bags: Array, mode: int, padding: int = -1
) -> Array:
    return jnp.where(ids == padding, 0, (gradient[bags] * weight[ids]).sum(1))


def _refuse_scaling(scale_grad_by_freq: bool) -> None:
    if scale_grad_by_freq:
        raise NotImplementedError("tpurec cannot lower EmbeddingBag's scale_grad_by_freq=True.")
