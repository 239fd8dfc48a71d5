"""Private state of parameters, and of the modules that hold them."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

_MEMBERS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Exchange all that C++ holds of two tensors. Their classes and Python attributes stay."""
    torch._C._swap_tensor_impl(a, b)


def become(parameter: Tensor, other: Tensor) -> None:
    """Turn `parameter` into `other`, which is used up. Its identity and its tensor hooks stay."""
    hooks = parameter._backward_hooks
    swap_contents(parameter, other)
    parameter.__class__, other.__class__ = type(other), type(parameter)
    vars(parameter).update(vars(other))
    if hooks:
        parameter._backward_hooks = hooks


def weights_of(modules: nn.ModuleDict, names: Iterable[str]) -> dict[str, Any]:
    """The `weight` parameter of each. Every lookup asks, and `Module.__getattr__` is slow."""
    return {name: modules._modules[name]._parameters.get("weight") for name in names}


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """What initialises the module's own parameters. `MultiheadAttention` keeps that private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


class TransparentWrapper(nn.Module):
    """A module around another, whose parameters, buffers and submodules it has as its own.

    Sharing them, in place of holding a submodule, keeps a prefix out of their names.
    """

    _wrapped: nn.Module

    def __init__(self, module: nn.Module) -> None:
        vars(self)["_wrapped"], was_training = module, module.training
        super().__init__()
        self.training = was_training
        vars(self).update({name: vars(module)[name] for name in _MEMBERS})

    @property
    def module(self) -> nn.Module:
        return self._wrapped

    @property
    def training(self) -> bool:
        return self.module.training

    @training.setter
    def training(self, mode: bool) -> None:
        self.module.training = mode

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.module._apply(fn, recurse)
        return self


def weight_holders(modules: nn.ModuleDict) -> list[dict[str, Any]]:
    """The dicts that `weights_of` reads."""
    return [modules._modules, *(module._parameters for module in modules.values())]


def pass_for_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` hold for an instance of a subclass."""
    vars(tensor)["_is_param"] = True
