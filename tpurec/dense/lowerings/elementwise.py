"""Arithmetic and comparisons. At kinks, gradients are torch's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

from tpurec.dense.lowerings.registry import (
    LOWERINGS,
    Array,
    Scalar,
    aten,
    floating,
    lowers,
    require,
)

_TO_FLOAT: dict[Any, Callable[[Array], Array]] = {
    aten.acos: jnp.acos,
    aten.acosh: jnp.acosh,
    aten.asin: jnp.asin,
    aten.asinh: jnp.asinh,
    aten.atan: jnp.atan,
    aten.atanh: jnp.atanh,
    aten.cos: jnp.cos,
    aten.cosh: jnp.cosh,
    aten.digamma: special.digamma,
    aten.erf: special.erf,
    aten.erfc: special.erfc,
    aten.erfinv: special.erfinv,
    aten.exp: jnp.exp,
    aten.exp2: jnp.exp2,
    aten.expm1: jnp.expm1,
    aten.lgamma: special.gammaln,
    aten.log: jnp.log,
    aten.log10: jnp.log10,
    aten.log1p: jnp.log1p,
    aten.log2: jnp.log2,
    aten.reciprocal: jnp.reciprocal,
    aten.rsqrt: jax.lax.rsqrt,
    aten.sigmoid: jax.nn.sigmoid,
    aten.sin: jnp.sin,
    aten.sinc: jnp.sinc,
    aten.sinh: jnp.sinh,
    aten.sqrt: jnp.sqrt,
    aten.tan: jnp.tan,
    aten.tanh: jnp.tanh,
}
for _operator, _function in _TO_FLOAT.items():
    LOWERINGS[_operator.default] = lambda x, function=_function: function(floating(x))

LOWERINGS.update(
    {
        aten.bitwise_not.default: jnp.bitwise_not,
        aten.ceil.default: jnp.ceil,
        aten.floor.default: jnp.floor,
        aten.hypot.default: jnp.hypot,
        aten.isinf.default: jnp.isinf,
        aten.isnan.default: jnp.isnan,
        aten.logaddexp.default: jnp.logaddexp,
        aten.logical_and.default: jnp.logical_and,
        aten.logical_not.default: jnp.logical_not,
        aten.logical_or.default: jnp.logical_or,
        aten.logical_xor.default: jnp.logical_xor,
        aten.maximum.default: jnp.maximum,
        aten.minimum.default: jnp.minimum,
        aten.neg.default: jnp.negative,
        aten.round.default: jnp.round,
        aten.round.decimals: jnp.round,
        aten.signbit.default: jnp.signbit,
        aten.trunc.default: jnp.trunc,
        aten.where.self: jnp.where,
    }
)


def _scaling(function: Callable[..., Array]) -> Callable[..., Array]:
    """As in torch, a lone number keeps its range beside float16."""

    def scale(x: Array, y: Array) -> Array:
        is_narrow = getattr(x, "dtype", None) == jnp.float16 and not jnp.ndim(y)
        return function(x.astype(jnp.float32) if is_narrow else x, y)

    return scale


_BINARY: dict[Any, Callable[..., Array]] = {
    aten.mul: _scaling(jnp.multiply),
    aten.div: _scaling(jnp.true_divide),
    aten.eq: jnp.equal,
    aten.ne: jnp.not_equal,
    aten.lt: jnp.less,
    aten.le: jnp.less_equal,
    aten.gt: jnp.greater,
    aten.ge: jnp.greater_equal,
    aten.bitwise_and: jnp.bitwise_and,
    aten.bitwise_or: jnp.bitwise_or,
    aten.bitwise_xor: jnp.bitwise_xor,
    aten.__lshift__: jnp.left_shift,
    aten.__rshift__: jnp.right_shift,
}
for _operator, _binary in _BINARY.items():
    lowers(_operator.Tensor, _operator.Scalar)(_binary)
lowers(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar)(jnp.left_shift)
lowers(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar)(jnp.right_shift)


@lowers(aten.sign.default)
def sign(x: Array) -> Array:
    return (x > 0).astype(jnp.int8) - (x < 0)


@lowers(aten.abs.default)
def absolute(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return jnp.add(x, _scaled(y, alpha))


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return jnp.subtract(x, _scaled(y, alpha))


def _scaled(y: Array, alpha: Scalar) -> Array:
    return y if isinstance(alpha, int) and alpha == 1 else alpha * y


def _divisor(x: Array, y: Array) -> Array:
    """Torch raises where an integer is divided by zero."""
    if jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        require(y != 0, "an integer is divided by zero.")
    return y


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    dtype = jnp.result_type(x, y)
    x, y = jax.lax.stop_gradient((jnp.asarray(x, dtype), jnp.asarray(_divisor(x, y), dtype)))
    if rounding_mode == "floor":
        return jnp.where(y == 0, x / y, x // y) if dtype.kind != "i" else x // y
    return jnp.trunc(jax.lax.div(*jnp.broadcast_arrays(x, y)))


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(x: Array, y: Array) -> Array:
    return jnp.fmod(x, _divisor(x, y))


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(x: Array, y: Array) -> Array:
    return jnp.remainder(x, _divisor(x, y))


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Array, exponent: Array) -> Array:
    if isinstance(exponent, int | float):
        return x**exponent
    # Torch gives the base no gradient where the exponent is 0, even at a base of 0.
    return jnp.power(jnp.where(exponent == 0, jax.lax.stop_gradient(x), x), exponent)


@lowers(aten.clamp.default)
def clamp(x: Array, low: Scalar | None = None, high: Scalar | None = None) -> Array:
    x = x if low is None else jnp.where(x <= low, low, x)
    return x if high is None else jnp.where(x >= high, high, x)


@lowers(aten.clamp.Tensor)
def clamp_between(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    if low is None:
        return x if high is None else jnp.minimum(x, high)
    if high is None:
        return jnp.maximum(x, low)
    pinned = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return jnp.where(low == high, pinned, jnp.minimum(jnp.maximum(x, low), high))


def _ignoring_nan(pick: Callable[..., Array], x: Array, y: Array) -> Array:
    return pick(jnp.where(jnp.isnan(x), y, x), jnp.where(jnp.isnan(y), x, y))


lowers(aten.fmax.default)(functools.partial(_ignoring_nan, jnp.maximum))
lowers(aten.fmin.default)(functools.partial(_ignoring_nan, jnp.minimum))


def _flat_where(is_flat: Array, function: Callable[..., Array], *operands: Array) -> Array:
    """`function`, with torch's gradient of 0 at the points where JAX's would be NaN."""
    safe = (jnp.where(is_flat, 1.0, x) for x in operands)
    return jnp.where(is_flat, jax.lax.stop_gradient(function(*operands)), function(*safe))


@lowers(aten.atan2.default)
def angle(y: Array, x: Array) -> Array:
    return _flat_where((x == 0) & (y == 0), jnp.atan2, y, x)


@lowers(aten.xlogy.Tensor)
def x_log_y(x: Array, y: Array) -> Array:
    return _flat_where((x == 0) & (y <= 0), special.xlogy, x, y)
