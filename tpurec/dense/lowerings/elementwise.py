"""Arithmetic, comparisons and activations. At kinks, gradients are torch's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import LOWERINGS, Array, aten, lowers

LOWERINGS.update(
    {
        aten.abs.default: lambda x: x * jnp.sign(x),
        aten.bitwise_and.Tensor: jnp.bitwise_and,
        aten.bitwise_not.default: jnp.bitwise_not,
        aten.bitwise_or.Tensor: jnp.bitwise_or,
        aten.cos.default: jnp.cos,
        aten.erf.default: lambda x: jax.scipy.special.erf(x * 1.0),
        aten.exp.default: jnp.exp,
        aten.expm1.default: jnp.expm1,
        aten.floor.default: jnp.floor,
        aten.isnan.default: jnp.isnan,
        aten.log.default: jnp.log,
        aten.log1p.default: jnp.log1p,
        aten.logical_and.default: jnp.logical_and,
        aten.logical_not.default: jnp.logical_not,
        aten.logical_or.default: jnp.logical_or,
        aten.maximum.default: jnp.maximum,
        aten.minimum.default: jnp.minimum,
        aten.neg.default: jnp.negative,
        aten.reciprocal.default: jnp.reciprocal,
        aten.relu.default: jax.nn.relu,
        aten.rsqrt.default: lambda x: jax.lax.rsqrt(x * 1.0),
        aten.sigmoid.default: lambda x: jax.nn.sigmoid(x * 1.0),
        aten.sign.default: jnp.sign,
        aten.sin.default: jnp.sin,
        aten.sqrt.default: jnp.sqrt,
        aten.tanh.default: jnp.tanh,
        aten.where.self: jnp.where,
        aten.pow.Tensor_Scalar: lambda x, exponent: x**exponent,
    }
)

_BINARY: dict[Any, Callable[..., Array]] = {
    aten.mul: jnp.multiply,
    aten.div: jnp.true_divide,
    aten.eq: jnp.equal,
    aten.ne: jnp.not_equal,
    aten.lt: jnp.less,
    aten.le: jnp.less_equal,
    aten.gt: jnp.greater,
    aten.ge: jnp.greater_equal,
}
for _operator, _function in _BINARY.items():
    lowers(_operator.Tensor, _operator.Scalar)(_function)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(x: Array, y: Array, alpha: Any = 1) -> Array:
    return jnp.add(x, y if alpha == 1 else alpha * y)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(x: Array, y: Array, alpha: Any = 1) -> Array:
    return jnp.subtract(x, y if alpha == 1 else alpha * y)


@lowers(aten.clamp.default)
def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else jnp.where(x <= low, low, x)
    return x if high is None else jnp.where(x >= high, high, x)


@lowers(aten.hardtanh.default)
def hardtanh(x: Array, low: float = -1.0, high: float = 1.0) -> Array:
    return clamp(x, low, high)


@lowers(aten.leaky_relu.default)
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, negative_slope * x)


@lowers(aten.elu.default)
def elu(x: Array, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


@lowers(aten.gelu.default)
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")
