"""Reads and sets optimizers' state by parameter name, however they are wrapped or grouped."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)
from torchrec.optim.warmup import WarmupOptimizer

from tpurec.checkpoints.contents import Trained
from tpurec.compat.fields import in_backward_optimizers, is_fused
from tpurec.compat.optimizers import warmup_parameter, wrapped
from tpurec.optim.fused import FusedTableOptimizer, fused_binding
from tpurec.optim.trainers import is_trainers_wrapper
from tpurec.tensors.parameter import TableParameter
from tpurec.tensors.stored import StoredRows

OptimizerOrList = Optimizer | Sequence[Optimizer] | None

_WRAPPERS = (KeyedOptimizerWrapper, OptimizerWrapper)
_PLAIN_STATE_DICTS = (Optimizer.state_dict, KeyedOptimizer.state_dict, OptimizerWrapper.state_dict)


class Holder(NamedTuple):
    """A parameter with the optimizer that trains it, and its group there."""

    parameter: torch.Tensor
    optimizer: Optimizer
    group: dict[str, Any]
    in_backward: bool

    @property
    def class_name(self) -> str:
        """With its package, since TorchRec's Adam is not torch's."""
        kind = type(self.optimizer)
        package = kind.__module__.partition(".")[0]
        return f"{package}.{kind.__name__}" if package in ("torch", "torchrec") else kind.__name__

    @property
    def settings(self) -> dict[str, object]:
        return {name: value for name, value in self.group.items() if is_setting(name)}


def is_setting(name: str) -> bool:
    return name not in ("params", "param_names")


def stored_rows(tensor: object) -> StoredRows | None:
    """The whole table or slot that a handle stands for, if it is on the shards."""
    source = getattr(tensor, "source", None)
    rows = getattr(source, "held", source)
    if isinstance(rows, StoredRows) and rows.shape == rows.store.shape(rows.table, rows.slot):
        return rows
    return None


class Optimizers:
    """A model's optimizers: those attached in backward, and those given, which may be nested.

    `holders` has the `Holder` of each trained parameter, by its key in the state dict.
    """

    def __init__(self, model: nn.Module, given: OptimizerOrList) -> None:
        names: dict[torch.Tensor, str] = {}
        for name, value in (*model.state_dict(keep_vars=True).items(), *model.named_parameters()):
            if isinstance(value, nn.Parameter):
                names.setdefault(value, name)
        self.holders: dict[str, Holder] = {}
        for parameter, name in names.items():
            if isinstance(parameter, TableParameter):
                fused_binding(parameter)
            for optimizer in in_backward_optimizers(parameter):
                self._add(
                    name, Holder(parameter, optimizer, optimizer.param_groups[0], in_backward=True)
                )
        nested = list(_nested(given))
        self.warmups = [optimizer for optimizer in nested if isinstance(optimizer, WarmupOptimizer)]
        holds_no_state = (CombinedOptimizer, *_WRAPPERS, FusedTableOptimizer, EmptyFusedOptimizer)
        self.plain = [
            optimizer for optimizer in nested if not isinstance(optimizer, holds_no_state)
        ]
        for optimizer in self.plain:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter not in names:
                        raise ValueError(
                            f"The {type(optimizer).__name__} holds a parameter of shape "
                            f"{tuple(parameter.shape)} that is not the model's. Pass the model "
                            "that it was made for; put several in an nn.ModuleDict."
                        )
                    if not is_fused(parameter):
                        self._add(names[parameter], Holder(parameter, optimizer, group, False))

    def _add(self, name: str, holder: Holder) -> None:
        if self.holders.setdefault(name, holder).optimizer is not holder.optimizer:
            raise NotImplementedError(
                f"{name} is trained by two optimizers, and a checkpoint has room for one."
            )

    def trained(self) -> dict[str, Trained]:
        return {
            name: Trained(
                holder.class_name,
                holder.settings,
                _with_values(holder.optimizer.state.get(holder.parameter, {})),
            )
            for name, holder in self.holders.items()
        }

    def warmup_states(self) -> list[dict[str, object]]:
        return [optimizer.state.get(warmup_parameter(optimizer), {}) for optimizer in self.warmups]


def _with_values(state: Mapping[str, object]) -> dict[str, object]:
    """State that was made on the meta device stands for that of a fresh optimizer."""
    return {key: value for key, value in state.items() if not getattr(value, "is_meta", False)}


def _nested(optimizer: object) -> Iterator[Optimizer]:
    if isinstance(optimizer, list | tuple):
        inner = optimizer
    elif optimizer is None:
        return
    elif is_trainers_wrapper(optimizer):
        inner = [optimizer.optimizer]  # type: ignore[attr-defined]
    elif not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer or a list of them, got {type(optimizer).__name__}.")
    elif type(optimizer).state_dict not in _PLAIN_STATE_DICTS:
        raise NotImplementedError(
            f"{type(optimizer).__name__} has a state_dict of its own, which a checkpoint would "
            "miss. Pass the optimizer inside it, and keep the rest of its state in `extra`."
        )
    else:
        yield optimizer
        if isinstance(optimizer, CombinedOptimizer):
            inner = [member for _, member in optimizer.optimizers]
        else:
            inner = [wrapped(optimizer)] if isinstance(optimizer, _WRAPPERS) else []
    for member in inner:
        yield from _nested(member)
