"""The parts of torch's tracing that `torch.export` and `torch.compile` keep to themselves."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch._subclasses import fake_tensor, functional_tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import _is_setup_context_defined as is_setup_context_defined
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule, Node
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.graph import _parse_stack_trace
from torch.utils.checkpoint import _checkpoint_impl

from tpurec.compat.loggers import quiet_tracing
from tpurec.compat.parameters import swap_contents
from tpurec.compat.patching import replaced_in_thread

__all__ = ["core_decompositions", "get_decompositions", "has_data_mutation", "is_fake"]
__all__ += ["is_setup_context_defined"]

Decompositions = dict[Any, Callable[..., object]]
"""For each operator, a function that computes it from others."""

check, check_index = torch._check, torch._check_index
"""State a fact about sizes that depend on data, for the tracer to rely on."""

CHECKPOINT = _checkpoint_impl.__code__
"""What runs for every form of `torch.utils.checkpoint`."""

_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)
_OF_TRACING = re.compile("FakeTensor|Functional ?Tensor|tensor subclass|data pointer|fake impl")


def is_tracing_error(error: BaseException) -> bool:
    """Whether it comes of tensors that have no values, so that eager mode would not raise it."""
    return isinstance(error, _NEEDS_VALUES) or bool(_OF_TRACING.search(str(error)))


def all_decompositions() -> Decompositions:
    return decomposition_table | core_aten_decompositions()


def trace(
    function: Callable[..., object],
    examples: Sequence[Tensor],
    table: Decompositions,
    whole: Iterable[OpOverload],
) -> GraphModule:
    """A graph with no operator that works in place. Those in `whole` are not decomposed."""
    kept = {op: _special_op_to_preserve_cia for op in whole if op._can_decompose()}
    mode = functional_tensor.FunctionalTensorMode()

    def unpatched(*tensors: Tensor) -> object:
        # torch.fx has replaced `Module.__call__` and the functions given to `torch.fx.wrap`.
        with _maybe_revert_all_patches():
            return function(*tensors)

    functional = functional_tensor.dispatch_functionalize(unpatched, mode)
    with (
        enable_python_dispatcher(),
        _as_if_exporting(),
        quiet_tracing(),
        _ignore_backend_decomps(),
        _override_composite_implicit_decomp(kept),
    ):
        return make_fx(functional, table, "fake", _allow_non_fake_inputs=True)(*examples)


@contextlib.contextmanager
def _as_if_exporting() -> Iterator[None]:
    """Libraries then leave out checks that read tensors' values.

    The functions that tell them so must give real bools, even where they were imported by name.
    """
    with contextlib.ExitStack() as stack:
        for name in ("is_compiling", "is_exporting"):
            function, flag = getattr(torch.compiler, name), f"_{name}_flag"
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = eval(f"lambda: bool({flag})").__code__
            stack.enter_context(replaced_in_thread(torch.compiler, **{flag: True}))
        yield


def with_backward(
    module: GraphModule,
    examples: Sequence[object],
    table: Decompositions,
    compiler: Callable[[GraphModule], Callable[..., object]],
) -> Callable[..., object]:
    """Have AOTAutograd derive the backward of Dynamo's graph, and `compiler` compile both."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(compiler(graph)),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=table,
    )
    with _ignore_backend_decomps():
        return backend(module, examples)


def is_functionalizing() -> bool:
    """True in traced code, but not in a decomposition, which sees `unwrapped` tensors."""
    return bool(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL))


def is_traced(value: object) -> bool:
    """Whether it is a tensor of `trace`, which has no values."""
    return isinstance(value, functional_tensor.FunctionalTensor)


def make_real(traced: Tensor, real: Tensor) -> None:
    """Turn a traced tensor into `real`, which is used up, wherever it is held."""
    swap_contents(traced, real)
    traced.__class__, real.__class__ = type(real), type(traced)
    vars(traced).clear()


def unwrapped(x: Tensor) -> Tensor:
    """The present value of a traced tensor, as the graph knows it."""
    with torch._C.DisableTorchFunction():  # bringing a view up to date calls operators
        return x.from_functional() if isinstance(x, functional_tensor.FunctionalTensor) else x


def mutations(x: Tensor) -> int:
    """Unlike a tensor's version, this counts a batch norm's changes to its statistics."""
    return torch._functionalize_mutation_counter(vars(x)["elem"]) if is_traced(x) else 0


def is_in_function() -> bool:
    """Whether torch itself is running the `forward` of a `torch.autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def source_of(node: Node) -> list[tuple[str, int]]:
    """The file and line at which Dynamo traced a node, if it noted them."""
    line = _parse_stack_trace(node.meta.get("stack_trace", ""))
    return [(line.file, int(line.lineno))] if line else []
