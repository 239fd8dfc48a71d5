"""Operators that reduce or accumulate along axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from tpurec.dense.lowerings.elementwise import absolute
from tpurec.dense.lowerings.registry import LOWERINGS, Array, Scalar, aten, floating, lowers
from tpurec.tensors.conversion import jax_dtype


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        x: Array,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Array:
        axes = dim if isinstance(dim, int) else tuple(dim or ()) or None
        x = x if dtype is None else x.astype(jax_dtype(dtype))
        return function(x, axis=axes if x.ndim else None, keepdims=keepdim)

    return reduce


_sum, _mean = _reduction(jnp.sum), _reduction(jnp.mean)
lowers(aten.sum.dim_IntList)(_sum)
lowers(aten.mean.default, aten.mean.dim)(_mean)
lowers(aten.prod.default, aten.prod.dim_int)(_reduction(jnp.prod))
lowers(aten.amax.default, aten.max.default)(_reduction(jnp.max))
lowers(aten.amin.default, aten.min.default)(_reduction(jnp.min))
lowers(aten.argmax.default)(_reduction(jnp.argmax))
lowers(aten.argmin.default)(_reduction(jnp.argmin))
lowers(aten.any.default, aten.any.dim)(_reduction(jnp.any))


@lowers(aten.any.dims)
def any_along(x: Array, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Array:
    """Unlike in other reductions, an empty list means no axis."""
    return jnp.any(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(
    find: Callable[..., Array], x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, ...]:
    """Among equal values, the first gets the whole gradient."""
    if not x.ndim:
        return x, jnp.zeros((), int)
    places = find(x, dim, keepdims=True)
    found = jnp.take_along_axis(x, places, dim), places
    return found if keepdim else tuple(part.squeeze(dim) for part in found)


LOWERINGS[aten.max.dim] = functools.partial(_extreme, jnp.argmax)
LOWERINGS[aten.min.dim] = functools.partial(_extreme, jnp.argmin)


def _root(total: Array, order: float) -> Array:
    """At zero, as for an empty bag, torch's gradient is 0 and not NaN."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    x: Array,
    order: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Array:
    if order == 2 and not jnp.iscomplexobj(x):
        return _root(_sum(jnp.square(floating(x)), dim, keepdim), order)
    sizes = absolute(floating(x))
    if order == 0:
        return _sum(sizes != 0, dim, keepdim)
    if order == float("inf"):
        return _reduction(functools.partial(jnp.max, initial=0))(sizes, dim, keepdim)
    if order == -float("inf"):
        return _reduction(jnp.min)(sizes, dim, keepdim)
    return _root(_sum(sizes**order, dim, keepdim), order)


@lowers(aten.var.correction)
def variance(
    x: Array,
    dim: int | Sequence[int] | None = None,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> Array:
    x = floating(x)
    squares = _sum(jnp.square(x - _mean(x, dim, True)), dim, keepdim)
    count = x.size // max(squares.size, 1)
    return squares / max(count - (1 if correction is None else correction), 0)


@lowers(aten.std.correction)
def deviation(
    x: Array,
    dim: int | Sequence[int] | None = None,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> Array:
    return _root(variance(x, dim, correction, keepdim), 2)


@lowers(aten.var_mean.correction)
def variance_and_mean(
    x: Array,
    dim: int | Sequence[int] | None = None,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> tuple[Array, ...]:
    return variance(x, dim, correction, keepdim), _mean(x, dim, keepdim)


@lowers(aten.std_mean.correction)
def deviation_and_mean(x: Array, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    spread, mean = variance_and_mean(x, *args, **kwargs)
    return _root(spread, 2), mean


def _accumulation(function: Callable[..., Array]) -> Callable[..., Array]:
    def accumulate(x: Array, dim: int, dtype: torch.dtype | None = None) -> Array:
        x = x if dtype is None else x.astype(jax_dtype(dtype))
        x = floating(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(int)
        return function(x, axis=dim % x.ndim) if x.ndim else x

    return accumulate


lowers(aten.cumsum.default)(_accumulation(jnp.cumsum))
lowers(aten.cumprod.default)(_accumulation(jnp.cumprod))
lowers(aten.logcumsumexp.default)(_accumulation(jax.lax.cumlogsumexp))
