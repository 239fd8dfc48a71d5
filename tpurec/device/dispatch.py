"""Finds the way from any operator to lowerings: its own, its pure form's, or a decomposition."""

import functools
import traceback
from contextvars import ContextVar
from typing import Any

import torch

from tpurec.compat.fields import OpOverload, schema
from tpurec.compat.tracing import all_decompositions
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.registry import describe_caller, missing_lowering
from tpurec.device.cells import CELLS
from tpurec.device.composites import COMPOSITES
from tpurec.device.execution import run
from tpurec.device.fbgemm import FBGEMM

_DECOMPOSITIONS: dict[OpOverload, Any] = all_decompositions() | CELLS | FBGEMM

_decomposing: ContextVar[tuple[OpOverload, ...]] = ContextVar("decomposing", default=())


def dispatch(op: OpOverload, *args: object, **kwargs: object) -> Any:
    if op in COMPOSITES:
        return COMPOSITES[op](*args, **kwargs)
    if op in LOWERINGS:
        return run(op, args, kwargs)
    if schema(op).is_mutable and (pure := _pure_form(op)) is not None:
        return _write_results(op, pure, args, kwargs)
    return decompose(op, *args, **kwargs)


def decompose(op: OpOverload, *args: object, **kwargs: object) -> Any:
    outer, result = _decomposing.get(), NotImplemented
    # A decomposition may end in a primitive that torch defines by the operator itself.
    if op in _DECOMPOSITIONS and outer.count(op) < 2:
        token = _decomposing.set((*outer, op))
        try:
            result = _DECOMPOSITIONS[op](*args, **kwargs)
        finally:
            _decomposing.reset(token)
    if result is NotImplemented:
        frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_stack()]
        raise missing_lowering(f"{op}{describe_caller(frames)}")
    return result


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(one.name, str(one.type)) for one in schema(op).arguments if not one.is_out]


@functools.cache
def _pure_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes to its first argument, or to its `out`."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    for candidate in (f"{name}_functional", name):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for overload in packet.op_overloads() if packet else ():
            if not schema(overload).is_mutable and _inputs(overload) == _inputs(op):
                return overload
    return None


def _write_results(op: OpOverload, pure: OpOverload, args: Any, kwargs: dict[str, Any]) -> object:
    outs = [kwargs.pop(one.name) for one in schema(op).arguments if one.is_out]
    targets = outs or args[:1]
    if outs and "dtype" in (one.name for one in schema(pure).arguments if one.kwarg_only):
        kwargs["dtype"] = kwargs.get("dtype") or outs[0].dtype
    omitted = [one.default_value for one in schema(op).arguments[len(args) :] if not one.kwarg_only]
    results = dispatch(pure, *args, *omitted, **kwargs)
    results = [results] if isinstance(results, torch.Tensor) else results
    for target, result in zip(targets, results, strict=True):
        if target.device != result.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} would write to "
                f'{target.device}. Move that one with .to("tpu").'
            )
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"{op} cannot write {result.dtype} to a tensor of {target.dtype}.")
        if outs and target.shape != result.shape:
            target.resize_(result.shape)
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
