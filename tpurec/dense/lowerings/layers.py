"""Matrix products, normalisation and losses."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, aten, lowers

_NO_REDUCTION, _MEAN = 0, 1

lowers(aten.mm.default, aten.bmm.default)(jnp.matmul)


@lowers(aten.addmm.default)
def addmm(bias: Array, x: Array, y: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    axes, x = tuple(range(-len(shape), 0)), x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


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
    loss = loss if weight is None else loss * weight
    return loss if reduction == _NO_REDUCTION else loss.mean() if reduction == _MEAN else loss.sum()
