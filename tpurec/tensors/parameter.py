"""A table's weights as a `Parameter`."""

import copy
from typing import Any

import torch
from torch.distributed.optim import apply_optimizer_in_backward as in_backward

from tpurec.embeddings.store import TableStore
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.staging import CPU
from tpurec.tensors.stored import StoredRows

IN_BACKWARD_ATTRIBUTES = ("_in_backward_optimizers", "_optimizer_classes", "_optimizer_kwargs")
"""The lists in which torch records what `apply_optimizer_in_backward` attached."""


class TableParameter(TableTensor):
    """Unlike other handles, it copies and pickles together with its store and fused optimizer."""

    source: StoredRows
    _is_param = True  # makes `isinstance(x, nn.Parameter)` hold
    copied_optimizers = 0
    """How many in-backward optimizers came with a copy. One attached later replaces them."""

    @property
    def store(self) -> TableStore:
        return self.source.store

    @property
    def table(self) -> str:
        return self.source.table

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = (self.store, self.table, self.requires_grad, torch.empty(0, device=self.device))
        return _rebuild, arguments, self._optimizer_attributes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.copied_optimizers = len(state.get(IN_BACKWARD_ATTRIBUTES[0], ()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableParameter":
        twin = _rebuild(copy.deepcopy(self.store, memo), self.table, self.requires_grad, self)
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(self._optimizer_attributes(), memo))
        return twin

    def _optimizer_attributes(self) -> dict[str, Any]:
        for optimizer in getattr(self, IN_BACKWARD_ATTRIBUTES[0], ()):
            give_optimizer_fields(optimizer, self)
        return {name: vars(self)[name] for name in IN_BACKWARD_ATTRIBUTES if name in vars(self)}


def _rebuild(
    store: TableStore, table: str, requires_grad: bool, beside: torch.Tensor | None = None
) -> TableParameter:
    """The device is that of `beside`: a tensor, so that `torch.load` can map its location."""
    device = CPU if beside is None else beside.device
    parameter = TableParameter(StoredRows(store, table, "weight"), device=device)
    parameter.requires_grad = requires_grad
    return parameter


def become_table(parameter: Any, store: TableStore, table: str, device: torch.device = CPU) -> None:
    """Turn `parameter` itself into the table's handle, so optimizers that hold it keep working."""
    handle = _rebuild(store, table, parameter.requires_grad, torch.empty(0, device=device))
    gradient, hooks = parameter.grad, parameter._backward_hooks
    remove_torch_hook(parameter)
    torch._C._swap_tensor_impl(parameter, handle)
    parameter.__class__, handle.__class__ = TableParameter, type(parameter)
    vars(parameter).update(vars(handle))
    vars(parameter).pop("_fused_hook", None)
    if hooks:
        parameter._backward_hooks = hooks
    if gradient is not None and not gradient.is_meta:
        parameter.grad = gradient.to(device, parameter.dtype)


def remove_torch_hook(parameter: torch.Tensor) -> None:
    """Keep torch from stepping the in-backward optimizer, and from holding the old weights."""
    for hook in in_backward.param_to_optim_hook_handle_map.pop(parameter, ()):
        hook.remove()
    in_backward.param_to_acc_grad_map.pop(parameter, None)


def give_optimizer_fields(optimizer: Any, parameter: torch.Tensor) -> None:
    """TorchRec's FBGEMM-only optimizers are bare records, with no groups or state."""
    if not hasattr(optimizer, "param_groups"):
        torch.optim.Optimizer.__init__(optimizer, [parameter], {})
