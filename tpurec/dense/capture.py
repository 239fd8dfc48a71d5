"""Captures a function of tensors as a graph of Core ATen operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._subclasses.fake_tensor import is_fake
from torch.export.graph_signature import OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.residence import METADATA
from tpurec.tensors.handle import TableTensor


@torch.library.custom_op("tpurec::stop_gradient", mutates_args=())
def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("tpurec::external", mutates_args=())
def external(anchor: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """A value that the graph's caller supplies by name. `anchor` is any input of the graph."""
    raise NotImplementedError("tpurec::external exists only in captured graphs.")


stop_gradient.register_fake(lambda x: torch.empty_like(x))
external.register_fake(lambda anchor, name, shape, dtype: anchor.new_empty(shape, dtype=dtype))

_BATCH_NORMS = [
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._native_batch_norm_legit_no_training.default,
]
_DETACHING = {torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_EAGER_ONLY = {torch.Tensor.register_hook, torch.Tensor.detach_, torch.Tensor.backward}


class _GradientGuard(TorchFunctionMode):
    """Export forgets where gradients stop or are overridden. This marks or refuses such places."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func not in METADATA:
            tree_map_only(torch.Tensor, _check_operand, (args, kwargs))
        if func in _EAGER_ONLY or not torch._C._is_fwd_grad_enabled():
            what = name if func in _EAGER_ONLY else "a torch.autograd.Function or inference_mode"
            raise NotImplementedError(
                f"The model uses {what}, whose effect on gradients tpurec.compile cannot capture. "
                "Express it with detach() or no_grad, or train eagerly."
            )
        if func in _DETACHING:
            return stop_gradient(args[0])
        result = func(*args, **kwargs)
        if torch.is_grad_enabled():
            return result
        return tree_map_only(
            torch.Tensor, lambda x: x if any(x is y for y in args) else stop_gradient(x), result
        )


def _check_operand(tensor: torch.Tensor) -> None:
    if isinstance(tensor, TableTensor):
        raise NotImplementedError(
            "The model computes with a sharded table's weight. In a compiled step, tables can only "
            "be read through their collection; train eagerly, or look the rows up."
        )
    if tensor.requires_grad and not is_fake(tensor):
        raise NotImplementedError(
            "The model uses a tensor that requires a gradient but is not a registered parameter, "
            "so it would never train. Hold it in an nn.ParameterList or nn.ParameterDict."
        )


def capture(
    function: Callable[..., Sequence[torch.Tensor]], examples: Sequence[torch.Tensor]
) -> torch.export.ExportedProgram:
    """`function` must reach every tensor that can change through its arguments."""

    class Function(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with torch.enable_grad(), _GradientGuard():
                return tuple(function(*tensors))

    with torch.inference_mode(False), torch.enable_grad():
        blanks = tuple(torch.empty(x.shape, dtype=x.dtype) for x in examples)
        program = torch.export.export(Function(), blanks, strict=False)
        decompositions = torch.export.default_decompositions()
        decompositions.update(get_decompositions(_BATCH_NORMS))
        for operator in LOWERINGS:
            if operator in decompositions:
                decompositions.pop(operator)
        program = program.run_decompositions(decompositions)
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise NotImplementedError(
            "The model changes an input, a parameter or a plain tensor attribute in place, which "
            "a compiled step cannot pass on. Work on a copy, or register the tensor as a buffer."
        )
    return program
