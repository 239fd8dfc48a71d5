"""Translates a `ShardingPlan` of TorchRec's. Each of its ranks stands for a process's devices."""

import warnings
from collections.abc import Iterator

from torch import nn
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.modules.sharding.planning import list_tables
from tpurec.planners.spec.constraints import read_constraint
from tpurec.planners.spec.placements import Placement, Shard
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table


def translate(model: nn.Module, theirs: ShardingPlan, exchange_dtype: str) -> Plan:
    topology = topology_of(make_mesh())
    if topology.sparsecores:
        warnings.warn(
            "This plan is from TorchRec's planner, which knows neither SparseCore nor this slice's "
            "memory. Import EmbeddingShardingPlanner from tpurec.",
            stacklevel=3,
        )
    placements = (_placement(*pair, topology.num_devices) for pair in _shardings(model, theirs))
    return Plan(topology, tuple(placements), exchange_dtype=exchange_dtype)


def unfused_tables(model: nn.Module, theirs: ShardingPlan) -> set[str]:
    """The paths of those to which TorchRec would not apply a sharder's `fused_params`."""
    pairs = _shardings(model, theirs)
    return {table.path for table, s in pairs if s is None or s.compute_kernel == "dense"}


def _shardings(
    model: nn.Module, theirs: ShardingPlan
) -> Iterator[tuple[Table, ParameterSharding | None]]:
    for table in list_tables(model).tables:
        # A wrapper, such as a managed-collision collection, holds the plan of the one inside it.
        paths = (table.collection, table.collection.rpartition(".")[0])
        plans = (theirs.get_plan_for_module(path) or {} for path in paths)
        yield table, next((plan[table.name] for plan in plans if table.name in plan), None)


def _placement(table: Table, theirs: ParameterSharding | None, num_devices: int) -> Placement:
    everywhere = (Shard(range(table.embedding_dim), range(num_devices)),)
    if theirs is None or theirs.sharding_type == "data_parallel":
        return Placement(table, "data_parallel", everywhere)
    (engine,) = read_constraint(table.path, compute_kernels=[theirs.compute_kernel]).engines
    ranks: dict[range, list[int]] = {}
    for shard in theirs.sharding_spec.shards:
        first, width = shard.shard_offsets[1], shard.shard_sizes[1]
        ranks.setdefault(range(first, first + width), []).append(shard.placement.rank())
    each = num_devices // processes.count()
    shards = tuple(
        Shard(columns, range(min(holders) * each, (max(holders) + 1) * each))
        for columns, holders in ranks.items()
    )
    is_spread = any(len(shard.devices) > 1 for shard in shards)
    if len(shards) > 1:
        sharding = "grid_shard" if is_spread else "column_wise"
    elif is_spread:
        sharding = "row_wise" if shards == everywhere else "table_row_wise"
    else:
        sharding = "table_wise"
    return Placement(table, sharding, shards, engine)
