"""Captures a function of tensors as a graph of Core ATen operators."""

import contextlib
import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import record_function
from torch.overrides import TorchFunctionMode

from tpurec.compat import tracing
from tpurec.compat.fields import OpOverload, schema
from tpurec.compat.interrupts import handle_signals, uninterrupted
from tpurec.compat.patching import replaced_in_thread
from tpurec.dense.functions import apply_function
from tpurec.dense.gradients import GradientMarker
from tpurec.dense.jagged import decomposed
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.calling import ASSERTIONS, line_of
from tpurec.dense.lowerings.registry import source_line
from tpurec.dense.markers import outside_capture, tracer
from tpurec.dense.padding.rewrites import for_varying_sizes
from tpurec.dense.residence import METADATA
from tpurec.tensors.staging import autocasting_on_cpu, on_the_cpu

Stack = list[tuple[str, int]]
"""Files and lines, from the outermost frame."""

_BATCH_NORMS = [
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._native_batch_norm_legit_no_training.default,
]
_SHAPE_QUERIES = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point}
_SHAPE_QUERIES |= {torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not}
_SHAPE_QUERIES |= {torch.sym_ite, torch.sym_sqrt, torch.sym_sum}
_REQUIRES_GRAD, _GRAD_FN = (
    vars(torch.Tensor.__base__)[name].__get__ for name in ("requires_grad", "grad_fn")
)
_NO_AUTOGRAD = "The model reads grad_fn, and a compiled step has none. Test requires_grad instead."
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_NEED_MEMORY: dict[object, str] = dict.fromkeys(
    (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__),
    "The model hands a tensor to NumPy, which a compiled step cannot repeat. Compute with torch, "
    "or do that work before the step and pass its result.",
)
_OWN_GENERATOR = (
    "The model draws with generator=, but a compiled step draws from torch's default generator "
    "alone. Leave that argument out, or draw before the step and pass the numbers."
)
_CHANGED_IN_PLACE = (
    "The model changes an input, a parameter or a plain tensor attribute in place, which a "
    "compiled step cannot pass on. Work on a copy, or register the tensor as a buffer."
)


class Observers(NamedTuple):
    """Those who follow a capture.

    Args:
        profile: a profile function, which sees the Python code around torch's functions.
        requires_grad: says what that attribute would be in eager mode, for the frame that reads it.
        made: is given each tensor that torch returns, and the lines that asked for it.
        protected: tensors that, like the function's inputs, must not be changed in place.
        stand_ins: by a real tensor's id, the traced one to use where the function has reached it.
        rewrite: gives the function, arguments and keywords to call, in place of those it is given.
    """

    profile: Callable[[FrameType, str, object], None] | None = None
    requires_grad: Callable[[torch.Tensor, FrameType], bool] | None = None
    made: Callable[[object, Stack], None] | None = None
    protected: Iterable[torch.Tensor] = ()
    stand_ins: Mapping[int, torch.Tensor] = {}
    rewrite: Callable[[Any, Any, Any], tuple[Any, Any, Any]] | None = None


def decompositions() -> tracing.Decompositions:
    """Torch's rewrites into Core ATen, of the operators that have no lowering of their own."""
    table = tracing.core_decompositions() | tracing.get_decompositions(_BATCH_NORMS)
    return {op: rule for op, rule in table.items() if op not in LOWERINGS and op not in ASSERTIONS}


@uninterrupted(gives_way=True)  # or torch could be left with a mode of its tracing on
def capture(
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    rewrites: tracing.Decompositions | None = None,
    observers: Observers = Observers(),  # noqa: B008  # immutable
) -> torch.fx.GraphModule:
    """`function` must reach every tensor that can change through its arguments.

    Args:
        rewrites: further decompositions, by operator. One may decline with `NotImplemented`.
    """

    def traced(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _Calls(observers, tensors) as calls, _profiling(observers.profile):
            results = tuple(function(*tensors))
        if calls.refusal is not None:  # the function caught it, where eager mode raises nothing
            raise calls.refusal
        calls.check_not_changed()
        return results

    table = decompositions()
    table |= {op: _or_else(own, table.get(op)) for op, own in (rewrites or {}).items()}
    nested = functools.partial(capture, observers=Observers(observers.profile))
    apply: object = classmethod(functools.partial(apply_function, nested))
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        replaced_in_thread(torch.autograd.Function, apply=apply),
        replaced_in_thread(record_function, __enter__=lambda own: own, __exit__=lambda *_: None),
    ):
        blanks = [torch.empty(x.shape, dtype=x.dtype) for x in examples]
        module = tracing.trace(traced, blanks, table, LOWERINGS)
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and schema(node.target).is_mutable:
            raise NotImplementedError(_CHANGED_IN_PLACE + line_of(node))
    return module


