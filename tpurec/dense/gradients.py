"""Marks where a captured function stops gradients, which a graph of its operators would forget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.compat.tracing import is_fake, is_in_function, mutations
from tpurec.dense.markers import has_gradient, stop_gradient
from tpurec.tensors.handle import TableTensor

_DATA: Any = torch.Tensor.data
_DETACHING = {torch.Tensor.detach, torch.detach, _DATA.__get__}
_EAGER_ONLY = {
    torch.Tensor.register_hook: "register_hook",
    torch.Tensor.detach_: "detach_",
    torch.Tensor.backward: "backward",
    torch.autograd.backward: "backward",
    torch.autograd.grad: "autograd.grad",
    _DATA.__set__: "an assignment to .data",
}


@dataclass
class _Alias:
    """A detached tensor and its source. They would share memory, so each follows the other."""

    source: torch.Tensor
    detached: torch.Tensor
    versions: tuple[int, int]

    def write_back(self) -> None:
        if mutations(self.detached) != self.versions[1]:
            # Autograd would not have seen the change, so the source's gradient passes unchanged.
            zero = torch.where(self.source.isfinite(), self.source - stop_gradient(self.source), 0)
            self.source.copy_(stop_gradient(self.detached) + zero)
            self.versions = mutations(self.source), mutations(self.detached)

    def refresh(self) -> None:
        if mutations(self.source) != self.versions[0]:
            self.detached.copy_(stop_gradient(self.source))
            self.versions = mutations(self.source), mutations(self.detached)


class GradientMarker:
    """A stand-in for autograd during capture, which puts `stop_gradient` where it would stop."""

    def __init__(self) -> None:
        self._aliases: list[_Alias] = []
        self._stopped: dict[torch.Tensor, int] = {}  # with the version that had no gradient

    def call(self, func: Callable[..., object], args: Any, kwargs: Any) -> object:
        """`func(*args, **kwargs)`, for any function of torch's that uses its operands' values."""
        if func in _EAGER_ONLY or torch.is_inference_mode_enabled():
            raise NotImplementedError(
                f"The model uses {_EAGER_ONLY.get(func, 'inference_mode')}, whose effect on "
                "gradients tpurec.compile cannot capture. Express it with detach(), no_grad or a "
                "torch.autograd.Function, or train eagerly."
            )
        check_no_function_runs()
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for operand in operands:
            _check_operand(operand)
        if func in _DETACHING:
            return self._detach(args[0])
        sources = {}
        if not torch.is_grad_enabled():
            detached = {x: self._without_gradient(x) for x in operands}
            args, kwargs = tree_map_only(torch.Tensor, detached.__getitem__, (args, kwargs))
            sources = {copy: source for source, copy in detached.items()}
        versions = {x: mutations(x) for x in sources or operands}
        result = func(*args, **kwargs)
        if any(mutations(x) != version for x, version in versions.items()):
            for alias in reversed(self._aliases):
                alias.write_back()
            for alias in self._aliases:
                alias.refresh()
        if torch.is_grad_enabled():
            return result
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self._stopped[x] = mutations(x)
        # An operator that works in place returns its operand.
        changed = {x: sources[x] for x, version in versions.items() if mutations(x) != version}
        return tree_map_only(torch.Tensor, lambda x: changed.get(x, x), result)

    def _without_gradient(self, x: torch.Tensor) -> torch.Tensor:
        return x if x in self._stopped and self._stopped[x] == mutations(x) else self._detach(x)

    def _detach(self, x: torch.Tensor) -> torch.Tensor:
        if not has_gradient(x.dtype) or not is_fake(x):
            return x
        detached = stop_gradient(x)
        self._aliases.append(_Alias(x, detached, (mutations(x), mutations(detached))))
        return detached


def check_no_function_runs() -> None:
    """Capture replaces `Function.apply`, which a name bound to it earlier bypasses."""
    if is_in_function():
        raise NotImplementedError(
            "The model calls a torch.autograd.Function through a stored `apply`, whose backward "
            "tpurec.compile cannot see. Write the call as TheFunction.apply(...)."
        )


def _check_operand(tensor: torch.Tensor) -> None:
    if isinstance(tensor, TableTensor):
        raise NotImplementedError(
            "The model computes with a sharded table that is not its own, or with a view of one "
            "that was taken beforehand. Make the table a submodule, and read its weight in forward."
        )
    if tensor.requires_grad and not is_fake(tensor):
        raise NotImplementedError(
            "The model uses a tensor that requires a gradient but is not a registered parameter, "
            "so it would never train. Hold it in an nn.ParameterList or nn.ParameterDict."
        )
