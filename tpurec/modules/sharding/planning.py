"""TorchRec's configs, models and constraints, handed to the planner."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tpurec.compat.fields import is_fused
from tpurec.compat.optimizers import in_backward_arguments
from tpurec.embeddings.model_plan import ModelPlan
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.embeddings.store import TableStore
from tpurec.modules.collection import table_of
from tpurec.modules.embeddings import TableGroup
from tpurec.modules.sharding.choosing import Embeddings, choose
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.optim.rules import FBGEMM_DEFAULTS, next_rule
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint, read_constraint
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

_PLACING = ("sharding_types", "compute_kernels", "min_partition", "enforce_hbm")
_HONOURED = {*_PLACING, "pooling_factors"}
_HOLD_ANYWAY = {"is_weighted", "feature_names"}

COPIES_OF_DENSE = 4
"""A dense parameter, its gradient, and Adam's two moments."""


def plan_listed(
    found: TableList,
    topology: Topology | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    batch_size: int | None = None,
    optimizer: str | type | None = None,
    reserved_bytes: int | None = None,
    exchange_dtype: str = "float32",
) -> Plan:
    """`tpurec.plan`, once the tables are listed."""
    listed = list(found.tables)
    batch_size = found.batch_size if batch_size is None else batch_size
    reserved_bytes = found.reserved_bytes if reserved_bytes is None else reserved_bytes
    if optimizer is not None:
        name = optimizer if isinstance(optimizer, str) else formula_of(optimizer)
        listed = [replace(table, optimizer=name) for table in listed]

    constraints = constraints or {}
    if unknown := constraints.keys() - {name for t in listed for name in (t.name, t.path)}:
        raise ValueError(
            f"There are constraints for {sorted(unknown)}, but the tables are "
            f"{[table.name for table in listed][:30]}."
        )
    by_path = {}
    for index, table in enumerate(listed):
        given = constraints.get(table.path, constraints.get(table.name))
        if given is not None:
            by_path[table.path] = _constraint(table, given)
            # TorchRec's default says nothing against what an example batch has shown.
            if not (
                found.tower and given.pooling_factors == ParameterConstraints().pooling_factors
            ):
                listed[index] = replace(table, pooling_factors=_pooling_factors(table, given))
    topology = topology or topology_of(make_mesh())
    return search(
        listed, topology, by_path, batch_size, reserved_bytes, exchange_dtype, found.tower
    )


def plan_together(model: nn.Module) -> None:
    """Give the model's collections one automatic plan, with a reserve for its dense part.

    One that was given a plan keeps it, and so does one on other devices than the first. So does a
    part of a larger model that has one plan.
    """
    stores = {path: collection.store for path, collection in our_collections(model).items()}
    mesh = next(iter(stores.values())).mesh
    listed = list_tables(model, "none")
    for given in {id(s.model_plan.given): s.model_plan.given for s in stores.values()}.values():
        sharing = {path: s for path, s in stores.items() if s.model_plan.given is given}
        if given and len({store.model_plan for store in sharing.values()}) > 1:
            _join(sharing, ModelPlan((t for t in listed.tables if t.collection in sharing), given))
    joining = {p: s for p, s in stores.items() if not s.model_plan.given and s.mesh == mesh}
    tables = [table for table in listed.tables if table.collection in joining]
    if len(plans := {store.model_plan for store in joining.values()}) == 1:
        (old,) = plans
        if len(old.stores) > len(joining) or (old.is_in_use and len(old.tables) == len(tables)):
            return
    others = [store for path, store in stores.items() if path not in joining]
    taken = sum(table.nbytes for store in others for table in store.tables.values()) // mesh.size
    _join(joining, ModelPlan(tables, None, listed.reserved_bytes + taken, taken))


def _join(stores: Mapping[str, TableStore], model_plan: ModelPlan) -> None:
    for path, store in stores.items():
        store.join(model_plan, path)


def list_tables(
    source: Iterable[BaseEmbeddingConfig] | nn.Module, embeddings: Embeddings = None
) -> TableList:
    """The tables of a model, with a reserve for its other parameters, or those of some configs."""
    if not isinstance(source, nn.Module):
        return _table_list([(table_of(config), config.feature_names) for config in source], 0)
    found: list[tuple[Table, Any, list[str]]] = []
    for path, (collection, ours) in find_collections(source).items():
        described = ours.describe_tables(collection)
        for table, (config, module) in zip(described, ours.tables_in(collection), strict=True):
            found.append((replace(table, collection=path), module.weight, config.feature_names))
    for path, group in our_collections(source).items():
        for name, weight in group.table_parameters().items() if type(group) is TableGroup else ():
            found.append((replace(group.store.tables[name], collection=path), weight, []))
    for chosen in choose(source, embeddings):
        found += [(table, module.weight, []) for table, module in chosen.items()]
    if not found:
        raise ValueError(
            f"The {type(source).__name__} has no EmbeddingBagCollection or EmbeddingCollection, "
            "and no nn.Embedding or nn.EmbeddingBag that is to be sharded and can be."
        )
    tables = []
    for table, weight, features in found:
        optimizer = formula_of(*in_backward_arguments(weight)) if is_fused(weight) else None
        tables.append((replace(table, optimizer=optimizer or table.optimizer), features))
    weights = {id(weight) for _, weight, _ in found}
    dense = (p for p in source.parameters() if id(p) not in weights and not is_lazy(p))
    return _table_list(tables, COPIES_OF_DENSE * sum(p.numel() * p.element_size() for p in dense))


def _table_list(tables: list[tuple[Table, list[str]]], reserved_bytes: int) -> TableList:
    features = {table.path: list(names or [table.name]) for table, names in tables}
    return TableList([table for table, _ in tables], features, reserved_bytes=reserved_bytes)


def formula_of(optimizer_class: type, options: Mapping[str, object] | None = None) -> str:
    """Only the state's shape matters here, so the class's defaults will do for missing options."""
    parameters = inspect.signature(optimizer_class).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    defaults |= FBGEMM_DEFAULTS.get(optimizer_class, {})
    return next_rule(optimizer_class, defaults | dict(options or {}), {}).formula


def _constraint(table: Table, given: ParameterConstraints) -> Constraint:
    subject = f"The constraints of table {table.path!r}"
    defaults = ParameterConstraints()
    for name in sorted({field.name for field in fields(defaults)} - _HONOURED - _HOLD_ANYWAY):
        if getattr(given, name) != getattr(defaults, name):
            raise NotImplementedError(
                f"{subject} set {name}, which tpurec would not apply. It honours "
                f"{', '.join(sorted(_HONOURED))}."
            )
    return read_constraint(table.path, *(getattr(given, name) for name in _PLACING))


def _pooling_factors(table: Table, given: ParameterConstraints) -> tuple[float, ...]:
    factors, features = tuple(map(float, given.pooling_factors)), len(table.pooling_factors)
    if len(factors) not in (1, features) or min(factors) < 0:
        raise ValueError(
            f"Table {table.path!r} has {features} feature(s), but pooling_factors={factors}. Give "
            "one for all or one for each, none negative."
        )
    return factors * (features // len(factors))
