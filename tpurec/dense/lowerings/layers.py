"""Matrix products, distances and losses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.dense.lowerings.reductions import vector_norm
from tpurec.dense.lowerings.registry import Array, aten, lowers, require

_NO_REDUCTION, _MEAN = 0, 1

lowers(aten.mm.default, aten.bmm.default)(jnp.matmul)


@lowers(aten.addmm.default)
def addmm(bias: Array, x: Array, y: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@lowers(aten._cdist_forward.default)
def distances(x: Array, y: Array, p: float, compute_mode: int | None = None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@lowers(aten._pdist_forward.default)
def distances_within(x: Array, p: float = 2.0) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    chances: Array, targets: Array, weight: Array | None = None, reduction: int = _MEAN
) -> Array:
    """Kept whole: its decomposition's gradient is NaN where a sigmoid has saturated."""
    require((chances >= 0) & (chances <= 1))
    p = jax.lax.stop_gradient(chances)
    loss = (targets - 1) * jnp.maximum(jnp.log1p(-p), -100) - targets * jnp.maximum(
        jnp.log(p), -100
    )
    slope = jax.lax.stop_gradient((p - targets) / jnp.maximum(p * (1 - p), 1e-12))
    return _reduce_loss(loss + slope * (chances - p), weight, reduction)


@lowers(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    logits: Array,
    targets: Array,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: int = _MEAN,
) -> Array:
    """Kept whole: its decomposition's gradient is wrong at a logit of 0."""
    positive = targets if pos_weight is None else pos_weight * targets
    loss = positive * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)
    return _reduce_loss(loss, weight, reduction)


def _reduce_loss(loss: Array, weight: Array | None, reduction: int) -> Array:
    loss = loss if weight is None else loss * weight
    return loss if reduction == _NO_REDUCTION else loss.mean() if reduction == _MEAN else loss.sum()
