"""Private fields of tensors, modules and operators."""

from collections.abc import Sequence

import torch
from torch._C import FunctionSchema
from torch._ops import OpOverload

__all__ = ["OpOverload"]

HOOK_ACCESS = {vars(torch._C.TensorBase)["_backward_hooks"].__get__}
HOOK_ACCESS |= {vars(torch._C.TensorBase)["_backward_hooks"].__set__}
"""What `__torch_function__` is called with when a tensor's hooks are read or set."""

without_torch_function = torch._C.DisableTorchFunctionSubclass


def schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def overload_of(operator: object) -> object:
    """The overload behind the result of `torch.library.custom_op`. Anything else is returned."""
    return getattr(operator, "_opoverload", operator)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor is on the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether `register_hook` has attached any that are still there."""
    return bool(tensor._backward_hooks)


def in_backward_optimizers(parameter: torch.Tensor) -> Sequence[torch.optim.Optimizer]:
    """Those that `apply_optimizer_in_backward` has attached."""
    return getattr(parameter, "_in_backward_optimizers", ())


def is_fused(parameter: torch.Tensor) -> bool:
    """Whether it is stepped in backward, and so has no gradient afterwards."""
    return bool(in_backward_optimizers(parameter))
