"""Operators that make tensors."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from tpurec.dense.lowerings.registry import Array, Scalar, aten, lowers
from tpurec.tensors.conversion import jax_dtype, to_numpy


@lowers(aten.full.default)
def full(
    shape: Sequence[int], value: Scalar, dtype: torch.dtype | None = None, **_: object
) -> Array:
    return jnp.full(shape, value, jax_dtype(dtype) if dtype else None)


@lowers(aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
def full_like(x: Array, value: Scalar = 0, dtype: torch.dtype | None = None, **_: object) -> Array:
    return jnp.full(x.shape, value, jax_dtype(dtype) if dtype else x.dtype)


@lowers(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(shape: Sequence[int], *_: object, **__: object) -> Array:
    return jnp.zeros(shape)


@lowers(aten.scalar_tensor.default)
def scalar(value: Scalar, dtype: torch.dtype | None = None, **_: object) -> Array:
    return full((), value, dtype or torch.get_default_dtype())


@lowers(aten.arange.start_step)
def arange(start: float, end: float, step: float = 1, **options: Any) -> Array:
    dtype = options.get("dtype")
    dtype = torch.int64 if dtype in (torch.uint16, torch.uint32) else dtype  # torch.eye asks for it
    values = torch.arange(start, end, step, dtype=dtype, device="cpu")
    return jnp.asarray(to_numpy(values))


@lowers(aten.tril_indices.default)
def lower_triangle(rows: int, columns: int, offset: int = 0, **_: object) -> Array:
    return jnp.asarray(np.stack(np.tril_indices(rows, offset, columns)))


@lowers(aten.triu_indices.default)
def upper_triangle(rows: int, columns: int, offset: int = 0, **_: object) -> Array:
    return jnp.asarray(np.stack(np.triu_indices(rows, offset, columns)))
