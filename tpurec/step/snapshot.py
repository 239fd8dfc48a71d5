"""A model's dense state, and what capture must leave as it found it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from tpurec.compat.fields import has_backward_hooks
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.step.arguments import CONSTANTS
from tpurec.tensors.parameter import TableParameter

_CACHES = {"_flat_weights", "_flat_weight_refs"}
"""Attributes that torch's recurrent layers rebuild from their parameters."""


def dense_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer but the tables, and the id mappings that stay on the host."""
    buffers = list(model.named_buffers())
    on_host = buffers and {id(x) for one in our_collisions(model) for x in one.buffers()}
    named = (*model.named_parameters(), *((n, x) for n, x in buffers if id(x) not in on_host))
    return {name: tensor for name, tensor in named if not isinstance(tensor, TableParameter)}


def check_no_backward_hooks(model: nn.Module) -> None:
    for module in model.modules():
        if has_backward_hooks(module):
            raise NotImplementedError(
                f"A {type(module).__name__} has a backward hook, which a compiled step would not "
                "call. Remove it, or train eagerly."
            )


@contextlib.contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Undo and refuse changes to attributes, which would happen at capture and never again."""
    saved = {module: dict(vars(module)) for module in model.modules()}
    contents = {
        (module, name): value.copy()
        for module, fields in saved.items()
        for name, value in fields.items()
        if type(value) in (list, dict)
    }
    changed = []
    try:
        yield
    finally:
        for module, before in saved.items():
            now = vars(module)
            changed += [(module, n) for n in now | before if _differs(now.get(n), before.get(n))]
            now.clear()
            now.update(before)
        for (module, name), content in contents.items():
            container = saved[module][name]
            if _differs(container, content):
                changed.append((module, name))
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)
    for module, name in changed:
        if name not in _CACHES:
            raise NotImplementedError(
                f"{type(module).__name__}.forward changes its attribute {name!r}, which a compiled "
                "step cannot repeat. Return the value, or update a buffer in place."
            )


def _differs(now: object, before: object) -> bool:
    if now is before or type(now) is not type(before):
        return now is not before
    if isinstance(now, dict) and isinstance(before, dict):
        return _differs(list(now.items()), list(before.items()))
    if isinstance(now, list | tuple) and isinstance(before, list | tuple):
        return len(now) != len(before) or any(map(_differs, now, before))
    return not isinstance(now, CONSTANTS) or now != before
