"""Private fields of tensors, modules and operators."""

from collections.abc import Sequence

import torch
from torch._C import FunctionSchema
from torch._ops import OpOverload

from tpurec.compat.hooks import TENSOR_HOOKS

__all__ = ["OpOverload"]

HOOK_ACCESS = {
    getattr(vars(torch._C.TensorBase)[name], access)
    for name in TENSOR_HOOKS
    for access in ("__get__", "__set__")
}
"""What `__torch_function__` is called with when a tensor's hooks are read or set."""

without_torch_function = torch._C.DisableTorchFunctionSubclass

dict_version = torch._C._dynamo.guards.dict_version
"""A number that changes whenever the dict does."""

MEMBERS = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module keeps what `Module.__getattr__` finds."""


def schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def overload_of(operator: object) -> object:
    """The overload behind the result of `torch.library.custom_op`. Anything else is returned."""
    return getattr(operator, "_opoverload", operator)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor is on the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def has_foreign_memory(tensor: torch.Tensor) -> bool:
    """Whether its memory is not torch's own, but a NumPy array's, a file's or other processes'."""
    if tensor.untyped_storage().resizable():
        return False
    try:
        tensor.detach()._lazy_clone()  # it takes torch's own only
    except RuntimeError:
        return True
    tensor.data_ptr()  # ends the copy on write, at no cost
    return False


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size, under all the tensors on them."""
    a._swap_data_ptr_(b)  # type: ignore[attr-defined]


def script_attributes(module: torch.jit.ScriptModule) -> list[object]:
    """The values of all that a TorchScript module and its submodules hold."""
    iterators = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    return [value for _, value in iterators["named_attributes_r"]]


def is_held_outside_python(tensor: torch.Tensor) -> bool:
    """Whether C++ holds the tensor itself, as a TorchScript module or an autograd graph does."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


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
