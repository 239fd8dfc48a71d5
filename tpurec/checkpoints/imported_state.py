"""Fits the state_dict of a torch, TorchRec or FBGEMM optimizer to the optimizers at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tpurec.checkpoints.contents import Contents, SavedArray, Trained
from tpurec.checkpoints.matching import Names, some
from tpurec.checkpoints.optimizers import Holder, Optimizers, is_setting
from tpurec.optim.rules import UnsupportedOptimizerError, next_rule
from tpurec.tensors.parameter import TableParameter

_FOR_THE_OLD_DEVICE = {"foreach", "fused", "capturable"}


def _items(node: Any) -> list[Any]:
    """A list, which torch.distributed.checkpoint may have taken apart."""
    return list(node.values() if isinstance(node, Mapping) else node)


def add_optimizer(
    contents: Contents, saved: Mapping[str, Any], optimizers: Optimizers, unpaired: list[Any]
) -> None:
    groups = _items(saved.get("param_groups", ()))
    members = [_items(group.get("params", ())) for group in groups]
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
        if holder and _adapt(trained, holder, name, contents.notes):
            contents.trained[name] = trained
        elif trained.state:
            misfits.append(f"parameter {key}" if key.isdigit() else name)
    if misfits:
        contents.notes.append(
            f"Its optimizer state for {some(misfits)} was not loaded. To load it, attach or pass "
            "an optimizer of the same kind, with the same parameters."
        )


def _by_position(members: list[list[Any]], optimizers: Optimizers, unpaired: Any) -> dict[str, str]:
    """Torch numbers parameters. Take the names from the next optimizer with groups as long."""
    if all(isinstance(key, int) for keys in members for key in keys):
        name_of = {holder.parameter: name for name, holder in optimizers.holders.items()}
        for optimizer in unpaired:
            own = [group["params"] for group in optimizer.param_groups]
            if list(map(len, own)) == list(map(len, members)):
                unpaired.remove(optimizer)
                pairs = (zip(*pair, strict=True) for pair in zip(members, own, strict=True))
                return {str(key): name_of[parameter] for pair in pairs for key, parameter in pair}
    return {}


@dataclass(eq=False)
class _Column(SavedArray):
    """FBGEMM keeps row-wise state as a vector."""

    vector: Any

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.vector.shape[0], 1), self.vector.dtype

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return self.vector[rows][:, None]


def _adapt(trained: Trained, holder: Holder, name: str, notes: list[str]) -> bool:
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
    rows, shape = holder.parameter.shape[:1], holder.parameter.shape
    is_row_wise = {"sum": "rowwise" in rule.formula, "exp_avg_sq": "rowwise" in rule.formula}
    trained.state = state
    return not arrays or {key: tuple(value.shape) for key, value in arrays.items()} == {
        key: (*rows, 1) if is_row_wise.get(key) else tuple(shape) for key in keys
    }
