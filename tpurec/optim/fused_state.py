"""Puts fused optimizers into the checkpoints of trainers, which save only those that they step."""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.keyed import KeyedOptimizer

from tpurec.compat.fields import in_backward_optimizers, is_fused
from tpurec.compat.optimizers import is_marked_stepped
from tpurec.compat.trainers import LIGHTNING, calling_package, package_of
from tpurec.optim.binding import KEPT, RESUMED, Binding
from tpurec.optim.fused import FusedTableOptimizer, fused_binding
from tpurec.optim.trainers import is_trainers_wrapper
from tpurec.optim.wrappers import unwrapped
from tpurec.tensors.parameter import TableParameter

Given = TypeVar("Given", bound=Optimizer)

_KEY = "fused"
_TRAINERS = LIGHTNING | {"accelerate", "torchtitan", "transformers"}


def keep_fused_state(model: nn.Module, optimizer: Given) -> Given:
    """Make `optimizer.state_dict()` hold the state and settings of the model's fused optimizers.

    A trainer that saves and loads `optimizer` then resumes those too. Returns `optimizer`.

    Args:
        optimizer: one of torch's, or a TorchRec `KeyedOptimizer` that includes the fused ones.

    Example:
        >>> import tpurec
        >>> from torch.distributed.optim import _apply_optimizer_in_backward
        >>> model = tpurec.shard(nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 1)))
        >>> _apply_optimizer_in_backward(torch.optim.Adagrad, model[0].parameters(), {"lr": 0.1})
        >>> optimizer = tpurec.keep_fused_state(model, torch.optim.Adam(model[1].parameters()))
        >>> optimizer.state_dict()["fused"]["0.weight"]["state"]["sum"].shape
        torch.Size([100, 8])
    """
    fused = {name: parameter for name, parameter in model.named_parameters() if is_fused(parameter)}
    if not fused:
        raise ValueError(
            "The model has no fused optimizer to keep. Call apply_optimizer_in_backward first."
        )
    attached = [_optimizer_of(name, parameter) for name, parameter in fused.items()]
    inner: Any = optimizer
    while is_trainers_wrapper(inner):
        inner = inner.optimizer
    if isinstance(inner, KeyedOptimizer):
        parts = (part for part in unwrapped(inner) if isinstance(part, FusedTableOptimizer))
        held = {parameter for part in parts for parameter in part.params.values()}
        if missing := [name for name, parameter in fused.items() if parameter not in held]:
            raise ValueError(
                f"The {type(inner).__name__} lacks the fused optimizer of {missing[0]}. Put it in "
                "a CombinedOptimizer with tpurec.fused_optimizer(model), or pass one of torch's."
            )
        inner.save_param_groups(True)
    else:
        inner.register_state_dict_post_hook(functools.partial(_save, fused))
        inner.register_load_state_dict_pre_hook(functools.partial(_load, fused))
    for one in attached:
        vars(one)[KEPT] = True
    return optimizer


def _optimizer_of(name: str, parameter: torch.Tensor) -> Optimizer:
    if isinstance(parameter, TableParameter):
        fused_binding(parameter)
    optimizer, *others = in_backward_optimizers(parameter)
    if others:
        raise NotImplementedError(f"{name} has several optimizers in backward; attach one.")
    return optimizer


def _class_name(optimizer: Optimizer) -> str:
    return f"{package_of(type(optimizer))}.{type(optimizer).__name__}"


def _save(fused: dict[str, nn.Parameter], _: Optimizer, state_dict: dict[str, Any]) -> None:
    state_dict[_KEY] = {}
    for name, parameter in fused.items():
        optimizer = _optimizer_of(name, parameter)
        state_dict[_KEY][name] = {
            "optimizer": _class_name(optimizer),
            "settings": {k: v for k, v in optimizer.param_groups[0].items() if k != "params"},
            "state": dict(optimizer.state.get(parameter, {})),
        }


def _load(fused: dict[str, nn.Parameter], _: Optimizer, state_dict: dict[str, Any]) -> None:
    if _KEY not in state_dict:
        warnings.warn(
            "This checkpoint was saved without tpurec.keep_fused_state, so the fused optimizers "
            "keep the state that they have now.",
            stacklevel=3,
        )
        return
    optimizers = {name: _optimizer_of(name, parameter) for name, parameter in fused.items()}
    ours = {name: _class_name(optimizer) for name, optimizer in optimizers.items()}
    theirs = {name: saved["optimizer"] for name, saved in state_dict[_KEY].items()}
    if ours != theirs:
        raise ValueError(
            f"The checkpoint has the fused optimizers {dict(theirs.items() - ours.items())} where "
            f"the model has {dict(ours.items() - theirs.items())}. Attach the same ones, and pass "
            "keep_fused_state the same module as when it was saved."
        )
    for name, saved in state_dict[_KEY].items():
        parameter, optimizer = fused[name], optimizers[name]
        optimizer.param_groups[0].update(saved["settings"])
        state = optimizer.state[parameter]  # which a `FusedTableOptimizer` shares
        state.clear()
        for key, value in saved["state"].items():
            is_copied = key == "step" or not isinstance(parameter, TableParameter)
            device = "cpu" if key == "step" else parameter.device
            state[key] = value.to(device, copy=True) if is_copied else value
        if isinstance(parameter, TableParameter):
            Binding(parameter, optimizer, optimizer.param_groups[0], fused=True).prepare()


def notice_saving(table: TableParameter) -> None:
    """Warn if a trainer saves the table, and so may miss its optimizer's state."""
    binding = _fused_under_trainer(table)
    if binding is not None and is_marked_stepped(binding.optimizer):
        binding.warn_unless_kept()


def notice_loading(table: TableParameter) -> None:
    """The warning waits for an update, since Lightning loads before it makes its optimizers."""
    if (binding := _fused_under_trainer(table)) is not None:
        vars(binding.optimizer)[RESUMED] = True


def _fused_under_trainer(table: TableParameter) -> Binding | None:
    if is_fused(table) and calling_package(("safetensors", "torch", "tpurec")) in _TRAINERS:
        return fused_binding(table)
    return None
