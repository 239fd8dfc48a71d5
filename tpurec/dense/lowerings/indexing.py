"""Operators that pick elements."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, aten, lowers, require, require_in_range


def _along(x: Array, dim: int, index: object) -> tuple[object, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


@lowers(aten.slice.Tensor)
def take_slice(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x[_along(x, dim, slice(start, end, step))]


@lowers(aten.select.int)
def select(x: Array, dim: int, index: int) -> Array:
    return x[_along(x, dim, index)]


@lowers(aten.slice_scatter.default)
def put_slice(
    x: Array,
    source: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    return x.at[_along(x, dim, slice(start, end, step))].set(source)


@lowers(aten.select_scatter.default)
def put_selected(x: Array, source: Array, dim: int, index: int) -> Array:
    return x.at[_along(x, dim, index)].set(source)


def checked_indices(x: Array, indices: Sequence[Array | None]) -> tuple[object, ...]:
    """`indices` as JAX takes them."""
    if any(along is not None and along.dtype in (bool, jnp.uint8) for along in indices):
        raise NotImplementedError(
            "Indexing with a mask gives a shape that depends on the data, which cannot be "
            "compiled. Use torch.where or masked_fill."
        )
    for size, along in zip(x.shape, indices, strict=False):
        if along is not None:
            require_in_range(along, -size, size)
    return tuple(slice(None) if along is None else along for along in indices)


@lowers(aten.index.Tensor)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[checked_indices(x, indices)]


@lowers(aten.index_select.default)
def index_select(x: Array, dim: int, indices: Array) -> Array:
    rows = jnp.atleast_1d(x)
    require_in_range(indices, 0, rows.shape[dim])
    picked = jnp.take(rows, indices.ravel(), axis=dim, mode="clip")
    return picked if x.ndim else picked.reshape(())


@lowers(aten.gather.default)
def gather(x: Array, dim: int, indices: Array, sparse_grad: bool = False) -> Array:
    if not indices.size:
        return jnp.zeros(indices.shape, x.dtype)
    x, places = jnp.atleast_1d(x, indices)
    require_in_range(places, 0, x.shape[dim])
    extents = [slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(places.shape)]
    return jnp.take_along_axis(x[tuple(extents)], places, dim, "clip").reshape(indices.shape)


@lowers(aten.nonzero_static.default)
def nonzero(x: Array, size: int, fill_value: int = -1) -> Array:
    return jnp.argwhere(x, size=size, fill_value=fill_value)


@lowers(aten.repeat_interleave.Tensor)
def repeat_places(repeats: Array, output_size: int | None = None) -> Array:
    if output_size is None:
        raise NotImplementedError("To compile repeat_interleave by a tensor, pass output_size=.")
    fits = (repeats >= 0).all() & (repeats.sum() == output_size)
    require(fits, "repeats must not be negative, and must add up to output_size.")
    return jnp.searchsorted(repeats.cumsum(), jnp.arange(output_size), side="right")


@lowers(aten.embedding.default)
def embedding(
    weight: Array,
    ids: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    require_in_range(ids, 0, len(weight))
    rows = weight[ids]
    fixed = jax.lax.stop_gradient(rows)
    if scale_grad_by_freq:
        rows = fixed + (rows - fixed) / jnp.bincount(ids.ravel(), length=len(weight))[ids, None]
    return jnp.where((ids == padding_idx)[..., None], fixed, rows)
