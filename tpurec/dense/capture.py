"""Captures a function of tensors as a graph of Core ATen operators."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpurec.compat import tracing
from tpurec.compat.fields import OpOverload, schema
from tpurec.compat.patching import replaced
from tpurec.dense.functions import apply_function
from tpurec.dense.gradients import GradientMarker
from tpurec.dense.graph import source_line
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.markers import outside_capture, tracer
from tpurec.dense.residence import METADATA
from tpurec.tensors.staging import autocasting_on_cpu, on_the_cpu

Observer = Callable[[FrameType, str, object], None]

_BATCH_NORMS = [
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._native_batch_norm_legit_no_training.default,
]
_SHAPE_QUERIES = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point}
_CHANGED_IN_PLACE = (
    "The model changes an input, a parameter or a plain tensor attribute in place, which a "
    "compiled step cannot pass on. Work on a copy, or register the tensor as a buffer."
)


def decompositions() -> tracing.Decompositions:
    """Torch's rewrites into Core ATen, of the operators that have no lowering of their own."""
    table = tracing.core_decompositions() | tracing.get_decompositions(_BATCH_NORMS)
    return {operator: rule for operator, rule in table.items() if operator not in LOWERINGS}


def capture(
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    rewrites: tracing.Decompositions | None = None,
    observer: Observer | None = None,
) -> torch.fx.GraphModule:
    """`function` must reach every tensor that can change through its arguments.

    Args:
        rewrites: further decompositions, by operator.
        observer: a profile function, which sees the Python code around torch's functions.
    """

    def traced(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _Calls(observer), _observing(observer):
            results = tuple(function(*tensors))
        check_not_changed(tensors)
        return results

    table = decompositions() | (rewrites or {})
    apply = functools.partial(apply_function, functools.partial(capture, observer=observer))
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        replaced(torch.autograd.Function, apply=classmethod(apply)),
    ):
        blanks = [torch.empty(x.shape, dtype=x.dtype) for x in examples]
        module = tracing.trace(traced, blanks, table, LOWERINGS)
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and schema(node.target).is_mutable:
            raise NotImplementedError(_CHANGED_IN_PLACE)
    return module


def check_not_changed(inputs: Sequence[torch.Tensor]) -> None:
    if any(map(tracing.has_data_mutation, inputs)):
        raise NotImplementedError(_CHANGED_IN_PLACE)


def calling_line() -> str:
    """A remark that names the user's line that is running."""
    return source_line(_stack())


@contextlib.contextmanager
def _observing(observer: Observer | None) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(observer or previous)
    try:
        yield
    finally:
        sys.setprofile(previous)


class _Calls(TorchFunctionMode):
    """A mode that sees each call to torch. It marks gradients, and notes callers' lines."""

    def __init__(self, observer: Observer | None) -> None:
        self._observer, self._marker = observer, GradientMarker()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in METADATA or func in _SHAPE_QUERIES:
            return func(*args, **(kwargs or {}))
        observing = self._observer is not None and sys.getprofile() is self._observer
        if observing:
            sys.setprofile(None)
        try:
            args, kwargs = on_the_cpu(func, (args, kwargs or {}), outside_capture)
            with autocasting_on_cpu():
                result = self._marker.call(func, args, kwargs)
        except RuntimeError as error:
            if "mutating a non-functional tensor" in str(error):
                raise NotImplementedError(_CHANGED_IN_PLACE) from None
            raise
        stack = _stack()
        for node in reversed(tracer().graph.nodes):
            if "caller" in node.meta:
                break
            node.meta["caller"] = stack
        if observing:
            sys.setprofile(self._observer)
        return result


def _stack() -> list[tuple[str, int]]:
    frame, frames = inspect.currentframe(), []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("torchrec.sparse"):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]
