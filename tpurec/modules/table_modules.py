"""What `embedding_bags[name]` and `embeddings[name]` become once their weights are sharded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpurec.planners.spec.tables import DTYPE_BYTES
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter, become_table

UNSUPPORTED_OPTIONS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
"""Options of torch's modules that TorchRec's configs lack, with the value that turns each off."""


def dtype_name(dtype: torch.dtype, table: str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_BYTES:
        raise TypeError(
            f"Table {table!r} cannot be {name}; tables are {', '.join(DTYPE_BYTES)}. Convert only "
            "the dense modules, or call tpurec.unshard(model) first."
        )
    return name


def check_option(table: str, option: str, value: Any) -> None:
    if value != UNSUPPORTED_OPTIONS[option]:
        raise NotImplementedError(
            f"Table {table!r} has {option}={value}, which sharded tables do not apply. Remove it; "
            "to ignore padding, leave those ids out of the KeyedJaggedTensor."
        )


def is_served(tensor: torch.Tensor) -> bool:
    """Whether a collection can hand its results to where this tensor is."""
    return is_on_device(tensor) or (tensor.device.type == "cpu" and not tensor.is_shared())


class _GuardedTable(nn.Module):
    """Turns what would replace the weight into a change of the table, or into an error."""

    weight: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in UNSUPPORTED_OPTIONS:
            check_option(self.weight.table, name, value)
        if name == "mode" and value != self.mode:
            raise AttributeError("Set a sharded table's pooling in its config, not afterwards.")
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif param is not self.weight:
            if param is None or isinstance(param, TableParameter):
                raise ValueError(
                    f"The weight of table {self.weight.table!r} cannot be removed, or tied to "
                    "another's. To share rows, list both features in one table's feature_names."
                )
            if param.shape == self.weight.shape:
                self._convert(param.dtype, self.weight.device)
            self.weight.data = param
            self.weight.requires_grad = param.requires_grad

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        moved = fn(torch.empty(1, dtype=self.weight.dtype, device=self.weight.device))
        if not is_served(moved):
            raise RuntimeError(
                f"Table {self.weight.table!r} stays on the devices of its plan. Keep the model on "
                "the CPU or on tpurec's own \"tpu\" device, which is not TorchTPU's, or call "
                "tpurec.unshard(model) for one that can move."
            )
        self._convert(moved.dtype, moved.device)
        return self

    def _convert(self, dtype: torch.dtype, device: torch.device) -> None:
        if (dtype, device) != (self.weight.dtype, self.weight.device):
            store, table = self.weight.store, self.weight.table
            store.set_dtype(table, dtype_name(dtype, table))
            become_table(self.weight, store, table, device)


class ShardedEmbeddingBag(_GuardedTable, nn.EmbeddingBag):
    pass


class ShardedEmbedding(_GuardedTable, nn.Embedding):
    pass


SHARDED_CLASSES: dict[type, type] = {
    nn.EmbeddingBag: ShardedEmbeddingBag,
    nn.Embedding: ShardedEmbedding,
}
