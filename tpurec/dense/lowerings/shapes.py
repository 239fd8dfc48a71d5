"""Operators that rearrange tensors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, Scalar, aten, lowers
from tpurec.tensors.strides import strided_view


@lowers(aten.alias.default, aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def same(x: Array, **_: object) -> Array:
    return x


@lowers(aten.copy.default)
def copy(x: Array, source: Array, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(source, x.shape)


@lowers(aten.view.default, aten._unsafe_view.default)
def view(x: Array, shape: Sequence[int]) -> Array:
    return x.reshape(shape)


@lowers(aten.permute.default)
def permute(x: Array, dims: Sequence[int]) -> Array:
    return x.transpose(dims)


@lowers(aten.unsqueeze.default)
def unsqueeze(x: Array, dim: int) -> Array:
    return jnp.expand_dims(x, dim)


@lowers(aten.squeeze.dims)
def squeeze(x: Array, dims: Sequence[int]) -> Array:
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


@lowers(aten.expand.default)
def expand(x: Array, sizes: Sequence[int], implicit: bool = False) -> Array:
    kept = [x.shape[axis - len(sizes)] if size == -1 else size for axis, size in enumerate(sizes)]
    return jnp.broadcast_to(x, kept)


@lowers(aten.repeat.default)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@lowers(aten.cat.default)
def concatenate(tensors: Sequence[Array], dim: int = 0) -> Array:
    return jnp.concatenate([x for x in tensors if x.shape != (0,)] or tensors[:1], dim)


@lowers(aten.split_with_sizes.default)
def split(x: Array, sizes: Sequence[int], dim: int = 0) -> Sequence[Array]:
    return jax.lax.split(x, sizes, dim % x.ndim)


@lowers(aten.flip.default)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return jnp.diagonal(x, offset, dim1, dim2)


@lowers(aten.diagonal_scatter.default)
def put_diagonal(x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    places = jnp.arange(source.shape[-1])
    last = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    last = last.at[..., places + max(-offset, 0), places + max(offset, 0)].set(source)
    return jnp.moveaxis(last, (-2, -1), (dim1, dim2))


@lowers(aten.unfold.default)
def windows(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    places = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim), dim % x.ndim + 1, -1)


@lowers(aten.constant_pad_nd.default)
def pad(x: Array, widths: Sequence[int], value: Scalar = 0) -> Array:
    pairs = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2], strict=True)]
    unpadded = [(0, 0, 0)] * (x.ndim - len(pairs))
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), unpadded + pairs[::-1])


# Arrays have no strides, so the caller passes the tensor's whole memory, and the offset.
lowers(aten.as_strided.default)(strided_view)
