"""Optimizers attached by `apply_optimizer_in_backward`. They are read, and never stepped."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping

from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer

from tpurec.compat import autograd, optimizers
from tpurec.compat.fields import in_backward_optimizers
from tpurec.embeddings.store import TableStore
from tpurec.optim.binding import Binding
from tpurec.optim.rules import FBGEMM_DEFAULTS, UnsupportedOptimizerError, check_supported
from tpurec.optim.updates import Update
from tpurec.tensors.gradient import RowGradient
from tpurec.tensors.parameter import TableParameter, give_optimizer_fields

_TABLE_OPTIONS = {"gradient_clipping", "max_gradient", "stochastic_rounding"}
_OPTIONS_READ = "_tpurec_options_read"

# Held by the backward pass alone, so one that fails leaves nothing behind.
_updates: weakref.WeakValueDictionary[tuple[int, int], Update] = weakref.WeakValueDictionary()
_joined: dict[int, Update] = {}


def fused_binding(parameter: TableParameter) -> Binding | None:
    """The table's in-backward optimizer, if it has one."""
    attached = in_backward_optimizers(parameter)
    if not attached:
        return None
    if len(attached) > 1:
        _drop_copied_optimizers(parameter)
    optimizer = attached[0]
    if not getattr(optimizer, "defaults", {}).get(_OPTIONS_READ):
        check_supported(type(optimizer))
        give_optimizer_fields(optimizer, parameter)
        _read_options(optimizer, optimizers.in_backward_arguments(parameter)[1], parameter.table)
        optimizers.remove_torch_hook(parameter)
        optimizer.defaults[_OPTIONS_READ] = True
    if parameter.requires_grad and not parameter.has_fused_hook:
        parameter.register_post_accumulate_grad_hook(_take_grad)
        parameter.has_fused_hook = True
    return Binding(parameter, optimizer, optimizer.param_groups[0], fused=True)


def _drop_copied_optimizers(parameter: TableParameter) -> None:
    lists = [getattr(parameter, name) for name in optimizers.IN_BACKWARD_ATTRIBUTES]
    if len(lists[0]) - parameter.copied_optimizers > 1:
        raise UnsupportedOptimizerError(
            f"Table {parameter.table!r} has {len(lists[0])} optimizers in backward, and only one "
            "can be fused. Call apply_optimizer_in_backward once for each table."
        )
    for attached in lists:
        del attached[:-1]
    parameter.copied_optimizers = 0


def _read_options(optimizer: Optimizer, given: Mapping[str, object], table: str) -> None:
    """TorchRec's classes swallow any keyword, to hand it to FBGEMM. We honour it or refuse it."""
    group = optimizer.param_groups[0]
    options = {name: value for name, value in given.items() if name not in group}
    if "lr" in given and "learning_rate" in options:
        raise UnsupportedOptimizerError(f"Table {table!r} was given both lr and learning_rate.")
    group.update({**FBGEMM_DEFAULTS.get(type(optimizer), {}), **group})
    _set_options(optimizer, options, table)


def add_fused_options(parameter: TableParameter, options: Mapping[str, object]) -> None:
    """Set options, by FBGEMM's names or torch's, of the table's in-backward optimizer."""
    binding = fused_binding(parameter)
    assert binding is not None
    _set_options(binding.optimizer, dict(options), parameter.table)


def _set_options(optimizer: Optimizer, options: dict[str, object], table: str) -> None:
    group = optimizer.param_groups[0]
    known = (group.keys() | _TABLE_OPTIONS) - {"params"}
    if "learning_rate" in options and "lr" not in options:
        options["lr"] = options.pop("learning_rate")
    if "betas" in group and "betas" not in options:
        beta1, beta2 = group["betas"]
        options["betas"] = options.pop("beta1", beta1), options.pop("beta2", beta2)
    if "betas" not in group and (unused := sorted(options.keys() & {"beta1", "beta2"})):
        warnings.warn(
            f"The {type(optimizer).__name__} of table {table!r} has no use for "
            f"{' and '.join(unused)}, here or in TorchRec.",
            stacklevel=2,
        )
        options = {name: value for name, value in options.items() if name not in unused}
    if unknown := sorted(options.keys() - known):
        raise UnsupportedOptimizerError(
            f"The {type(optimizer).__name__} of table {table!r} was given {', '.join(unknown)}, "
            f"which tpurec would not apply. It takes: {', '.join(sorted(known))}."
        )
    group.update(options)


def update_after_backward(store: TableStore) -> Update:
    """The one update of `store` that runs when the current backward pass ends."""
    key = (autograd.backward_pass_id(), id(store))
    update = _joined.get(id(store)) or _updates.get(key)
    if update is None:
        update = _updates[key] = Update(store)
        autograd.after_backward(update.run)
    return update


@contextlib.contextmanager
def joining_this_backward(store: TableStore) -> Iterator[None]:
    """A backward pass that starts in this block adds to the update of the one now running."""
    _joined[id(store)] = update_after_backward(store)
    try:
        yield
    finally:
        del _joined[id(store)]


def _take_grad(parameter: TableParameter) -> None:
    """Gradients that came through autograd, such as a penalty's, join the fused update."""
    binding = fused_binding(parameter)
    if binding is not None and parameter.grad is not None:
        update_after_backward(parameter.store).add_rows(binding, RowGradient.of(parameter.grad))
        parameter.grad = None


class FusedTableOptimizer(FusedOptimizer):
    """The settings and state of a collection's fused optimizers, a group for each table.

    Updates happen in `backward()`, so `step` and `zero_grad` have nothing to do.
    """

    def __init__(self, bindings: Mapping[str, Binding]) -> None:
        for binding in bindings.values():
            binding.prepare()
        super().__init__(
            {key: binding.parameter for key, binding in bindings.items()},
            {b.parameter: b.optimizer.state[b.parameter] for b in bindings.values()},
            [binding.group for binding in bindings.values()],
        )

    def step(self, closure: object = None) -> None:
        """The tables were stepped in backward."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """The tables keep no gradients."""
