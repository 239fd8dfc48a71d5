"""Chooses which of a model's `nn.Embedding` and `nn.EmbeddingBag` modules become tables."""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tpurec.compat.fields import is_fused
from tpurec.modules.embeddings import CONVERTED_CLASSES, Converted, describe
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.optim.rules import next_rule
from tpurec.optim.wrappers import plain_optimizers
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table, group_name
from tpurec.tensors.parameter import TableParameter

Embeddings: TypeAlias = Literal["all", "none"] | Sequence[str] | None

Group: TypeAlias = dict[Table, nn.Module]

LARGE_ELEMENTS = 2**22
"""A module with so many weights is worth a warning if it stays on every device."""


_left_out = weakref.WeakSet[nn.Module]()


def plain_embeddings(model: nn.Module) -> dict[str, Any]:
    """Those that are not converted, and belong to no collection."""
    taken = {id(m) for own, _ in find_collections(model).values() for m in own.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, tuple(CONVERTED_CLASSES))
        and not (isinstance(module, Converted) or id(module) in taken)
    }


def choose(model: nn.Module, embeddings: Embeddings, plan: Plan | None = None) -> list[Group]:
    """The modules to convert, by the store that they will share. Nothing changes.

    By default they are those of the plan, or else all in a model without a collection.
    """
    found = plain_embeddings(model)
    if embeddings is None and plan is not None:
        planned = {placement.table.path for placement in plan.tables}
        embeddings = [path for path in found if (path or "weight") in planned]
    elif embeddings is None:
        embeddings = "none" if find_collections(model) else "all"
    if isinstance(embeddings, str):
        if embeddings not in ("all", "none"):
            raise ValueError(
                f'embeddings is {embeddings!r}; give "all", "none" or a list of module paths.'
            )
        return grouped(model, found if embeddings == "all" else ())
    modules = dict(model.named_modules(remove_duplicate=False))
    first_paths = {id(module): path for path, module in found.items()}
    paths = []
    for path in (path for path in embeddings if not isinstance(modules.get(path), Converted)):
        if id(modules.get(path)) not in first_paths:
            raise ValueError(
                f"embeddings names {path!r}, which is no nn.Embedding or nn.EmbeddingBag of the "
                f"model. Those are: {list(found)[:30]}."
            )
        paths.append(first_paths[id(modules[path])])
    for path, obstacle in obstacles(model, paths).items():
        raise NotImplementedError(f"{path} cannot be sharded: {obstacle}. Leave it out.")
    return grouped(model, paths)


def grouped(model: nn.Module, paths: Iterable[str]) -> list[Group]:
    """Bags go together, and so do sequences of one width. It warns of those that must stay."""
    wanted = dict.fromkeys(paths)
    for path, obstacle in obstacles(model, wanted).items():
        warnings.warn(
            f"{path or 'The model'} is not sharded, so each device holds all of it: {obstacle}.",
            stacklevel=5,
        )
        del wanted[path]
    groups: dict[object, Group] = defaultdict(dict)
    for path, module in model.named_modules():
        if path in wanted:
            table = describe(path, module)
            groups[None if table.pooled else table.embedding_dim][table] = module
    owners = our_collections(model).items()
    taken = {
        replace(t, collection=at).path for at, own in owners for t in own.store.tables.values()
    }

    def named(group: Group) -> Group:
        """A module that has been replaced keeps its table, and its name."""
        first = next(iter(group)).name
        name = group_name(first) if taken.isdisjoint(table.name for table in group) else first
        return {replace(table, collection=name): module for table, module in group.items()}

    return list(map(named, groups.values()))


def obstacles(model: nn.Module, paths: Iterable[str]) -> dict[str, str]:
    if not (paths := list(paths)):
        return {}
    holders = Counter(_place(p) for m in model.modules() for p in m.parameters(recurse=False))
    found = {path: _obstacle(model.get_submodule(path), holders) for path in paths}
    return {path: obstacle for path, obstacle in found.items() if obstacle}


def _place(parameter: torch.Tensor) -> int:
    """Equal for two that are tied, also if only by their memory."""
    has_memory = not is_lazy(parameter) and not isinstance(parameter, TableParameter)
    has_memory = has_memory and parameter.is_cpu and parameter.layout == torch.strided
    return (has_memory and parameter.data_ptr()) or id(parameter)


def _obstacle(module: Any, holders: Counter[int]) -> str | None:
    if type(module) not in CONVERTED_CLASSES:
        return f"it is a {type(module).__name__}, whose own behaviour would be lost"
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return "its weight is computed, and no parameter"
    if holders[_place(module.weight)] > 1:
        return "its weight is tied to another module's"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "tables apply neither max_norm nor scale_grad_by_freq"
    if getattr(module, "mode", None) == "max":
        return "tables pool by sum or mean, not by max"
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    if module.weight.dtype not in dtypes or not module.weight.numel():
        return f"its weight is {module.weight.dtype} of shape {tuple(module.weight.shape)}"
    return None


def leave_the_rest(model: nn.Module, embeddings: Embeddings) -> None:
    """After `shard`: note that the user has left them out, or else warn of the large ones."""
    left = plain_embeddings(model)
    if embeddings is not None:
        _left_out.update(left.values())
        return
    large = [p for p, m in left.items() if m.num_embeddings * m.embedding_dim >= LARGE_ELEMENTS]
    named = {} if find_collections(model) else obstacles(model, large)
    if large := [path for path in large if path not in named]:
        warnings.warn(
            f"These embeddings are not sharded, so each device holds all of them: "
            f'{", ".join(large)}. Pass embeddings="all" or a list of paths to shard them, or '
            '"none" to keep them so.',
            stacklevel=4,
        )


def choose_sparse(model: nn.Module, optimizer: Optimizer | None) -> list[Group]:
    """Those with `sparse=True` that are trained, by an optimizer that tables can have."""
    if not any(vars(module).get("sparse") is True for module in model.modules()):
        return []
    trained = {
        id(parameter)
        for plain in plain_optimizers(optimizer)
        for group in plain.param_groups
        if next_rule(type(plain), group, {}).formula in OPTIMIZER_STATE
        for parameter in group["params"]
    }
    paths = [
        path
        for path, module in plain_embeddings(model).items()
        if module.sparse and module not in _left_out
        if any(id(x) in trained or is_fused(x) for x in module.parameters())
    ]
    return grouped(model, paths)
