"""Checks that a checkpoint fits a model and its optimizers, before either changes."""

import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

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


def hooked_prefixes(model: nn.Module) -> tuple[str, ...]:
    """How the keys begin that pass through a load hook."""
    return tuple(f"{at}." if at else "" for at, m in model.named_modules() if has_load_hooks(m))


def weight_faults(saved: Mapping[str, object], model: nn.Module) -> list[str]:
    """A module with a load hook may rename or resize its entries, so it judges them itself."""
    current, hooked = model.state_dict(keep_vars=True), hooked_prefixes(model)

    def is_judged(key: str) -> bool:
        return isinstance(current.get(key), TableParameter) or not key.startswith(hooked)

    faults = name_faults(
        [key for key in current if key not in saved and is_judged(key)],
        [key for key in saved if key not in current and is_judged(key)],
    )
    shapes = [
        f"{key} (saved {shape_of(saved[key])}, here {shape_of(value)})"
        for key, value in current.items()
        if key in saved and is_judged(key) and not is_extra_state(key)
        if not is_lazy(value) and shape_of(saved[key]) != shape_of(value)
    ]
    return faults + ([f"Shapes differ: {some(shapes)}."] if shapes else [])


def meta_faults(model: nn.Module) -> list[str]:
    current = model.state_dict(keep_vars=True)
    stranded = [n for n, buffer in model.named_buffers() if buffer.is_meta and n not in current] + [
        name
        for name, parameter in model.named_parameters()
        if parameter.is_meta and is_fused(parameter)
    ]
    if not stranded:
        return []
    return [
        f"It cannot bring {some(stranded)} off the meta device. Call to_empty(device='cpu') "
        "first, then fill any buffers that are not saved and attach dense optimizers."
    ]


def shape_of(value: object) -> tuple[int, ...] | None:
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


class Misfit(NamedTuple):
    """Why a parameter's saved optimizer state does not fit: in a few words, and as an error."""

    name: str
    reason: str
    fault: str


def optimizer_misfits(contents: Contents, optimizers: Optimizers) -> Iterator[Misfit]:
    by_group: dict[int, tuple[str, str]] = {}
    for name, holder in optimizers.holders.items():
        if (saved := contents.trained.get(name)) is None:
            continue
        if saved.optimizer not in (None, holder.class_name):
            yield Misfit(
                name,
                f"saved by {saved.optimizer}, here {holder.class_name}",
                f"{name} was trained by {saved.optimizer}, but has {holder.class_name} here. For "
                "the weights alone, load them before you attach or pass an optimizer.",
            )
            continue
        first, settings = by_group.setdefault(id(holder.group), (name, repr(saved.settings)))
        if settings != repr(saved.settings):
            yield Misfit(
                name,
                f"saved with other settings than {first}, which is in its group",
                f"{first} and {name} were saved with different optimizer settings, but share a "
                "parameter group here. Give each a group of its own.",
            )
            continue
        for key, (_, shape) in slots_of(holder, saved.settings).items():
            if saved.state.get(key) is not None and shape_of(saved.state[key]) != shape:
                has = f"has shape {shape_of(saved.state[key])}, not {shape}"
                yield Misfit(name, f"{key!r} {has}", f"The optimizer's {key!r} for {name} {has}.")
                break


def optimizer_faults(contents: Contents, optimizers: Optimizers) -> list[str]:
    holders, trained = optimizers.holders, contents.trained
    faults = []
    absent = [name for name in holders if name not in trained and not holders[name].in_backward]
    if absent and not contents.is_imported:
        faults.append(
            f"It has no optimizer state for {some(absent)}. Leave the optimizer out to load the "
            "weights alone."
        )
    if misfit := next(optimizer_misfits(contents, optimizers), None):
        faults.append(misfit.fault)
    if optimizers.warmups and len(optimizers.warmups) != len(contents.warmups):
        faults.append(
            f"It has the state of {len(contents.warmups)} WarmupOptimizers, but "
            f"{len(optimizers.warmups)} were passed. Wrap the optimizer after loading."
        )
    return faults


def report_gaps(
    contents: Contents, optimizers: Optimizers, path: object, left_out: list[str] | None = None
) -> None:
    """`left_out` are the notes of a load that was not strict."""
    notes = contents.notes[:5] if left_out is None else left_out + contents.notes
    fresh = [name for name in optimizers.holders if name not in contents.trained]
    if fresh and left_out is None:
        notes.append(f"It has no optimizer state for {some(fresh)}, so theirs was left as it is.")
    if notes:
        what = "the weights in" if left_out is None else "only what matches in"
        warnings.warn(f"Loaded {what} {path}. {' '.join(notes)}", stacklevel=3)
    if unused := [name for name in contents.trained if name not in optimizers.holders]:
        logger.info("No optimizer holds %s, so their saved state was not loaded.", some(unused))
