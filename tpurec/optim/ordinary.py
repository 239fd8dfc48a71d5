"""Steps tables on their shards when an ordinary torch optimizer that holds them is stepped."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tpurec.optim.binding import Binding
from tpurec.optim.rules import UnsupportedOptimizerError
from tpurec.optim.updates import Update
from tpurec.tensors.gradient import RowGradient
from tpurec.tensors.parameter import TableParameter


@functools.cache
def watch_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _keep_loaded_state_in_float32()


def _keep_loaded_state_in_float32() -> None:
    """`load_state_dict` casts state to its parameter's dtype, and has no global hook to stop it.

    For a half-precision table, that would flush small second moments to zero.
    """
    optimizers: Any = torch.optim.Optimizer
    cast = optimizers._process_value_according_to_param_policy

    def cast_unless_table(param: torch.Tensor, value: torch.Tensor, *args: Any) -> torch.Tensor:
        if isinstance(param, TableParameter) and value.dtype == torch.float32:
            return value
        return cast(param, value, *args)

    optimizers._process_value_according_to_param_policy = staticmethod(cast_unless_table)


def ordinary_bindings(optimizer: Any) -> Iterator[Binding]:
    """The tables in `optimizer` that are not fused."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, TableParameter) and not hasattr(
                parameter, "_in_backward_optimizers"
            ):
                yield Binding(parameter, optimizer, group, fused=False)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Step tables from within the closure, which runs after the user's own hooks and closure."""
    if hasattr(optimizer, "params"):  # TorchRec's wrappers pass the step on to a plain optimizer
        return None
    bindings = list(ordinary_bindings(optimizer))
    if not bindings or not _can_step_on_shards(optimizer, bindings):
        return None
    own_closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

    def closure() -> Any:
        loss = own_closure() if own_closure is not None else None
        _step_tables(optimizer, bindings)
        return loss

    return args[:1], kwargs | {"closure": closure}


def _can_step_on_shards(optimizer: Any, bindings: list[Binding]) -> bool:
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


def _step_tables(optimizer: Any, bindings: list[Binding]) -> None:
    updates: dict[int, Update] = {}
    gradients = {b.parameter: b.parameter.grad for b in bindings if b.parameter.grad is not None}
    for binding in bindings:
        if binding.parameter in gradients:
            store = binding.parameter.store
            rows = RowGradient.of(gradients[binding.parameter])
            updates.setdefault(id(store), Update(store)).add_rows(binding, rows)
    for update in updates.values():
        update.run()
    # Hidden until the step ends, so that torch passes these tables by.
    optimizer._hidden_table_gradients = gradients
    for parameter in gradients:
        parameter.grad = None


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, gradient in vars(optimizer).pop("_hidden_table_gradients", {}).items():
        parameter.grad = gradient
