"""Finds a model's weights and optimizer state in a checkpoint that PyTorch or TorchRec wrote."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpurec.checkpoints.contents import Contents, SavedArray
from tpurec.checkpoints.imported_state import add_optimizer
from tpurec.checkpoints.matching import Names
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.checkpoints.torch_files import read_file, read_folder

_MAX_DEPTH = 4


def import_checkpoint(
    path: Path, model: nn.Module, optimizers: Optimizers, key: str | None
) -> Contents:
    saved, checks = read_folder(path) if path.is_dir() else read_file(path)
    nodes = dict(_mappings(saved))
    contents = Contents(_weights(path, nodes, model.state_dict(), key), checks=checks)
    contents.is_imported = True
    numbers = {k: v for k, v in nodes[""].items() if isinstance(v, bool | int | float | str)}
    contents.extra = numbers or None
    state_dicts = [one for one in nodes.values() if _is_optimizers(one)]
    unpaired = list(optimizers.plain)
    for state_dict in state_dicts:
        add_optimizer(contents, state_dict, optimizers, unpaired)
    return contents


def _mappings(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every dict, by its keys joined with slashes."""
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if isinstance(node, Mapping) and len(path) <= _MAX_DEPTH:
        yield "/".join(path), node
        if not _is_optimizers(node):
            for key, inner in node.items():
                yield from _mappings(inner, (*path, str(key)))


def _is_optimizers(node: Mapping[Any, Any]) -> bool:
    state = node.get("state")
    has_state = isinstance(state, Mapping) and all(isinstance(x, Mapping) for x in state.values())
    return "param_groups" in node or (has_state and len(node) == 1)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, SavedArray) or (isinstance(value, torch.Tensor) and not value.is_meta)


def _weights(path: Path, nodes: Mapping[str, Any], own: Any, key: str | None) -> dict[str, Any]:
    name_of = Names(own)
    found = {
        place: {
            name_of(name): value
            for name, value in node.items()
            if _is_tensor(value) or (str(name).endswith("_extra_state") and name_of(name) in own)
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
    scores = {place: len(weights.keys() & own.keys()) for place, weights in found.items()}
    best = [place for place, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]]:
        raise ValueError(f"{path} has this model's weights under {best}. Choose one with key=.")
    return found[max(best, key=lambda place: len(found[place]))]
