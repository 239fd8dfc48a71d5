"""Finds a model's weights and optimizer state in a checkpoint that PyTorch or TorchRec wrote.

The state of a torch, TorchRec or FBGEMM optimizer is fitted to the optimizers at hand.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpurec.checkpoints.contents import Contents, RowIndex, SavedArray, Trained
from tpurec.checkpoints.matching import Names, shape_of, some
from tpurec.checkpoints.optimizers import Holder, Optimizers, is_setting
from tpurec.checkpoints.torch_files import read_file, read_folder
from tpurec.compat.state_dicts import is_extra_state
from tpurec.optim.rules import UnsupportedOptimizerError, next_rule
from tpurec.tensors.parameter import TableParameter

_MAX_DEPTH = 4

_FOR_THE_OLD_DEVICE = {"foreach", "fused", "capturable"}


def import_checkpoint(
    path: Path, model: nn.Module, optimizers: Optimizers, key: str | None, strict: bool
) -> Contents:
    saved, checks = read_folder(path) if path.is_dir() else read_file(path)
    nodes = dict(_mappings(saved))
    current = model.state_dict()
    weights = _weights(path, nodes, current, key)
    numbers = {k: v for k, v in nodes[""].items() if isinstance(v, bool | int | float | str)}
    contents = Contents(weights, extra=numbers or None, checks=checks, is_imported=True)
    state_dicts, unpaired = list(filter(_is_optimizers, nodes.values())), list(optimizers.plain)
    if strict or weights.keys() == current.keys():
        candidates: Iterable[list[Optimizer]] = [unpaired] * len(state_dicts)
    else:
        candidates = _in_same_place(state_dicts, optimizers, weights)
    for state_dict, own in zip(state_dicts, candidates, strict=True):
        _add_optimizer(contents, state_dict, optimizers, own, may_grow=not strict)
    return contents


def _in_same_place(
    state_dicts: list[Mapping[str, Any]], optimizers: Optimizers, weights: Collection[str]
) -> Iterator[list[Optimizer]]:
    """The optimizer, if any, whose parameters each state dict numbers, in a model that has changed.

    Lengths then prove nothing, and a new parameter may have shifted the numbers of the others.
    """
    new = {holder.optimizer for name, holder in optimizers.holders.items() if name not in weights}
    numbered = [at for at, saved in enumerate(state_dicts) if _is_numbered(_members(saved))]
    is_paired = len(numbered) == len(optimizers.plain)
    by_place = dict(zip(numbered, optimizers.plain, strict=True)) if is_paired else {}
    for at in range(len(state_dicts)):
        yield [by_place[at]] if at in by_place and by_place[at] not in new else []


def _mappings(node: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every dict, by its keys joined with slashes."""
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if isinstance(node, Mapping) and len(path) <= _MAX_DEPTH:
        yield "/".join(path), node
        if not _is_optimizers(node):
            for key, inner in node.items():
                yield from _mappings(inner, (*path, str(key)))


def _is_optimizers(node: Mapping[str, object]) -> bool:
    state = node.get("state")
    has_state = isinstance(state, Mapping) and all(isinstance(x, Mapping) for x in state.values())
    return "param_groups" in node or (has_state and len(node) == 1)


def _is_tensor(value: object) -> bool:
    return isinstance(value, SavedArray) or (isinstance(value, torch.Tensor) and not value.is_meta)


def _weights(
    path: Path,
    nodes: Mapping[str, Mapping[str, object]],
    model_keys: Collection[str],
    key: str | None,
) -> dict[str, object]:
    name_of = Names(model_keys)
    found = {
        place: {
            name_of(str(name)): value
            for name, value in node.items()
            if _is_tensor(value) or (is_extra_state(str(name)) and name_of(name) in model_keys)
        }
        for place, node in nodes.items()
    }
    found = {place: weights for place, weights in found.items() if weights}
    if not found:
        raise ValueError(f"{path} holds no state_dict.")
    if key is not None:
        if key not in found:
            raise ValueError(f"{path} has no state_dict under {key!r}, only under {list(found)}.")
        return found[key]
    scores = {place: len(weights.keys() & model_keys) for place, weights in found.items()}
    best = [place for place, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]]:
        raise ValueError(f"{path} has this model's weights under {best}. Choose one with key=.")
    return found[max(best, key=lambda place: len(found[place]))]


def _items(node: Any) -> list[Any]:
    """A list, which torch.distributed.checkpoint may have taken apart."""
    return list(node.values() if isinstance(node, Mapping) else node)


def _members(saved: Mapping[str, Any]) -> list[list[int | str]]:
    return [_items(group.get("params", ())) for group in _items(saved.get("param_groups", ()))]


