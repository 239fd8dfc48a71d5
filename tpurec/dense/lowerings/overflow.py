"""A compiled tower computes torch's int64 in 32 bits. This catches what does not fit."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

from tpurec.dense.lowerings.registry import LOWERINGS, Array, aten, require

_SHIFTS = {
    *(aten.__lshift__.Scalar, aten.__lshift__.Tensor),
    *(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar),
}
_GROWING = _SHIFTS | {
    *(op.Tensor for op in (aten.add, aten.sub, aten.mul)),
    *(op.Scalar for op in (aten.add, aten.sub, aten.mul, aten.pow)),
    *(op.default for op in (aten._to_copy, aten.cumsum, aten.cumprod, aten.prod)),
    *(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.sum.dim_IntList, aten.prod.dim_int),
}


def with_large_numbers_as_floats(op: object, args: Any) -> Any:
    """Beside a float tensor, a Python integer beyond 32 bits is only a large number."""
    has_floats = any(hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) for x in args)
    if not has_floats or torch.Tag.pointwise not in getattr(op, "tags", ()):
        return args
    return [float(x) if type(x) is int and abs(x) >= 2**31 else x for x in args]


def require_no_overflow(op: object, args: Any, kwargs: Any, result: Array) -> None:
    """`result` stands for an int64 tensor. The same operation on floats must stay in range."""
    if op in _GROWING and result.dtype == jnp.int32:
        floats = [x.astype(jnp.float32) if hasattr(x, "astype") else x for x in args]
        options = {name: value for name, value in kwargs.items() if name != "dtype"}
        size = floats[0] * 2.0 ** floats[1] if op in _SHIFTS else LOWERINGS[op](*floats, **options)
        require(
            ~(abs(jax.lax.stop_gradient(size)) > 2.0**31), "an integer needs more than 32 bits."
        )
