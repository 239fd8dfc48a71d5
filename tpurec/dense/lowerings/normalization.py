"""Layer, group and batch norm. Statistics are taken in float32 at least."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, aten, floating, lowers


def _standardize(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    """The standardized values, their mean and their inverse deviation."""
    x = floating(x)
    mean = x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)
    return (x - mean) * scale, mean, scale


def _affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _by_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [None if v is None else v.reshape(v.shape + (1,) * (x.ndim - 2)) for v in vectors]


@lowers(aten.native_layer_norm.default)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    y, mean, scale = _standardize(x, range(-len(shape), 0), eps)
    return _affine(y, weight, bias), mean, scale


@lowers(aten.native_group_norm.default)
def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    y, mean, scale = _standardize(x.reshape(samples, groups, channels // groups * area), [2], eps)
    return _affine(y.reshape(x.shape), *_by_channel(x, weight, bias)), mean[..., 0], scale[..., 0]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_untracked(
    x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: float, eps: float
) -> tuple[Array, Array, Array]:
    y, mean, scale = _standardize(x, [0, *range(2, x.ndim)], eps)
    return _affine(y, *_by_channel(x, weight, bias)), mean.ravel(), scale.ravel()


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_frozen(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    mean, variance = _by_channel(x, *jax.lax.stop_gradient((floating(mean), floating(variance))))
    y = (x - mean) * jax.lax.rsqrt(variance + eps)
    return _affine(y, *_by_channel(x, weight, bias)), jnp.zeros(0), jnp.zeros(0)


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    """Also returns the next running mean and variance."""
    if not training:
        return *batch_norm_frozen(x, weight, bias, mean, variance, momentum, eps), mean, variance
    y, batch_mean, scale = batch_norm_untracked(x, weight, bias, training, momentum, eps)
    unbiased = floating(x).var([0, *range(2, x.ndim)], ddof=1)
    running = [
        jax.lax.stop_gradient((1 - momentum) * old + momentum * new)
        for old, new in ((mean, batch_mean), (variance, unbiased))
    ]
    return y, batch_mean, scale, *running
