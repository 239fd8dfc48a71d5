"""Checks that a checkpoint fits a model and its optimizers, before either changes."""

import logging
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from tpurec.checkpoints.contents import Contents
from tpurec.checkpoints.optimizers import Holder, Optimizers
from tpurec.optim.rules import UnsupportedOptimizerError, next_rule
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot
from tpurec.tensors.parameter import TableParameter

logger = logging.getLogger("tpurec")


_WRAPPER_NAMES = {"module", "_orig_mod", "_dmp_wrapped_module"}


class Names:
    """The model's key for a saved one, whichever of the two had wrappers around its modules."""

    def __init__(self, own: Collection[str]) -> None:
        self._own, self._by_bare = own, {self._bare(key): key for key in own}

    @staticmethod
    def _bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)

    def __call__(self, key: Any) -> str:
        return key if key in self._own else self._by_bare.get(self._bare(str(key)), str(key))


def some(names: Collection[str]) -> str:
    listed = ", ".join(list(names)[:5])
    return listed if len(names) <= 5 else f"{listed} and {len(names) - 5} more"


def name_faults(missing: Collection[str], unexpected: Collection[str]) -> list[str]:
    faults = [f"It lacks {some(missing)}."] if missing else []
    return faults + ([f"The model has no {some(unexpected)}."] if unexpected else [])


def weight_faults(saved: Mapping[str, Any], model: nn.Module) -> list[str]:
    """A module with a load hook may rename or resize its entries, so it judges them itself."""
    own = model.state_dict(keep_vars=True)
    hooked = tuple(
        f"{path}." if path else ""
        for path, module in model.named_modules()
        if module._load_state_dict_pre_hooks
    )

    def is_judged(key: str) -> bool:
        return isinstance(own.get(key), TableParameter) or not key.startswith(hooked)

    faults = name_faults(
        [key for key in own if key not in saved and is_judged(key)],
        [key for key in saved if key not in own and is_judged(key)],
    )
    shapes = [
        f"{key} (saved {_shape(saved[key])}, here {_shape(value)})"
        for key, value in own.items()
        if key in saved and is_judged(key) and not key.endswith("_extra_state")
        if not is_lazy(value) and _shape(saved[key]) != _shape(value)
    ]
    faults += [f"Shapes differ: {some(shapes)}."] if shapes else []
    stranded = [n for n, buffer in model.named_buffers() if buffer.is_meta and n not in own] + [
        name
        for name, parameter in model.named_parameters()
        if parameter.is_meta and hasattr(parameter, "_in_backward_optimizers")
    ]
    if stranded:
        faults.append(
            f"It cannot bring {some(stranded)} off the meta device. Call to_empty(device='cpu') "
            "first, then fill any buffers that are not saved and attach dense optimizers."
        )
    return faults


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if hasattr(value, "shape") else None


def slots_of(holder: Holder, settings: Mapping[str, Any]) -> dict[str, tuple[Slot, Any]]:
    """By torch's key, the slot and shape of each part of the state that a table's shards keep."""
    if not isinstance(holder.parameter, TableParameter):
        return {}
    try:
        rule = next_rule(type(holder.optimizer), {**holder.group, **settings}, {})
    except UnsupportedOptimizerError:
        return {}  # torch steps the table, with state on the host
    rows, width = holder.parameter.shape
    return {
        rule.state_keys[slot]: (slot, (rows, 1 if extent == "row" else width))
        for slot, extent in OPTIMIZER_STATE.get(rule.formula, {}).items()
    }


def optimizer_faults(contents: Contents, optimizers: Optimizers) -> list[str]:
    holders, trained = optimizers.holders, contents.trained
    faults = []
    by_group: dict[int, tuple[str, str]] = {}
    absent = [name for name, one in holders.items() if name not in trained and not one.in_backward]
    if absent and not contents.is_imported:
        faults.append(
            f"It has no optimizer state for {some(absent)}. Leave the optimizer out to load the "
            "weights alone."
        )
    for name in (name for name in holders if name in trained):
        holder, saved = holders[name], trained[name]
        if saved.optimizer not in (None, holder.class_name):
            return [
                *faults,
                f"{name} was trained by {saved.optimizer}, but has {holder.class_name} here. For "
                "the weights alone, load them before you attach or pass an optimizer.",
            ]
        first, settings = by_group.setdefault(id(holder.group), (name, repr(saved.settings)))
        if settings != repr(saved.settings):
            return [
                *faults,
                f"{first} and {name} were saved with different optimizer settings, but share a "
                "parameter group here. Give each a group of its own.",
            ]
        faults += [
            f"The optimizer's {key!r} for {name} has shape {_shape(saved.state[key])}, not {shape}."
            for key, (_, shape) in slots_of(holder, saved.settings).items()
            if saved.state.get(key) is not None and _shape(saved.state[key]) != shape
        ]
    if optimizers.warmups and len(optimizers.warmups) != len(contents.warmups):
        faults.append(
            f"It has the state of {len(contents.warmups)} WarmupOptimizers, but "
            f"{len(optimizers.warmups)} were passed. Wrap the optimizer after loading."
        )
    return faults


def report_gaps(contents: Contents, optimizers: Optimizers, path: object) -> None:
    notes = contents.notes[:5]
    if fresh := [name for name in optimizers.holders if name not in contents.trained]:
        notes.append(f"It has no optimizer state for {some(fresh)}, so theirs was left as it is.")
    if notes:
        warnings.warn(f"Loaded the weights in {path}. {' '.join(notes)}", stacklevel=3)
    if unused := [name for name in contents.trained if name not in optimizers.holders]:
        logger.info("No optimizer holds %s, so their saved state was not loaded.", some(unused))
