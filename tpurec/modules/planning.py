"""`tpurec.plan`: TorchRec's configs, models and constraints, handed to the planner."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints

from tpurec.embeddings.mesh import make_mesh, topology_of
from tpurec.modules.configs import table_of
from tpurec.modules.discovery import find_collections
from tpurec.optim.rules import FBGEMM_DEFAULTS, next_rule
from tpurec.planners.placements import ENGINES, SHARDINGS
from tpurec.planners.plans import Plan
from tpurec.planners.search import DEFAULT_BATCH_SIZE, Constraint, search
from tpurec.planners.tables import Table
from tpurec.planners.topologies import Topology, slice_topology

_SHARDING_ALIASES = {"table_column_wise": "column_wise"}
_ENGINE_ALIASES = {
    "dense": "tensorcore",
    "fused": "tensorcore",
    "fused_uvm": "host",
    "fused_uvm_caching": "host",
}
_HONOURED = {"sharding_types", "compute_kernels", "pooling_factors", "min_partition"}
_HOLD_ANYWAY = {"is_weighted", "feature_names", "enforce_hbm"}


def plan(
    tables: Iterable[Any] | nn.Module,
    topology: str | Topology | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    optimizer: str | type | None = None,
    reserved_bytes: int = 0,
) -> Plan:
    """Place tables on devices.

    Args:
        tables: TorchRec's configs, or a module that holds collections.
        topology: a slice such as "v5p-32", or a `Topology`. By default, the devices present.
        constraints: by table name, or by `path.name` where collections share a name.
        batch_size: the global one, which sizes the buffers.
        optimizer: a name such as "rowwise_adagrad", or an optimizer class, whose state is to be
            counted. By default, each table's in-backward optimizer, or else SGD.
        reserved_bytes: memory to leave on each device, for the dense tower.
    """
    listed = _model_tables(tables) if isinstance(tables, nn.Module) else list(map(table_of, tables))
    if optimizer is not None:
        name = optimizer if isinstance(optimizer, str) else _formula(optimizer, {})
        listed = [replace(table, optimizer=name) for table in listed]
    if isinstance(topology, str):
        topology = slice_topology(topology)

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
            listed[index] = replace(table, pooling_factors=_pooling_factors(table, given))
    return search(listed, topology or topology_of(make_mesh()), by_path, batch_size, reserved_bytes)


def _model_tables(model: nn.Module) -> list[Table]:
    tables = []
    for path, (module, ours) in find_collections(model).items():
        for table in ours.describe_tables(module):
            weight = getattr(module, ours.tables_attribute)[table.name].weight
            optimizer = table.optimizer
            if hasattr(weight, "_optimizer_classes"):
                optimizer = _formula(weight._optimizer_classes[-1], weight._optimizer_kwargs[-1])
            tables.append(replace(table, collection=path, optimizer=optimizer))
    return tables


def _formula(optimizer_class: type, options: Mapping[str, Any]) -> str:
    """Only the state's shape matters here, so any defaults will do."""
    any_defaults = {k: v for defaults in FBGEMM_DEFAULTS.values() for k, v in defaults.items()}
    return next_rule(optimizer_class, any_defaults | dict(options), {}).formula


def _names(values: Iterable[Any], aliases: Mapping[str, str]) -> list[str]:
    names = (getattr(value, "value", value) for value in values)
    return [aliases.get(name, name) for name in names]


def _constraint(table: Table, given: ParameterConstraints) -> Constraint:
    subject = f"The constraints of table {table.path!r}"
    defaults = ParameterConstraints()
    for name in sorted({field.name for field in fields(defaults)} - _HONOURED - _HOLD_ANYWAY):
        if getattr(given, name) != getattr(defaults, name):
            raise NotImplementedError(
                f"{subject} set {name}, which tpurec would not apply. It honours "
                f"{', '.join(sorted(_HONOURED))}."
            )
    engines = _names(given.compute_kernels or ENGINES, _ENGINE_ALIASES)
    if not set(engines) & set(ENGINES):
        raise NotImplementedError(
            f"{subject} allow only {', '.join(engines)}, but this release has "
            f"{', '.join(ENGINES)} ('fused' or 'dense' in TorchRec's terms)."
        )
    shardings = _names(given.sharding_types or SHARDINGS, _SHARDING_ALIASES)
    if unknown := set(shardings) - set(SHARDINGS):
        raise ValueError(f"{subject} name {sorted(unknown)}; choose from {', '.join(SHARDINGS)}.")
    if given.min_partition is not None and given.min_partition < 1:
        raise ValueError(f"{subject} have min_partition={given.min_partition}; give at least 1.")
    return Constraint(tuple(shardings), given.min_partition)


def _pooling_factors(table: Table, given: ParameterConstraints) -> tuple[float, ...]:
    factors, features = tuple(map(float, given.pooling_factors)), len(table.pooling_factors)
    if len(factors) not in (1, features) or min(factors) < 0:
        raise ValueError(
            f"Table {table.path!r} has {features} feature(s), but pooling_factors={factors}. Give "
            "one for all or one for each, none negative."
        )
    return factors * (features // len(factors))
