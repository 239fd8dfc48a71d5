"""Captures a function of tensors as a graph of Core ATen operators."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context, _special_op_to_preserve_cia
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from tpurec.dense.functions import apply_function
from tpurec.dense.gradients import GradientMarker
from tpurec.dense.graph import source_line
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.markers import outside_capture, tracer
from tpurec.dense.residence import METADATA
from tpurec.tensors.staging import autocasting_on_cpu, on_the_cpu

Observer = Callable[[Any, str, Any], None]

_BATCH_NORMS = [
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._native_batch_norm_legit_no_training.default,
]
_SHAPE_QUERIES = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point}
_CHANGED_IN_PLACE = (
    "The model changes an input, a parameter or a plain tensor attribute in place, which a "
    "compiled step cannot pass on. Work on a copy, or register the tensor as a buffer."
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's rewrites into Core ATen, of the operators that have no lowering of their own."""
    table = _core_aten_decompositions_post_autograd() | get_decompositions(_BATCH_NORMS)
    return {operator: rule for operator, rule in table.items() if operator not in LOWERINGS}


def capture(
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    rewrites: Mapping[Any, Callable[..., Any]] | None = None,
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

    table = decompositions() | dict(rewrites or {})
    functional = dispatch_functionalize(traced, FunctionalTensorMode())
    with _tracing(observer):
        blanks = [torch.empty(x.shape, dtype=x.dtype) for x in examples]
        module = make_fx(functional, table, "fake", _allow_non_fake_inputs=True)(*blanks)
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            raise NotImplementedError(_CHANGED_IN_PLACE)
    return module


def check_not_changed(inputs: Sequence[torch.Tensor]) -> None:
    if any(map(has_data_mutation, inputs)):
        raise NotImplementedError(_CHANGED_IN_PLACE)


def calling_line() -> str:
    """A remark that names the user's line that is running."""
    return source_line(_stack())


@contextlib.contextmanager
def _tracing(observer: Observer | None) -> Iterator[None]:
    apply: Any = functools.partial(apply_function, functools.partial(capture, observer=observer))
    whole = {op: _special_op_to_preserve_cia for op in LOWERINGS if op._can_decompose()}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        enable_python_dispatcher(),
        _compiling_state_context(),  # libraries then leave out checks that read tensors' values
        _ignore_backend_decomps(),
        _override_composite_implicit_decomp(whole),
        mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)),
    ):
        yield


@contextlib.contextmanager
def _observing(observer: Observer | None) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(observer or previous)
    try:
        yield
    finally:
        sys.setprofile(previous)


class _Calls(TorchFunctionMode):
    """Sees each call to torch: marks gradients, and notes the caller's line on the new nodes."""

    def __init__(self, observer: Observer | None) -> None:
        self._observer, self._marker = observer, GradientMarker()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
    frame: Any = sys._getframe()
    frames = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("torchrec.sparse"):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]
