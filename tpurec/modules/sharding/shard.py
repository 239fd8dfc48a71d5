"""Turns a model's collections into ours, and back."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar, get_args

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim.keyed import CombinedOptimizer

from tpurec.embeddings.batches import OutOfRange
from tpurec.embeddings.model_plan import ModelPlan
from tpurec.modules.collection import Collection, check_policy
from tpurec.modules.managed_collision.collection import (
    OnEviction,
    find_wrappers,
    our_collisions,
    take_over,
)
from tpurec.modules.sharding import planning
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.modules.table_modules import SHARDED_CLASSES
from tpurec.planners.spec.plans import Plan, check_plan
from tpurec.tensors.sources import gathering

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    plan: Plan | None = None,
    *,
    out_of_range: OutOfRange | None = None,
    on_eviction: OnEviction | None = None,
) -> Model:
    """Shard every TorchRec collection in `model`, in place and under one plan.

    Modules and parameters keep their identity, so weights, hooks and optimizers carry over.
    Tables on the meta device are initialised on their shards.

    Args:
        on_eviction: what becomes of a row that managed collision gives to another id. "reset",
            the default, is what sharded TorchRec does, and "keep" what unsharded TorchRec does.
    """
    return shard_by(model, plan, plan is not None, out_of_range, on_eviction)


def shard_by(
    model: Model,
    plan: Plan | None,
    is_planned_by_user: bool,
    out_of_range: OutOfRange | None = None,
    on_eviction: OnEviction | None = None,
) -> Model:
    """`shard`, where `plan` may be one that tpurec has made."""
    if on_eviction not in (None, *get_args(OnEviction)):
        raise ValueError(f"on_eviction is {on_eviction!r}; choose from {get_args(OnEviction)}.")
    found = find_collections(model)
    _check_shardable(model, found, plan, out_of_range)
    for module, ours in found.values():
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
    for wrapper in find_wrappers(model).values():
        collisions = take_over(wrapper, wrapper._embedding_module)
        collisions.on_eviction = on_eviction or collisions.on_eviction
        collisions.mappings()
    return model


def _check_shardable(
    model: nn.Module, found: dict[str, Any], plan: Plan | None, out_of_range: str | None
) -> None:
    """Raise whatever there is to raise before the model changes."""
    check_policy(out_of_range or "raise")
    if plan is None:
        planning.plan(model)  # the plan itself waits for the first batch
    holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    for path, (module, ours) in found.items():
        if plan is not None:
            check_plan(plan).placements_for(
                replace(table, collection=path) for table in ours.describe_tables(module)
            )
        if isinstance(module, Collection):
            continue
        for config in getattr(module, ours.configs_attribute):
            table = getattr(module, ours.tables_attribute)[config.name]
            ours.check_table(config, table)
            if holders[id(table.weight)] > 1:
                raise NotImplementedError(
                    f"The weight of table {config.name!r} is tied to another module's. To share "
                    "rows, list both features in one table's feature_names."
                )


def unshard(model: Model) -> Model:
    """A copy of `model` with TorchRec's own collections, to quantise, trace or serve.

    The tables are gathered on the host. Like any copy of a stock model, it has no optimizers.
    With several processes, all must call this.
    """
    memo: dict[int, Any] = {}
    for collection in our_collections(model).values():
        memo[id(collection.store)] = None
        for weight in collection.table_parameters().values():
            with torch.inference_mode(False), gathering():
                values = weight.source.read().to(weight.device)
                memo[id(weight)] = nn.Parameter(values, weight.requires_grad)
    for collisions in our_collisions(model):
        collisions.mappings()
    stock = copy.deepcopy(model, memo)
    for collisions in our_collisions(stock):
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
            module.__class__ = module.stock_class
        module.__class__ = stock_tables.get(type(module), type(module))
    return stock


def fused_optimizer(model: nn.Module) -> CombinedOptimizer:
    """The fused optimizers of all collections in `model`, keyed as in its `state_dict`."""
    collections = our_collections(model)
    if not collections:
        raise ValueError("The model has no sharded collection; call tpurec.shard(model) first.")
    return CombinedOptimizer([(path, one.fused_optimizer) for path, one in collections.items()])
