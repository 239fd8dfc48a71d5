"""`nn.EmbeddingBag`, for small tables that a tower holds as dense parameters."""

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.indexing import embedding
from tpurec.dense.lowerings.registry import Array, aten, lowers, require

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
    require((jnp.diff(offsets, append=len(ids)) >= 0).all() & (offsets[:1] == 0).all())
    count = len(offsets) - include_last_offset
    bags = jnp.searchsorted(offsets[:count], jnp.arange(len(ids)), side="right") - 1
    counted = jnp.where(ids == padding_idx, count, bags)  # a segment out of range is left out
    sizes = jax.ops.segment_sum(jnp.ones_like(ids), counted, count)
    rows = embedding(weight, ids, padding_idx, scale_grad_by_freq)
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
