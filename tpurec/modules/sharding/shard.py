"""Turns a model's collections into ours, and back."""

import copy
from collections import Counter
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
from tpurec.modules.managed_collision import collection as managed
from tpurec.modules.sharding import planning
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.modules.table_modules import SHARDED_CLASSES, check_table
from tpurec.planners.spec.plans import Plan, check_plan
from tpurec.tensors.sources import gathering

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    plan: Plan | None = None,
    *,
    out_of_range: OutOfRange | None = None,
    on_eviction: managed.OnEviction | None = None,
) -> Model:
    """Shard every TorchRec collection in `model`, in place and under one plan.

    Modules and parameters keep their identity, so weights, hooks and optimizers carry over.
    Tables on the meta device are initialised on their shards.

    Args:
        on_eviction: what becomes of a row that managed collision gives to another id. "reset",
            the default, is what sharded TorchRec does, and "keep" what unsharded TorchRec does.

    Example:
        >>> import torch, torchrec, tpurec
        >>> config = torchrec.EmbeddingBagConfig(100, 8, name="ads", feature_names=["ad"])
        >>> model = torch.nn.ModuleDict({"tables": torchrec.EmbeddingBagCollection([config])})
        >>> tpurec.shard(model) is model
        True
        >>> isinstance(model.tables, tpurec.EmbeddingBagCollection)
        True
    """
    return shard_by(model, plan, plan is not None, out_of_range, on_eviction)


def shard_by(
    model: Model,
    plan: Plan | None,
    is_planned_by_user: bool,
    out_of_range: OutOfRange | None = None,
    on_eviction: managed.OnEviction | None = None,
) -> Model:
    """`shard`, where `plan` may be one that tpurec has made."""
    if on_eviction is not None:
        check_choice("on_eviction", on_eviction, managed.OnEviction)
    _check_shardable(model, plan, out_of_range)
    for module, ours in find_collections(model).values():
        collection: Any = module
        if not isinstance(module, Collection):
            module.__class__ = ours
            collection.take_over(None, "raise")
        if out_of_range is not None:
            collection.query = replace(collection.query, out_of_range=out_of_range)
    if plan is None:
        planning.plan_together(model)
    else:
        model_plan = ModelPlan(planning.list_tables(model).tables, plan)
        model_plan.is_planned_by_user = is_planned_by_user
        for path, collection in our_collections(model).items():
            collection.store.join(model_plan, path)
    for collection in our_collections(model).values():
        collection.table_parameters()
    for wrapper in managed.find_wrappers(model).values():
        collisions = managed.take_over(wrapper, getattr(wrapper, TABLES))
        collisions.on_eviction = on_eviction or collisions.on_eviction
        collisions.mappings()
    return model


def _check_shardable(model: nn.Module, plan: Plan | None, out_of_range: str | None) -> None:
    """Raise whatever there is to raise before the model changes."""
    check_choice("out_of_range", out_of_range or "raise", OutOfRange)
    if plan is None:
        planning.plan(model)  # the plan itself waits for the first batch
    holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    for path, (module, ours) in find_collections(model).items():
        if plan is not None:
            check_plan(plan).placements_for(
                replace(table, collection=path) for table in ours.describe_tables(module)
            )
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
    """A copy of `model` with TorchRec's own collections, to quantise, trace or serve.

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
        memo[id(collection.store)] = None
        for weight in collection.table_parameters().values():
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
    stock_tables = {ours: theirs for theirs, ours in SHARDED_CLASSES.items()}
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
        module.__class__ = stock_tables.get(type(module), type(module))
    return stock


def fused_optimizer(model: nn.Module) -> CombinedOptimizer:
    """The fused optimizers of all collections in `model`, keyed as in its `state_dict`.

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
    collections = our_collections(model)
    if not collections:
        raise ValueError("The model has no sharded collection; call tpurec.shard(model) first.")
    return CombinedOptimizer([(path, c.fused_optimizer) for path, c in collections.items()])
