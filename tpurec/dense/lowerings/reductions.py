"""Operators that reduce along axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import LOWERINGS, Array, aten, lowers
from tpurec.tensors.conversion import jax_dtype


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        x: Array, dim: int | Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Array:
        axes = dim if isinstance(dim, int) else tuple(dim or ()) or None
        x = x if dtype is None else x.astype(jax_dtype(dtype))
        return function(x, axis=axes if x.ndim else None, keepdims=keepdim)

    return reduce


LOWERINGS.update(
    {
        aten.sum.dim_IntList: _reduction(jnp.sum),
        aten.mean.default: _reduction(jnp.mean),
        aten.mean.dim: _reduction(jnp.mean),
        aten.amax.default: _reduction(jnp.max),
        aten.amin.default: _reduction(jnp.min),
        aten.argmax.default: _reduction(jnp.argmax),
        aten.any.dim: _reduction(jnp.any),
    }
)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(x: Array, order: float = 2, *args: Any, **kwargs: Any) -> Array:
    """Kept whole: at zero, as for an empty bag, its decomposition's gradient is NaN."""
    if not 1 <= order < float("inf"):
        raise NotImplementedError(f"tpurec.compile cannot lower a norm of order {order}.")
    total = _reduction(jnp.sum)((x * jnp.sign(x)) ** order, *args, **kwargs)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


@lowers(aten.var.correction)
def variance(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    ddof = 1 if correction is None else correction
    return _reduction(functools.partial(jnp.var, ddof=ddof))(x, dim, keepdim)


@lowers(aten.var_mean.correction)
def variance_and_mean(
    x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Array, Array]:
    return variance(x, dim, correction, keepdim), _reduction(jnp.mean)(x, dim, keepdim)


@lowers(aten._softmax.default)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32), dim)


@lowers(aten._log_softmax.default)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(x.astype(jnp.float32), dim)
