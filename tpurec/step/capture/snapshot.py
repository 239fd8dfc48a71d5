"""A model's dense state, and what capture must leave as it found it."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tpurec.compat.fields import has_backward_hooks
from tpurec.compat.hooks import GLOBAL_BACKWARD_HOOKS
from tpurec.compat.pytree import tree_leaves
from tpurec.compat.tracing import is_traced
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.step.arguments import CONSTANTS
from tpurec.tensors.parameter import TableParameter

CACHES = {"_flat_weights", "_flat_weight_refs"}
"""Attributes that torch's recurrent layers rebuild from their parameters."""


def dense_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer but the tables, and the id mappings that stay on the host."""
    buffers = list(model.named_buffers())
    on_host = buffers and {id(x) for one in our_collisions(model) for x in one.buffers()}
    named = (*model.named_parameters(), *((n, x) for n, x in buffers if id(x) not in on_host))
    return {name: tensor for name, tensor in named if not isinstance(tensor, TableParameter)}


def tied_names(model: nn.Module, state: dict[str, torch.Tensor]) -> dict[str, str]:
    """For each place that holds a tensor of `state`, its name there. A shared module counts once.

    `functional_call` would swap its tensors once for each path, and not put them back.
    """
    first, names = {id(tensor): name for name, tensor in state.items()}, dict[str, str]()
    for path, module in model.named_modules():
        for members in (module.named_parameters, module.named_buffers):
            own = members(path, recurse=False, remove_duplicate=False)
            names |= {name: first[id(tensor)] for name, tensor in own if id(tensor) in first}
    return names


def check_no_backward_hooks(model: nn.Module) -> None:
    hooked = (name for name, module in model.named_modules() if has_backward_hooks(module))
    if name := "Every module" if any(GLOBAL_BACKWARD_HOOKS) else next(hooked, None):
        raise NotImplementedError(
            f"{name} has a backward hook, which a compiled step would not call. Remove it, or "
            "train eagerly."
        )


class Snapshot:
    """Shallow copies from before a capture: of a model's attributes, and of what it may change."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.lines: dict[object, str] = {}
        """For an attribute's name, a remark on the line that set it."""
        for module in self._modules:
            self.keep(vars(module))
            for value in vars(module).values():
                self.keep(value)

    def keep(self, container: object) -> None:
        if isinstance(container, dict | list | deque) and id(container) not in self._copies:
            copy = dict(container) if isinstance(container, dict) else list(container)
            self._copies[id(container)] = container, copy

    def before(self, container: Any) -> Any:
        return self._copies.get(id(container), (None, container))[1]

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo and refuse changes to attributes, which would happen at capture and never again."""
        changed = []
        try:
            yield
        finally:
            for module in self._modules:
                now, before = vars(module), self.before(vars(module))
                names = [n for n in now | before if _differs(now.get(n), before.get(n))]
                if names or len(now) != len(before):
                    _restore(now, before)
                for name, value in before.items():
                    if type(value) in (list, dict) and _differs(value, self.before(value)):
                        names.append(name)
                        _restore(value, self.before(value))
                changed += [(module, name) for name in names if name not in CACHES]
        for module, name in changed:
            raise NotImplementedError(
                f"{type(module).__name__}.forward changes its attribute {name!r}"
                f"{self.lines.get(name, '')}, which a compiled step cannot repeat. Return the "
                "value, or update a buffer in place."
            )

    def remove_traced_tensors(self) -> None:
        """After a capture that failed, so that the user's caches and logs hold none."""
        for container, before in self._copies.values():
            if isinstance(container, dict):
                for key, value in list(container.items()):
                    if value is not before.get(key) and _holds_traced(value):
                        container[key] = before.get(key)
                        if key not in before:
                            del container[key]
            elif _holds_traced(list(container)):
                _restore(container, before)


def _holds_traced(value: object) -> bool:
    return any(map(is_traced, tree_leaves(value)))


def _restore(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # never empty, since another thread may be reading it
        container.update(before)
        for key in container.keys() - before.keys():
            del container[key]
    else:
        container.clear()
        container.extend(before)


def _differs(now: object, before: object) -> bool:
    if now is before or type(now) is not type(before):
        return now is not before
    if isinstance(now, dict) and isinstance(before, dict):
        return _differs(list(now.items()), list(before.items()))
    if isinstance(now, list | tuple) and isinstance(before, list | tuple):
        return len(now) != len(before) or any(map(_differs, now, before))
    return not isinstance(now, CONSTANTS) or now != before
