"""Marks where a captured function stops gradients, which a graph of its operators would forget."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.dense.markers import stop_gradient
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
    """In eager mode a detached tensor shares its source's memory. Here each follows the other."""

    source: torch.Tensor
    detached: torch.Tensor
    versions: tuple[int, int]

    def write_back(self) -> None:
        if _version(self.detached) != self.versions[1]:
            # Autograd would not have seen the change, so the source's gradient passes unchanged.
            zero = torch.where(self.source.isfinite(), self.source - stop_gradient(self.source), 0)
            self.source.copy_(stop_gradient(self.detached) + zero)
            self.versions = _version(self.source), _version(self.detached)

    def refresh(self) -> None:
        if _version(self.source) != self.versions[0]:
            self.detached.copy_(stop_gradient(self.source))
            self.versions = _version(self.source), _version(self.detached)


class GradientMarker:
    def __init__(self) -> None:
        self._aliases: list[_Alias] = []
        self._stopped: dict[torch.Tensor, int] = {}  # with the version that had no gradient

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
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
        versions = {x: _version(x) for x in sources or operands}
        result = func(*args, **kwargs)
        if any(_version(x) != version for x, version in versions.items()):
            for alias in reversed(self._aliases):
                alias.write_back()
            for alias in self._aliases:
                alias.refresh()
        if torch.is_grad_enabled():
            return result
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self._stopped[x] = _version(x)
        # An operator that works in place returns its operand.
        changed = {x: sources[x] for x, version in versions.items() if _version(x) != version}
        return tree_map_only(torch.Tensor, lambda x: changed.get(x, x), result)

    def _without_gradient(self, x: torch.Tensor) -> torch.Tensor:
        return x if x in self._stopped and self._stopped[x] == _version(x) else self._detach(x)

    def _detach(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or not is_fake(x):
            return x
        detached = stop_gradient(x)
        self._aliases.append(_Alias(x, detached, (_version(x), _version(detached))))
        return detached


def check_no_function_runs() -> None:
    """Capture replaces `Function.apply`, which a name bound to it earlier bypasses."""
    if not torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            "The model calls a torch.autograd.Function through a stored `apply`, whose backward "
            "tpurec.compile cannot see. Write the call as TheFunction.apply(...)."
        )


def _version(x: Any) -> int:
    """Unlike `x._version`, this counts a batch norm's changes to its statistics."""
    is_traced = isinstance(x, FunctionalTensor)
    return torch._functionalize_mutation_counter(x.elem) if is_traced else 0


def _check_operand(tensor: torch.Tensor) -> None:
    if isinstance(tensor, TableTensor):
        raise NotImplementedError(
            "The model computes with a sharded table's weight. In a compiled step, tables can only "
            "be read through their collection; train eagerly, or look the rows up."
        )
    if tensor.requires_grad and not is_fake(tensor):
        raise NotImplementedError(
            "The model uses a tensor that requires a gradient but is not a registered parameter, "
            "so it would never train. Hold it in an nn.ParameterList or nn.ParameterDict."
        )
