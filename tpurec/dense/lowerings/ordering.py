"""Sorting, and searching in what is sorted."""

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, aten, lowers


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: object = None
) -> tuple[Array, ...]:
    if not x.ndim:
        return x, jnp.zeros((), int)
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@lowers(aten.topk.default)
def top(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, ...]:
    if not x.ndim:
        return sort(x)
    if not largest:
        return tuple(jax.lax.slice_in_dim(part, 0, k, axis=dim) for part in sort(x, dim))
    return tuple(jnp.moveaxis(part, -1, dim) for part in jax.lax.top_k(jnp.moveaxis(x, dim, -1), k))


@lowers(aten.bucketize.Tensor)
def bucketize(x: Array, boundaries: Array, out_int32: bool = False, right: bool = False) -> Array:
    return jnp.searchsorted(boundaries, x, side="right" if right else "left")


@lowers(aten.searchsorted.Tensor)
def search_sorted(
    ordered: Array,
    x: Array,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    def search(row: Array, values: Array) -> Array:
        return bucketize(values, row, right=right or side == "right")

    ordered = ordered if sorter is None else jnp.take_along_axis(ordered, sorter, -1)
    if ordered.ndim == 1:
        return search(ordered, x)
    return jnp.vectorize(search, signature="(n),(m)->(m)")(ordered, x)
