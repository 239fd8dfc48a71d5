"""Steps tables on their shards when an ordinary torch optimizer that holds them is stepped."""

import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tpurec.compat.fields import is_fused
from tpurec.compat.optimizers import keep_loaded_state
from tpurec.optim.binding import Binding, check_state_fits
from tpurec.optim.rules import UnsupportedOptimizerError
from tpurec.optim.updates import Update
from tpurec.tensors.gradient import RowGradient
from tpurec.tensors.parameter import TableParameter

_hidden_gradients = weakref.WeakKeyDictionary[Optimizer, dict[TableParameter, torch.Tensor]]()
"""Taken from the tables until an optimizer's step ends, so that torch passes those by."""


@functools.cache
def watch_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # Cast to a half-precision table's dtype, small second moments would be flushed to zero.
    keep_loaded_state(lambda p, state: isinstance(p, TableParameter) and state.dtype == torch.float)


def ordinary_bindings(optimizer: Optimizer) -> Iterator[Binding]:
    """The tables that `optimizer` itself steps, which are those that are not fused."""
    if hasattr(optimizer, "params"):  # TorchRec's wrappers pass the step on to a plain optimizer
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, TableParameter) and not is_fused(parameter):
                yield Binding(parameter, optimizer, group, fused=False)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Step tables from within the closure, which runs after the user's own hooks and closure."""
    bindings = list(ordinary_bindings(optimizer))
    if not bindings or not _can_step_on_shards(optimizer, bindings):
        return None
    users_closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def closure() -> object:
        loss = users_closure() if users_closure is not None else None
        _step_tables(optimizer, bindings)
        return loss

    return args[:1], kwargs | {"closure": closure}


def _can_step_on_shards(optimizer: Optimizer, bindings: list[Binding]) -> bool:
    try:
        for binding in bindings:
            binding.rule()
        if hasattr(optimizer, "found_inf"):
            raise UnsupportedOptimizerError("With fused=True, GradScaler's work is left to torch.")
    except UnsupportedOptimizerError as reason:
        warnings.warn(
            f"{reason} Torch will step the tables instead, which copies each to the host and back "
            "and keeps its state there.",
            stacklevel=4,
        )
        return False
    return True


def _step_tables(optimizer: Optimizer, bindings: list[Binding]) -> None:
    updates: dict[int, Update] = {}
    gradients = {b.parameter: b.parameter.grad for b in bindings if b.parameter.grad is not None}
    check_state_fits(binding for binding in bindings if binding.parameter in gradients)
    for binding in bindings:
        if binding.parameter in gradients:
            store = binding.parameter.store
            rows = RowGradient.of(gradients[binding.parameter])
            updates.setdefault(id(store), Update(store)).add_rows(binding, rows)
    for update in updates.values():
        update.run()
    _hidden_gradients[optimizer] = gradients
    for parameter in gradients:
        parameter.grad = None


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for parameter, gradient in _hidden_gradients.pop(optimizer, {}).items():
        parameter.grad = gradient
