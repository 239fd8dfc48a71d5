"""A table's weights as a `Parameter`."""

import copy
import functools
import weakref
from typing import Any, SupportsIndex

import numpy as np
import torch

from tpurec.compat.fields import in_backward_optimizers
from tpurec.compat.optimizers import IN_BACKWARD_ATTRIBUTES, remove_torch_hook
from tpurec.compat.parameters import become
from tpurec.embeddings.store import TableStore
from tpurec.planners.spec.tables import Slot
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.staging import CPU
from tpurec.tensors.stored import StateRows, StoredRows


class TableParameter(TableTensor):
    """The handle to a table's weights, and the home of what tpurec notes about its training.

    Unlike other handles, it copies and pickles together with its store and fused optimizer.
    """

    source: StoredRows
    _is_param = True  # makes `isinstance(x, nn.Parameter)` hold
    copied_optimizers = 0
    """How many in-backward optimizers came with a copy. One attached later replaces them."""
    has_fused_hook = False
    """Whether gradients that reach `.grad` are passed on to the fused update."""
    stepped_by: weakref.ref[torch.optim.Optimizer] | None = None
    """The ordinary optimizer that stepped it last. Only managed collision needs and notes it."""
    evicted: tuple[int, np.ndarray] = (-1, np.empty(0, np.int64))
    """A version of this tensor, and the rows that were evicted between its last update and then."""

    @functools.cached_property
    def slot_owners(self) -> dict[Slot, weakref.ref[StateRows]]:
        """For each slot on the shards, the source of the handle that an optimizer holds to it."""
        return {}

    @property
    def store(self) -> TableStore:
        return self.source.store

    @property
    def table(self) -> str:
        return self.source.table

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        arguments = (self.store, self.table, self.requires_grad, torch.empty(0, device=self.device))
        return _rebuild, arguments, self._optimizer_attributes()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.copied_optimizers = len(in_backward_optimizers(self))

    def __deepcopy__(self, memo: dict[int, object]) -> "TableParameter":
        copied = _rebuild(copy.deepcopy(self.store, memo), self.table, self.requires_grad, self)
        memo[id(self)] = copied
        copied.__setstate__(copy.deepcopy(self._optimizer_attributes(), memo))
        return copied

    def _optimizer_attributes(self) -> dict[str, object]:
        for optimizer in in_backward_optimizers(self):
            give_optimizer_fields(optimizer, self)
        return {name: vars(self)[name] for name in IN_BACKWARD_ATTRIBUTES if name in vars(self)}


def _rebuild(
    store: TableStore, table: str, requires_grad: bool, beside: torch.Tensor | None = None
) -> TableParameter:
    """Pickles name this function, so its name and arguments must stay.

    The device is that of `beside`, a tensor, so that `torch.load` can map its location.
    """
    device = CPU if beside is None else beside.device
    parameter = TableParameter(StoredRows(store, table, "weight"), device=device)
    parameter.requires_grad = requires_grad
    return parameter


def become_table(parameter: Any, store: TableStore, table: str, device: torch.device = CPU) -> None:
    """Turn `parameter` itself into the table's handle, so optimizers that hold it keep working."""
    handle = _rebuild(store, table, parameter.requires_grad, torch.empty(0, device=device))
    gradient = parameter.grad
    remove_torch_hook(parameter)
    become(parameter, handle)
    parameter.has_fused_hook = False
    if gradient is not None and not gradient.is_meta:
        parameter.grad = gradient.to(device, parameter.dtype)


def give_optimizer_fields(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> None:
    """TorchRec's FBGEMM-only optimizers are bare records, with no groups or state."""
    if not hasattr(optimizer, "param_groups"):
        torch.optim.Optimizer.__init__(optimizer, [parameter], {})
