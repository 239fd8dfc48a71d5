"""The parts of torch's tracing that `torch.export` and `torch.compile` keep to themselves."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _compiling_state_context, _special_op_to_preserve_cia
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import _is_setup_context_defined as is_setup_context_defined
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.graph import _parse_stack_trace

from tpurec.compat.patching import replaced

__all__ = ["core_decompositions", "get_decompositions", "has_data_mutation", "is_fake"]
__all__ += ["is_setup_context_defined"]

Decompositions = dict[Any, Callable[..., object]]
"""For each operator, a function that computes it from others."""

check, check_index = torch._check, torch._check_index
"""State a fact about sizes that depend on data, for the tracer to rely on."""

equate_symbols = torch.fx.experimental.symbolic_shapes.ShapeEnv._set_replacement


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
    functional = functional_tensor.dispatch_functionalize(function, mode)
    with (
        enable_python_dispatcher(),
        _compiling_state_context(),  # libraries then leave out checks that read tensors' values
        _ignore_backend_decomps(),
        _override_composite_implicit_decomp(kept),
    ):
        return make_fx(functional, table, "fake", _allow_non_fake_inputs=True)(*examples)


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


@contextlib.contextmanager
def not_compiling() -> Iterator[None]:
    """In this block `torch.compiler.is_compiling()` and `is_exporting()` are false."""
    with replaced(torch.compiler, _is_compiling_flag=False, _is_exporting_flag=False):
        yield


def is_functionalizing() -> bool:
    """True in traced code, but not in a decomposition, which sees `unwrapped` tensors."""
    return bool(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL))


def unwrapped(x: Tensor) -> Tensor:
    """The present value of a traced tensor, as the graph knows it."""
    return x.from_functional() if isinstance(x, functional_tensor.FunctionalTensor) else x


def mutations(x: Tensor) -> int:
    """Unlike a tensor's version, this counts a batch norm's changes to its statistics."""
    is_traced = isinstance(x, functional_tensor.FunctionalTensor)
    return torch._functionalize_mutation_counter(vars(x)["elem"]) if is_traced else 0


def is_in_function() -> bool:
    """Whether torch itself is running the `forward` of a `torch.autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def source_of(node: Node) -> list[tuple[str, int]]:
    """The file and line at which Dynamo traced a node, if it noted them."""
    line = _parse_stack_trace(node.meta.get("stack_trace", ""))
    return [(line.file, int(line.lineno))] if line else []
