"""Checks that a checkpoint fits a model and its optimizers, before either changes."""

import logging
import warnings
from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.parameter import is_lazy

from tpurec.checkpoints.contents import Contents
from tpurec.checkpoints.optimizers import Holder, Optimizers
from tpurec.compat.fields import is_fused
from tpurec.compat.state_dicts import bare_key, has_load_hooks, is_extra_state
from tpurec.optim.rules import UnsupportedOptimizerError, next_rule
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot
from tpurec.tensors.parameter import TableParameter

logger = logging.getLogger("tpurec")


class Names:
    """A map from saved keys to the model's, whichever of the two had wrappers around modules."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys, self._by_bare = keys, {bare_key(key): key for key in keys}

    def __call__(self, key: str) -> str:
        return key if key in self._keys else self._by_bare.get(bare_key(key), key)


def some(names: Collection[str]) -> str:
    listed = ", ".join(list(names)[:5])
    return listed if len(names) <= 5 else f"{listed} and {len(names) - 5} more"


def name_faults(missing: Collection[str], unexpected: Collection[str]) -> list[str]:
    faults = [f"It lacks {some(missing)}."] if missing else []
    return faults + ([f"The model has no {some(unexpected)}."] if unexpected else [])


def weight_faults(saved: Mapping[str, object], model: nn.Module) -> list[str]:
    """A module with a load hook may rename or resize its entries, so it judges them itself."""
    current = model.state_dict(keep_vars=True)
    hooked = tuple(
        f"{path}." if path else ""
        for path, module in model.named_modules()
        if has_load_hooks(module)
    )

    def is_judged(key: str) -> bool:
        return isinstance(current.get(key), TableParameter) or not key.startswith(hooked)

    faults = name_faults(
        [key for key in current if key not in saved and is_judged(key)],
        [key for key in saved if key not in current and is_judged(key)],
    )
    shapes = [
        f"{key} (saved {_shape(saved[key])}, here {_shape(value)})"
        for key, value in current.items()
        if key in saved and is_judged(key) and not is_extra_state(key)
        if not is_lazy(value) and _shape(saved[key]) != _shape(value)
    ]
    faults += [f"Shapes differ: {some(shapes)}."] if shapes else []
    stranded = [n for n, buffer in model.named_buffers() if buffer.is_meta and n not in current] + [
        name
        for name, parameter in model.named_parameters()
        if parameter.is_meta and is_fused(parameter)
    ]
    if stranded:
        faults.append(
            f"It cannot bring {some(stranded)} off the meta device. Call to_empty(device='cpu') "
            "first, then fill any buffers that are not saved and attach dense optimizers."
        )
    return faults


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if hasattr(value, "shape") else None


def slots_of(
    holder: Holder, settings: Mapping[str, object]
) -> dict[str, tuple[Slot, tuple[int, int]]]:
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
    absent = [name for name in holders if name not in trained and not holders[name].in_backward]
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
