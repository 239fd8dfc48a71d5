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
_SCATTERS = {
    *(aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two),
    aten.index_put.default,
}
_DIVISIONS = {aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default}
_INDICES_AT = dict.fromkeys(_SCATTERS, 2) | {aten.index_put.default: 1}
_FILLS = {aten.full, aten.full_like, aten.scalar_tensor, aten.fill, aten.arange, aten.scatter}
_FILLS |= {aten.constant_pad_nd, aten.masked_fill, aten.index_fill, aten.randint, aten.randint_like}

TOO_WIDE = "an integer needs more than 32 bits."
GROWING = (
    _SHIFTS
    | _SCATTERS
    | {
        *(
            op.default
            for op in (aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot, aten.neg, aten.abs)
        ),
        *(aten.convolution.default, aten.rsub.Scalar, aten.rsub.Tensor, aten.sum.default),
        *(op.Tensor for op in (aten.add, aten.sub, aten.mul)),
        *(op.Scalar for op in (aten.add, aten.sub, aten.mul, aten.pow)),
        *(op.default for op in (aten._to_copy, aten.cumsum, aten.cumprod, aten.prod)),
        *(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.sum.dim_IntList, aten.prod.dim_int),
    }
)


def with_large_numbers_as_floats(op: object, args: Any) -> Any:
    """Beside a float tensor, a Python integer beyond 32 bits is only a large number."""
    if not _has_floats(args) or torch.Tag.pointwise not in getattr(op, "tags", ()):
        return args
    return [float(x) if type(x) is int and abs(x) >= 2**31 else x for x in args]


def has_large_number(op: object, args: Any, kwargs: Any) -> bool:
    """Whether a Python integer that is used as a value would be cut short."""
    takes_values = torch.Tag.pointwise in getattr(op, "tags", ())
    takes_values |= getattr(op, "overloadpacket", None) in _FILLS
    is_float = getattr(kwargs.get("dtype"), "is_floating_point", False) or _has_floats(args)
    numbers = (x for x in (*args, *kwargs.values()) if type(x) is int)
    return takes_values and not is_float and any(not -(2**31) <= x < 2**31 for x in numbers)


def _has_floats(args: Any) -> bool:
    return any(hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) for x in args)


def require_no_overflow(op: object, args: Any, kwargs: Any, result: Array) -> None:
    """`result` stands for an int64 tensor. The same operation on floats must come near it."""
    if op in _DIVISIONS and result.dtype == jnp.int32:
        require(~((args[0] == -(2**31)) & (args[1] == -1)), TOO_WIDE)
    is_widening = op is aten._to_copy.default and not _has_floats(args)
    if op not in GROWING or result.dtype != jnp.int32 or is_widening or op not in LOWERINGS:
        return
    floats = [
        x.astype(jnp.float32) if hasattr(x, "astype") and at != _INDICES_AT.get(op) else x
        for at, x in enumerate(args)
    ]
    options = {name: value for name, value in kwargs.items() if name != "dtype"}
    size = floats[0] * 2.0 ** floats[1] if op in _SHIFTS else LOWERINGS[op](*floats, **options)
    size = jax.lax.stop_gradient(size)
    # Sums wrap by 2^32, which float32 tells from rounding even at the limit. Casts saturate.
    is_beyond = (size >= 2.0**31) if op is aten._to_copy.default else abs(size - result) > 2.0**30
    require(~(is_beyond | (abs(size) > 2.0**31)), TOO_WIDE)
