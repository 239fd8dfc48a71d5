"""Operators that write to picked elements."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.indexing import checked_indices, gather
from tpurec.dense.lowerings.registry import Array, Scalar, aten, lowers, require, require_in_range


@lowers(aten.index_put.default)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    values = jnp.asarray(values, x.dtype)
    *skipped, mask = indices
    if mask is not None and mask.dtype == bool and all(along is None for along in skipped):
        after = x.ndim - len(skipped) - mask.ndim
        if all(size == 1 for size in values.shape[: max(values.ndim - after, 0)]):
            # Every picked place gets the same values, so their count does not matter.
            values = values.reshape(values.shape[max(values.ndim - after, 0) :])
            mask = mask.reshape(mask.shape + (1,) * after)
            return jnp.where(mask, x + values if accumulate else values, x)
    places = x.at[checked_indices(x, indices)]
    return places.add(values) if accumulate else places.set(values)


@lowers(aten.masked_scatter.default)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    require(mask.sum() <= source.size, "the mask picks more places than there are values.")
    if not source.size:
        return x
    return jnp.where(mask, source.ravel()[jnp.cumsum(mask).reshape(mask.shape) - 1], x)


def _scatter(method: str, x: Array, dim: int, index: Array, source: Scalar) -> Array:
    """`x.at[...].method(source)` at the places that torch's scatter means by `index`."""
    if not index.size:
        return x
    target, index = jnp.atleast_1d(x, index)
    require_in_range(index, 0, target.shape[dim])
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    source = jnp.asarray(source, x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    return getattr(target.at[tuple(places)], method)(source).reshape(x.shape)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(x: Array, dim: int, index: Array, source: Scalar) -> Array:
    return _scatter("set", x, dim, index, source)


@lowers(aten.scatter_add.default)
def scatter_add(x: Array, dim: int, index: Array, source: Scalar) -> Array:
    return _scatter("add", x, dim, index, source)


def _scatter_product(x: Array, dim: int, index: Array, source: Array) -> Array:
    """JAX cannot differentiate it, so a term of value zero carries each factor's gradient."""
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    fixed = jax.lax.stop_gradient(source)
    is_zero = fixed == 0
    nonzero = jnp.where(is_zero, 1, fixed)
    product = _scatter("multiply", jnp.ones_like(x), dim, index, nonzero)
    zeros = scatter_add(jnp.zeros_like(x), dim, index, is_zero)
    others = gather(product, dim, index) / nonzero * (gather(zeros, dim, index) == is_zero)
    return x * scatter_add(product * (zeros == 0), dim, index, (source - fixed) * others)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    low, high = (
        (-jnp.inf, jnp.inf) if is_float else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    )
    method, identity = {
        "sum": ("add", 0),
        "mean": ("add", 0),
        "prod": ("multiply", 1),
        "amax": ("max", low),
        "amin": ("min", high),
    }[reduce]
    start = x if include_self else scatter(x, dim, index, identity)
    if reduce == "prod" and is_float and index.size:
        return _scatter_product(start, dim, index, source)
    reduced = _scatter(method, start, dim, index, source)
    if reduce != "mean":
        return reduced
    counts = jnp.maximum(scatter_add(jnp.full(x.shape, int(include_self)), dim, index, 1), 1)
    return reduced / counts if is_float else reduced // counts