def _is_numbered(members: list[list[int | str]]) -> bool:
    return bool(members) and all(isinstance(key, int) for keys in members for key in keys)


def _add_optimizer(
    contents: Contents,
    saved: Mapping[str, Any],
    optimizers: Optimizers,
    unpaired: list[Optimizer],
    may_grow: bool,
) -> None:
    """Add one optimizer's saved state dict to `contents`, as far as it fits."""
    groups, members = _items(saved.get("param_groups", ())), _members(saved)
    names = _by_position(members, optimizers, unpaired)
    name_of = Names(optimizers.holders)
    settings = {
        str(key): {k: v for k, v in group.items() if is_setting(k) and k not in _FOR_THE_OLD_DEVICE}
        for group, keys in zip(groups, members, strict=True)
        for key in keys
    }
    states = {str(key): dict(state) for key, state in saved.get("state", {}).items()}
    warmups = [states.pop(key) for key in list(states) if states[key].keys() == {"warmup"}]
    contents.warmups += warmups
    misfits = []
    for key in settings | states:
        name = names.get(key) or name_of(key)
        trained = Trained(None, settings.get(key, {}), states.get(key, {}))
        holder = optimizers.holders.get(name)
        saved_shape = shape_of(contents.weights.get(name)) if may_grow else None
        if holder and _adapt(trained, holder, name, saved_shape, contents.notes):
            contents.trained[name] = trained
        elif trained.state:
            misfits.append(f"parameter {key}" if key.isdigit() else name)
    if misfits:
        contents.notes.append(
            f"Its optimizer state for {some(misfits)} was not loaded. To load it, attach or pass "
            "an optimizer of the same kind, with the same parameters."
        )


def _by_position(
    members: list[list[int | str]], optimizers: Optimizers, unpaired: list[Optimizer]
) -> dict[str, str]:
    """Torch numbers parameters. Take the names from the next optimizer with groups as long."""
    if _is_numbered(members):
        name_of = {holder.parameter: name for name, holder in optimizers.holders.items()}
        for optimizer in unpaired:
            groups = [group["params"] for group in optimizer.param_groups]
            if list(map(len, groups)) == list(map(len, members)):
                unpaired.remove(optimizer)
                pairs = (zip(*pair, strict=True) for pair in zip(members, groups, strict=True))
                return {str(key): name_of[parameter] for pair in pairs for key, parameter in pair}
    return {}


@dataclass(eq=False)
class _Column(SavedArray):
    """A vector as a matrix of one column, since FBGEMM keeps row-wise state as a vector."""

    vector: SavedArray | torch.Tensor

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.vector.shape[0], 1), self.vector.dtype

    def __getitem__(self, rows: RowIndex) -> torch.Tensor:
        return self.vector[rows][:, None]


def _adapt(
    trained: Trained,
    holder: Holder,
    name: str,
    saved_shape: tuple[int, ...] | None,
    notes: list[str],
) -> bool:
    """Give the state torch's keys and shapes, and say whether it is for this kind of optimizer."""
    if not trained.settings.keys() <= holder.group.keys() | {"initial_lr"}:
        return False
    try:
        rule = next_rule(type(holder.optimizer), {**holder.group, **trained.settings}, {})
    except UnsupportedOptimizerError:
        return bool(trained.settings)  # which are all that tells its kind
    keys, state = set(rule.state_keys.values()), trained.state
    if isinstance(holder.parameter, TableParameter) and any("." in key for key in state):
        renamed = {"momentum1": "sum" if "sum" in keys else "exp_avg", "momentum2": "exp_avg_sq"}
        saved = {key.rpartition(".")[2]: value for key, value in state.items()}
        state = {"step": torch.tensor(0.0, device="cpu")}
        for key, value in saved.items():
            state[renamed.get(key, key)] = _Column(value) if len(value.shape) == 1 else value
        if "exp_avg" in state.keys() & keys:
            notes.append(f"It has no step count for {name}, so as in FBGEMM that starts from 0.")
    if isinstance(state.get("step"), int):  # as older versions of torch saved it
        state["step"] = torch.tensor(float(state["step"]), device="cpu")
    arrays = {key: value for key, value in state.items() if key != "step" and value is not None}
    shape = saved_shape or tuple(holder.parameter.shape)
    is_row_wise = {"sum": "rowwise" in rule.formula, "exp_avg_sq": "rowwise" in rule.formula}
    trained.state = state
    return not arrays or {key: tuple(value.shape) for key, value in arrays.items()} == {
        key: (*shape[:1], 1) if is_row_wise.get(key) else shape for key in keys
    }
