"""Torch's strided views, as JAX functions of the memory that they look into."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike

from tpurec.tensors.conversion import jax_dtype


class StridedView(NamedTuple):
    """The way in which a tensor lies in its memory, which has room for `capacity` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    capacity: int
    is_conjugate: bool = False
    is_negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StridedView":
        capacity = tensor.untyped_storage().nbytes() // tensor.element_size()
        flags = tensor.is_conj(), tensor.is_neg()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, capacity, *flags)

    @property
    def order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def fills_memory(self) -> bool:
        step = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return step == self.capacity

    def read(self, memory: jax.Array | None, offset: ArrayLike) -> jax.Array:
        if memory is None or not math.prod(self.shape):
            return jnp.zeros(self.shape, jax_dtype(self.dtype))
        flat = self._flat(memory)
        if self.fills_memory:
            ordered = flat.reshape([self.shape[axis] for axis in self.order])
            return self._signed(ordered.transpose(np.argsort(self.order)))
        return self._signed(strided_view(flat, self.shape, self.strides, offset))

    def write(self, memory: jax.Array | None, offset: ArrayLike, values: jax.Array) -> jax.Array:
        """The memory with `values` in this tensor's place."""
        values = self._signed(jnp.broadcast_to(values, self.shape).astype(jax_dtype(self.dtype)))
        if self.fills_memory:
            return values.transpose(self.order)
        flat = jnp.zeros(self.capacity, values.dtype) if memory is None else self._flat(memory)
        return flat.at[_positions(self.shape, self.strides, offset)].set(values)

    def _flat(self, memory: jax.Array) -> jax.Array:
        flat = memory.ravel().view(jax_dtype(self.dtype))
        return jnp.pad(flat, (0, self.capacity - len(flat))) if len(flat) < self.capacity else flat

    def _signed(self, values: jax.Array) -> jax.Array:
        values = values.conj() if self.is_conjugate else values
        return -values if self.is_negated else values


def _positions(shape: Sequence[int], strides: Sequence[int], offset: ArrayLike) -> jax.Array:
    steps = (jax.lax.broadcasted_iota(np.int32, shape, axis) * n for axis, n in enumerate(strides))
    return sum(steps, jnp.full(shape, offset, np.int32))


def strided_view(
    flat: jax.Array, shape: Sequence[int], strides: Sequence[int], offset: ArrayLike
) -> jax.Array:
    """Torch's `as_strided`. A TPU gathers slowly, so it slices unless elements overlap."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moving.sort(key=lambda axis: -strides[axis])
    reaches = [(shape[axis] - 1) * strides[axis] for axis in moving]
    spans = [1 + sum(reaches[level:]) for level in range(len(moving) + 1)]
    if not all(shape) or any(strides[a] < span for a, span in zip(moving, spans[1:], strict=True)):
        return flat[_positions(shape, strides, offset)]
    view = jax.lax.dynamic_slice_in_dim(flat, offset, spans[0])
    for axis, span in zip(moving, spans[1:], strict=True):
        view = jnp.pad(view, [(0, 0)] * (view.ndim - 1) + [(0, strides[axis] - span)])
        view = view.reshape(*view.shape[:-1], shape[axis], strides[axis])[..., :span]
    view = view[..., 0].transpose(np.argsort(moving))
    sizes = [size if axis in moving else 1 for axis, size in enumerate(shape)]
    return jnp.broadcast_to(view.reshape(sizes), shape)
