"""Matrix products, distances and losses."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.dense.lowerings.elementwise import absolute
from tpurec.dense.lowerings.reductions import vector_norm
from tpurec.dense.lowerings.registry import Array, Scalar, aten, lowers, require

_NO_REDUCTION, _MEAN = 0, 1

lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)(jnp.matmul)


@lowers(aten.addmm.default, aten.addmv.default)
def addmm(bias: Array, x: Array, y: Array, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@lowers(aten._trilinear.default)
def trilinear(x: Array, y: Array, z: Array, *axes: Sequence[int]) -> Array:
    """`nn.Bilinear`. `axes` lists those that each operand lacks, and then those to sum over."""
    *lacking, summed = axes[:4]
    every = range(x.ndim + len(lacking[0]))
    x_axes, y_axes, z_axes, kept = (
        [n for n in every if n not in own] for own in (*lacking, summed)
    )
    return jnp.einsum(x, x_axes, y, y_axes, z, z_axes, kept)


@lowers(aten._cdist_forward.default)
def distances(x: Array, y: Array, p: float, compute_mode: int | None = None) -> Array:
    return _lengths(x[..., :, None, :] - y[..., None, :, :], p)


@lowers(aten._cdist_backward.default)
def distances_backward(gradient: Array, x: Array, y: Array, p: float, result: Array) -> Array:
    x = jnp.broadcast_to(x, (*result.shape[:-2], *x.shape[-2:]))
    return jax.vjp(lambda x: distances(x, y, p), x)[1](gradient)[0]


@lowers(aten._pdist_forward.default)
def distances_within(x: Array, p: float = 2.0) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return _lengths(x[first] - x[second], p)


def _lengths(differences: Array, p: float) -> Array:
    if p != float("inf"):
        return vector_norm(differences, p, -1)
    # Unlike in a norm, every one of the largest differences gets the whole gradient.
    sizes = absolute(differences)
    fixed = jax.lax.stop_gradient(sizes)
    largest = fixed.max(-1, keepdims=True, initial=0)
    return largest[..., 0] + jnp.where(fixed == largest, sizes - fixed, 0).sum(-1)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    chances: Array, targets: Array, weight: Array | None = None, reduction: int = _MEAN
) -> Array:
    """Kept whole: its decomposition's gradient is NaN where a sigmoid has saturated."""
    require((chances >= 0) & (chances <= 1), "a probability is outside [0, 1].")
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
