"""What a captured graph assumes about a model, so that a change is noticed."""

import contextlib
from argparse import Namespace
from collections.abc import Hashable, Iterable, Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from tpurec.step.arguments import CONSTANTS
from tpurec.tensors.parameter import TableParameter

_TORCH_FIELDS = vars(nn.Module()).keys() - {"training"}


def dense_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer but the tables."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in named if not isinstance(tensor, TableParameter)}


def attributes(model: nn.Module) -> dict[tuple[nn.Module, str], Hashable]:
    """The modules' Python values, such as `training` or a temperature, which graphs bake in."""
    found: dict[tuple[nn.Module, str], Hashable] = {}
    for module in model.modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise NotImplementedError(
                f"A {type(module).__name__} has a backward hook, which a compiled step would not "
                "call. Remove it, or train eagerly."
            )
        found[module, "hooks"] = (*module._forward_pre_hooks, *module._forward_hooks)
        for name, value in vars(module).items():
            if name not in _TORCH_FIELDS:
                found[module, name] = _summary(value)
    return found


@contextlib.contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Undo and refuse changes to attributes, which would happen at capture and never again."""
    before = attributes(model)
    saved = {module: dict(vars(module)) for module in model.modules()}
    yield
    changed = [key for key, value in attributes(model).items() if before.get(key) != value]
    for module, name in changed:
        vars(module).pop(name, None)
        vars(module).update(saved[module])
    if changed:
        module, name = changed[0]
        raise NotImplementedError(
            f"{type(module).__name__}.forward changes its attribute {name!r}, which a compiled "
            "step cannot repeat. Return the value, or keep it in a buffer."
        )


def _summary(value: Any) -> Hashable:
    if isinstance(value, CONSTANTS):
        return value
    if type(value) is torch.Tensor:
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, list | tuple):
        return tuple(map(_summary, value))
    if type(value) is dict:
        return tuple(value), tuple(map(_summary, value.values()))
    if isinstance(value, FunctionType):
        return _scalars(map(_contents, value.__closure__ or ()))
    if isinstance(value, Namespace | SimpleNamespace) or hasattr(value, "__dataclass_fields__"):
        return _scalars(getattr(value, "__dict__", {}).values())
    return None


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return None


def _scalars(values: Iterable[Any]) -> Hashable:
    """One level of a closure or a config object, since deeper ones may hold anything."""
    return tuple(_summary(v) for v in values if isinstance(v, (*CONSTANTS, torch.Tensor)))
