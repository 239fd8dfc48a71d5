"""Runs one lowering on the device, as a program that is compiled once for each signature."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding

from tpurec.compat.fields import OpOverload
from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.registry import cast_like, collecting_checks, drawing_from
from tpurec.dense.precision import matmul_precision
from tpurec.dense.randomness import key_of
from tpurec.device.generator import generator as default_generator
from tpurec.tensors import memory
from tpurec.tensors.strides import StridedView

aten = torch.ops.aten

_MAX_PROGRAMS = 4096

_TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put.default}
_FILLS = {aten.full.default, aten.fill.Scalar, aten.scalar_tensor.default}


class _Number(NamedTuple):
    """A stand-in for a number that is passed as data, so that a new step size compiles nothing."""

    kind: type


class _Constant(NamedTuple):
    """An argument that decides the program, with its type: 1, 1.0 and True are equal as keys."""

    kind: type
    value: Hashable


class _Call:
    """A call's arguments, split into what decides the program, and the data that it runs on."""

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self.operands: list[Any] = []
        self.dtypes: list[torch.dtype] = []

    def describe(self, value: object, is_in_list: bool = False) -> Hashable:
        if isinstance(value, torch.Tensor):
            tensor = _on_device(self._op, value)
            self.operands.append(memory.operand(tensor))
            self.dtypes += memory.dtypes_of(tensor)
            return StridedView.of(tensor)
        if isinstance(value, list | tuple):
            return tuple(self.describe(part, True) for part in value)
        if type(value) in (int, float) and not is_in_list and _takes_numbers_as_data(self._op):
            if type(value) is int and abs(value) >= 2**31:
                self.dtypes.append(torch.int64)
            self.operands.append(value)
            return _Number(type(value))
        return _Constant(type(value), value)


def run(op: OpOverload, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    """The result of `op`, which changes no argument, by its lowering."""
    kwargs = dict(kwargs)
    generator = kwargs.get("generator") or default_generator
    for name, neutral in (("generator", None), ("device", "meta"), ("pin_memory", False)):
        if name in kwargs:
            kwargs[name] = neutral
    call = _Call(op)
    positional = tuple(map(call.describe, args))
    signature = positional, tuple((name, call.describe(value)) for name, value in kwargs.items())
    has_arrays = any(type(one) is tuple and one[0] is not None for one in call.operands)
    program = _program(
        op,
        LOWERINGS[op],
        signature,
        None if has_arrays else memory.everywhere(),
        torch.get_float32_matmul_precision(),
        torch.get_default_dtype(),
    )
    seed = None
    if torch.Tag.nondeterministic_seeded in op.tags:
        seed = torch.randint(2**32, (2,), generator=generator, device="cpu").numpy().astype("u4")
    return program(call, seed)


@functools.cache
def _takes_numbers_as_data(op: OpOverload) -> bool:
    return op in _FILLS or (torch.Tag.pointwise in op.tags and op is not aten.round.decimals)


def _on_device(op: OpOverload, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type == "tpu":
        return tensor
    if tensor.dim() and (op not in _TAKE_CPU_INDICES or tensor.is_floating_point()):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got tpu and "
            f'{tensor.device}. Move that one with .to("tpu").'
        )
    return memory.from_array(memory.upload(tensor), tensor.dtype)


def _arguments(signature: Any, fill: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    def build(part: Any) -> Any:
        if type(part) is _Constant:
            return part.value
        return list(map(build, part)) if type(part) is tuple else fill(part)

    return build(signature[0]), {name: build(part) for name, part in signature[1]}


def _on_meta(part: StridedView | _Number) -> object:
    if isinstance(part, _Number):
        return part.kind(2)  # any that no operator treats specially
    return torch.empty_strided(part.shape, part.strides, dtype=part.dtype, device="meta")


class _Program:
    """One operator, compiled for one signature.

    `place` is where the results go, if no operand says so. The last argument is only a key.
    """

    def __init__(
        self,
        op: OpOverload,
        lowering: Any,
        signature: Any,
        place: Sharding | None,
        precision: str,
        _: object,
    ) -> None:
        self._op, self._lowering, self._signature = op, lowering, signature
        self._precision = precision
        # Torch's own meta kernel checks the arguments, and says what the results look like.
        args, kwargs = _arguments(signature, _on_meta)
        self._like = op(*args, **kwargs)
        self._errors: list[Exception] = []
        self._layouts: list[StridedView] = []
        self._dtypes = [x.dtype for x in tree_leaves(self._like) if x is not None]
        self._compiled = jax.jit(self._trace, out_shardings=place)

    def _trace(
        self, operands: list[Any], seed: np.ndarray | None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        given = iter(operands)
        args, kwargs = _arguments(
            self._signature,
            lambda part: part.read(*next(given)) if isinstance(part, StridedView) else next(given),
        )
        key = None if seed is None else key_of(seed)
        precision = matmul_precision(self._precision)
        with collecting_checks() as checks, drawing_from(key), precision:
            results = cast_like(self._lowering(*args, **kwargs), self._like)
        self._errors = [check.error for check in checks]
        self._layouts, arrays = [], []
        for like, result in zip(tree_leaves(self._like), tree_leaves(results), strict=True):
            if like is not None:
                if like.shape != result.shape:  # an output that only torch's backward reads
                    like = like.new_empty(result.shape)
                self._layouts.append(StridedView.of(torch.empty_like(like)))
                arrays.append(self._layouts[-1].write(None, np.int32(0), result))
        return arrays, [jnp.asarray(check.holds) for check in checks]

    def __call__(self, call: _Call, seed: np.ndarray | None) -> Any:
        with memory.exactly(call.dtypes + self._dtypes):
            arrays, checks = self._compiled(call.operands, seed)
        for holds, error in zip(checks, self._errors, strict=True):
            if not holds:
                raise type(error)(f"{self._op}: {error}")
        results = iter(zip(self._layouts, arrays, strict=True))
        return tree_map_only(torch.Tensor, lambda _: _tensor(*next(results)), self._like)


_program = functools.lru_cache(_MAX_PROGRAMS)(_Program)


def _tensor(layout: StridedView, array: jax.Array) -> torch.Tensor:
    tensor = memory.empty(layout.shape, layout.strides, layout.dtype)
    memory.memory_of(tensor).hold(array, layout.dtype)
    return tensor