def _folded_matmul(matrix: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """One product. Torch does this only for a matrix that it knows to require a gradient."""
    return (batch.mT.contiguous() @ matrix.mT).mT.contiguous()


def _or_else(first: Callable[..., object], second: Any) -> Callable[..., object]:
    def decompose(*args: object, **kwargs: object) -> object:
        result = first(*args, **kwargs)
        return second(*args, **kwargs) if result is NotImplemented and second else result

    return decompose


def calling_line() -> str:
    """A remark that names the user's line that is running."""
    return source_line(_stack())


@contextlib.contextmanager
def _profiling(profile: Any) -> Iterator[None]:
    previous = sys.getprofile()
    if profile is None:
        yield
        return
    if previous is not None and not callable(previous):  # one in C, which cannot be put back
        warnings.warn("A step's first call ends the profiling of Python's calls.", stacklevel=2)
        previous = None
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(previous)


def _replaced(value: Any, stand_ins: Mapping[int, torch.Tensor]) -> Any:
    """It calls no library's code, which a profile function would take for the model's."""
    if type(value) is dict:
        return {key: _replaced(item, stand_ins) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_replaced(item, stand_ins) for item in value])
    return stand_ins.get(id(value), value)


class _Calls(TorchFunctionMode):
    """A mode that sees each call to torch. It marks gradients, and notes callers' lines."""

    def __init__(self, observers: Observers, inputs: Sequence[torch.Tensor]) -> None:
        self._observers, self._inputs, self._marker = observers, inputs, GradientMarker()
        self.refusal: Exception | None = None
        self._checkpoints: list[FrameType] = []

    def __exit__(self, *error: Any) -> None:
        self._checkpoints.clear()  # whose frames hold tensors
        super().__exit__(*error)

    def _checkpoint(self) -> int | None:
        """The number of the outermost activation checkpoint that is running."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        if not (running := [frame for frame in frames if frame.f_code is tracing.CHECKPOINT]):
            return None
        if running[-1] not in self._checkpoints:
            self._checkpoints.append(running[-1])
        return len(self._checkpoints)

    def check_not_changed(self) -> None:
        if any(map(tracing.has_data_mutation, (*self._inputs, *self._observers.protected))):
            raise NotImplementedError(_CHANGED_IN_PLACE)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        handle_signals()
        profile, requires_grad, made, _, stand_ins, _ = self._observers
        args, kwargs = _replaced((args, kwargs or {}), stand_ins)
        if requires_grad and func in (_REQUIRES_GRAD, _GRAD_FN):
            answer = requires_grad(args[0], inspect.currentframe().f_back)  # type: ignore[arg-type, union-attr]
            if func == _REQUIRES_GRAD:
                return answer
            if answer and not isinstance(args[0], torch.nn.Parameter):
                self.refusal = self.refusal or NotImplementedError(_NO_AUTOGRAD + calling_line())
                raise self.refusal
        if func is torch.Tensor.retain_grad:  # a step leaves no gradient behind
            return None
        if func in METADATA or func in _SHAPE_QUERIES:
            return func(*args, **kwargs)
        is_profiling = profile is not None and sys.getprofile() is profile
        if is_profiling:
            sys.setprofile(None)
        try:
            result, stack, number = self._call(func, args, kwargs), _stack(), self._checkpoint()
            for node in reversed(tracer().graph.nodes):
                if "caller" in node.meta:
                    break
                node.meta["caller"], node.meta["checkpoint"] = stack, number
            if made:
                made(result, stack)
            return result
        finally:
            if is_profiling:
                sys.setprofile(profile)

    def _call(self, func: Callable[..., object], args: Any, kwargs: Any) -> object:
        try:
            if func in _NEED_MEMORY or kwargs.get("generator") is not None:
                raise NotImplementedError(_NEED_MEMORY.get(func, _OWN_GENERATOR))
            args, kwargs = on_the_cpu(func, (args, kwargs), outside_capture)
            func, args, kwargs = decomposed(*for_varying_sizes(func, args, kwargs))
            if func in _MATMULS and [x.dim() for x in args] == [2, 3] and not kwargs:
                func = _folded_matmul
            if self._observers.rewrite:
                func, args, kwargs = self._observers.rewrite(func, args, kwargs)
            before = [tracing.mutations(x) for x in args[:1]]
            with autocasting_on_cpu():
                result = self._marker.call(func, args, kwargs)
            if before != [tracing.mutations(x) for x in args[:1]] or "out" in kwargs:
                self.check_not_changed()  # now, while the user's line is known
            return result
        except Exception as error:
            refusal = as_refusal(error, _stack())
            if refusal is None:
                raise
            self.refusal = self.refusal or refusal
            raise refusal from (None if refusal is error else error)


def as_refusal(error: Exception, stack: Stack) -> Exception | None:
    """An error of capture's own, worded with the user's line. One of the model's gives None."""
    line, text = source_line(stack), str(error)
    if "mutating a non-functional tensor" in text:
        return NotImplementedError(_CHANGED_IN_PLACE + line)
    if tracing.is_tracing_error(error):
        return NotImplementedError(
            f"The model does something that needs its tensors' values or memory{line}, and they "
            "have neither while it is captured. Write it with torch's operators, or train "
            f"eagerly. Torch says: {text.partition(chr(10))[0][:200]}"
        )
    if not isinstance(error, NotImplementedError) or "not implemented for '" in text:
        return None
    if " (at " not in text:
        error.args = (text + line,)
    return error


def _stack() -> Stack:
    frame, frames = inspect.currentframe(), []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("torchrec.sparse"):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]
