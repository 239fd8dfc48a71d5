"""What `embedding_bags[name]` and `embeddings[name]` become once their weights are sharded."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tpurec.optim.ddp import notice_ddp
from tpurec.optim.fused_state import notice_loading, notice_saving
from tpurec.planners.spec.tables import DTYPE_BYTES
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter, become_table

_UNSUPPORTED_OPTIONS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
"""Options of torch's modules that TorchRec's configs lack, with the value that turns each off."""


def dtype_name(dtype: torch.dtype, table: str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_BYTES:
        raise TypeError(
            f"Table {table!r} cannot be {name}; tables are {', '.join(DTYPE_BYTES)}. Convert only "
            "the dense modules, or call tpurec.unshard(model) first."
        )
    return name


def _check_option(table: str, option: str, value: object) -> None:
    if value != _UNSUPPORTED_OPTIONS[option]:
        raise NotImplementedError(
            f"Table {table!r} has {option}={value}, which sharded tables do not apply. Remove it; "
            "to ignore padding, leave those ids out of the KeyedJaggedTensor."
        )


def check_table(config: BaseEmbeddingConfig, module: nn.Module, pooled: bool) -> None:
    """Refuse a table's module if sharding would change what it computes."""
    expected = nn.EmbeddingBag if pooled else nn.Embedding
    shape = (config.num_embeddings, config.embedding_dim)
    if (
        type(module) is not expected
        or not isinstance(module.weight, nn.Parameter)
        or type(module.weight) not in (nn.Parameter, torch.Tensor)  # made from a deferred result
        or module.weight.shape != shape
        or (pooled and module.mode != config.pooling.value.lower())
    ):
        raise TypeError(
            f"Table {config.name!r} must be a plain nn.{expected.__name__} with a weight of "
            f"its own, and the shape and pooling of its config, but is {module}."
        )
    for option in _UNSUPPORTED_OPTIONS:
        _check_option(config.name, option, getattr(module, option))


class GuardedTable(nn.Module):
    """A table's module, in which replacing the weight changes the table or else raises."""

    weight: Any  # a `TableParameter`, where torch's classes declare a tensor
    free_options: ClassVar[tuple[str, ...]] = ()
    """Those that a subclass's `forward` reads anew."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSUPPORTED_OPTIONS and name not in self.free_options:
            _check_option(self.weight.table, name, value)
        if name == "mode" and name not in self.free_options and value != self.mode:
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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(1, dtype=self.weight.dtype, device=self.weight.device))
        if not is_on_device(moved) and (moved.device.type != "cpu" or moved.is_shared()):
            raise RuntimeError(
                f"Table {self.weight.table!r} stays on the devices of its plan. Keep the model on "
                "the CPU or on tpurec's own \"tpu\" device, which is not TorchTPU's, or call "
                "tpurec.unshard(model) for one that can move."
            )
        self._convert(moved.dtype, moved.device)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        notice_saving(self.weight)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        notice_loading(self.weight)
        super()._load_from_state_dict(*args, **kwargs)

    def _convert(self, dtype: torch.dtype, device: torch.device) -> None:
        if (dtype, device) != (self.weight.dtype, self.weight.device):
            store, table = self.weight.store, self.weight.table
            store.set_dtype(table, dtype_name(dtype, table))
            become_table(self.weight, store, table, device)


class ShardedEmbeddingBag(GuardedTable, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` whose weight is a sharded table."""


class ShardedEmbedding(GuardedTable, nn.Embedding):
    """An `nn.Embedding` whose weight is a sharded table."""


SHARDED_CLASSES: dict[type, type] = {
    nn.EmbeddingBag: ShardedEmbeddingBag,
    nn.Embedding: ShardedEmbedding,
}


register_module_module_registration_hook(notice_ddp)
