"""Turns a model's collections into ours, and back."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim.keyed import CombinedOptimizer

from tpurec.compat.managed_collision import TABLES
from tpurec.embeddings.batches import OutOfRange
from tpurec.embeddings.model_plan import ModelPlan
from tpurec.modules.collection import Collection, check_choice
from tpurec.modules.embeddings import CONVERTED_CLASSES, Converted, TableGroup
from tpurec.modules.managed_collision import collection as managed
from tpurec.modules.sharding import choosing, planning
from tpurec.modules.sharding.choosing import Embeddings
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.modules.table_modules import SHARDED_CLASSES, check_table
from tpurec.planners.spec.plans import Plan, check_plan
from tpurec.planners.spec.tables import Table
from tpurec.tensors.sources import gathering

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    plan: Plan | None = None,
    *,
    out_of_range: OutOfRange | None = None,
    on_eviction: managed.OnEviction | None = None,
    embeddings: Embeddings = None,
) -> Model:
    """Shard the collections and embeddings in `model`, in place and under one plan.

    Modules and parameters keep their identity, so weights, hooks and optimizers carry over.
    Tables on the meta device are initialised on their shards.

    Args:
        on_eviction: what becomes of a row that managed collision gives to another id. "reset",
            the default, is what sharded TorchRec does, and "keep" what unsharded TorchRec does.
        embeddings: which `nn.Embedding` and `nn.EmbeddingBag` modules become tables: "all", "none"
            or a list of their paths. By default those in `plan`; without one, all if the model
            has no TorchRec collection, and otherwise none.

    Example:
        >>> import torch, torchrec, tpurec
        >>> config = torchrec.EmbeddingBagConfig(100, 8, name="ads", feature_names=["ad"])
        >>> model = torch.nn.ModuleDict({"tables": torchrec.EmbeddingBagCollection([config])})
        >>> tpurec.shard(model) is model
        True
        >>> isinstance(model.tables, tpurec.EmbeddingBagCollection)
        True
    """
    return shard_by(model, plan, plan is not None, out_of_range, on_eviction, embeddings)


def shard_by(
    model: Model,
    plan: Plan | None,
    is_planned_by_user: bool,
    out_of_range: OutOfRange | None = None,
    on_eviction: managed.OnEviction | None = None,
    embeddings: Embeddings = None,
) -> Model:
    """`shard`, where `plan` may be one that tpurec has made."""
    if on_eviction is not None:
        check_choice("on_eviction", on_eviction, managed.OnEviction)
    groups = choosing.choose(model, embeddings, plan and check_plan(plan))
    _check_shardable(model, plan, out_of_range, groups)
    convert(model, groups)
    for owner in our_collections(model).values():
        if isinstance(owner, TableGroup):
            owner.out_of_range = out_of_range or owner.out_of_range
        elif out_of_range is not None:
            owner.query = replace(owner.query, out_of_range=out_of_range)
    if plan is None:
        planning.plan_together(model)
    else:
        tables = _planned(model, planning.list_tables(model, "none").tables, plan)
        model_plan = ModelPlan(tables, plan)
        model_plan.is_planned_by_user = is_planned_by_user
        for path, collection in our_collections(model).items():
            if any(table.collection == path for table in tables):
                collection.store.join(model_plan, path)
    for collection in our_collections(model).values():
        collection.table_parameters()
    for collisions in managed.our_collisions(model):
        collisions.on_eviction = on_eviction or collisions.on_eviction
        collisions.mappings()
    choosing.leave_the_rest(model, embeddings)
    return model


def convert(model: nn.Module, groups: list[choosing.Group]) -> None:
    """Make the collections and these embeddings ours. Nothing is planned."""
    for group in groups:
        TableGroup(group)
    for module, ours in find_collections(model).values():
        collection: Any = module
        if not isinstance(module, Collection):
            module.__class__ = ours
            collection.take_over(None, "raise")
    for wrapper in managed.find_wrappers(model).values():
        managed.take_over(wrapper, getattr(wrapper, TABLES))


def _planned(model: nn.Module, tables: Sequence[Table], plan: Plan) -> list[Table]:
    """Embeddings that were converted before, and that the plan does not know, keep their own."""
    names, owners = {one.table.name for one in plan.tables}, our_collections(model).items()
    apart = {at for at, x in owners if type(x) is TableGroup and names.isdisjoint(x.store.tables)}
    return [table for table in tables if table.collection not in apart]


def _check_shardable(
    model: nn.Module, plan: Plan | None, out_of_range: str | None, groups: list[choosing.Group]
) -> None:
    """Raise whatever there is to raise before the model changes."""
    check_choice("out_of_range", out_of_range or "raise", OutOfRange)
    chosen = {id(module) for group in groups for module in group.values()}
    listed = planning.list_tables(model, [p for p, m in model.named_modules() if id(m) in chosen])
    if plan is None:
        planning.plan_listed(listed)  # the plan itself waits for the first batch
    else:
        plan.placements_for(_planned(model, listed.tables, plan))
    holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    for module, ours in find_collections(model).values():
        if isinstance(module, Collection):
            continue
        for config, table in ours.tables_in(module):
            check_table(config, table, ours.pooled)
            if holders[id(table.weight)] > 1:
                raise NotImplementedError(
                    f"The weight of table {config.name!r} is tied to another module's. To share "
                    "rows, list both features in one table's feature_names."
                )


def unshard(model: Model) -> Model:
    """A copy of `model` with TorchRec's and torch's own modules, to quantise, trace or serve.

    The tables are gathered on the host. Like any copy of a stock model, it has no optimizers.
    With several processes, all must call this.

    Example:
        >>> import torchrec, tpurec
        >>> tables = tpurec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(100, 8, "ads")])
        >>> type(tpurec.unshard(tables)) is torchrec.EmbeddingBagCollection
        True
    """
    memo: dict[int, object] = {}
    for collection in our_collections(model).values():
        collection.table_parameters()
    held = set(model.parameters())
    for collection in our_collections(model).values():
        memo[id(collection if isinstance(collection, TableGroup) else collection.store)] = None
        for weight in filter(held.__contains__, collection.table_parameters().values()):
            with torch.inference_mode(False), gathering():
                values = weight.source.read().to(weight.device)
                memo[id(weight)] = nn.Parameter(values, weight.requires_grad)
    for collisions in managed.our_collisions(model):
        collisions.mappings()
    stock = copy.deepcopy(model, memo)
    for collisions in managed.our_collisions(stock):
        for name in collisions.own_attributes:
            delattr(collisions, name)
        collisions.__class__ = ManagedCollisionCollection
    classes = (*SHARDED_CLASSES.items(), *CONVERTED_CLASSES.items())
    stock_tables = {ours: theirs for theirs, ours in classes}
    for module in list(stock.modules()):
        if isinstance(module, Collection):
            if type(module).forward is not Collection.forward:
                raise NotImplementedError(
                    f"{type(module).__name__} has its own forward, which a stock collection would "
                    "lose. Hold the collection as a submodule instead of deriving from it."
                )
            for name in module.own_attributes:
                delattr(module, name)
            module.__class__ = module.stock_class  # type: ignore[assignment]
        elif isinstance(module, Converted):
            del module.table_group
        module.__class__ = stock_tables.get(type(module), type(module))
    return stock


def fused_optimizer(model: nn.Module) -> CombinedOptimizer:
    """The fused optimizers of all tables in `model`, keyed as in its `state_dict`.

    Example:
        >>> import torchrec, tpurec
        >>> from torch.distributed.optim import _apply_optimizer_in_backward
        >>> from torchrec.optim import RowWiseAdagrad
        >>> tables = tpurec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(100, 8, "ads")])
        >>> _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
        >>> state = tpurec.fused_optimizer(tables).state_dict()["state"]
        >>> state["embedding_bags.ads.weight"]["sum"].shape
        torch.Size([100, 1])
    """
    modules = model.named_modules()
    collections = {path: m for path, m in modules if isinstance(m, Collection | Converted)}
    if not collections:
        raise ValueError("The model has no sharded collection; call tpurec.shard(model) first.")
    return CombinedOptimizer([(path, c.fused_optimizer) for path, c in collections.items()])
