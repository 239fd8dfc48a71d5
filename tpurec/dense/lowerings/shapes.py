"""Operators that make tensors, or rearrange them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.dense.lowerings.registry import Array, aten, lowers


@lowers(aten.alias.default, aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def same(x: Array, **_: Any) -> Array:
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


@lowers(aten.full.default)
def full(shape: Sequence[int], value: Any, **_: Any) -> Array:
    return jnp.full(shape, value)


@lowers(aten.full_like.default)
def full_like(x: Array, value: Any, **_: Any) -> Array:
    return jnp.full(x.shape, value)


@lowers(aten.empty.memory_format)
def empty(shape: Sequence[int], **_: Any) -> Array:
    return jnp.zeros(shape)


@lowers(aten.scalar_tensor.default)
def scalar(value: Any, **_: Any) -> Array:
    return jnp.asarray(value)


@lowers(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, **_: Any) -> Array:
    return jnp.asarray(np.arange(start, end, step))
