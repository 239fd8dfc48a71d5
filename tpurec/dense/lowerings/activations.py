"""Activations and softmax. At kinks, gradients are torch's."""

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.elementwise import clamp
from tpurec.dense.lowerings.registry import Array, aten, floating, lowers

lowers(aten.relu.default)(jax.nn.relu)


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
    return jax.nn.gelu(floating(x), approximate=approximate == "tanh")


@lowers(aten.softplus.default)
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    """Kept whole: its decomposition's gradient is NaN where `exp` overflows."""
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * floating(x)) / beta)


@lowers(aten.mish.default)
def mish(x: Array) -> Array:
    return jax.nn.mish(floating(x))


@lowers(aten._softmax.default)
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    return jax.nn.softmax(floating(x), dim if x.ndim else None)


@lowers(aten._log_softmax.default)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(floating(x), dim if x.ndim else None)


@lowers(aten._safe_softmax.default)
def attention_softmax(x: Array, dim: int, dtype: object = None) -> Array:
    """Kept whole: its decomposition's gradient is NaN for a query that may attend to nothing."""
    hidden = jnp.all(x == -jnp.inf, dim if x.ndim else None, keepdims=True)
    return jnp.where(hidden, 0, softmax(jnp.where(hidden, 0, x), dim))
