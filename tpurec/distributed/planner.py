"""`tpurec.plan` behind the interface of TorchRec's planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.distributed.planner import constants, storage_reservations
from torchrec.distributed.planner.types import ParameterConstraints

from tpurec.cluster import init
from tpurec.distributed.sharders import exchange_dtype, tables_with_sharders
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.modules.sharding import planning
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE, Plan
from tpurec.planners.spec.topologies import Topology, slice_topology


class EmbeddingShardingPlanner:
    """Plans for the devices of all processes. `batch_size` is that of one process.

    `topology` may be TorchRec's, of which `hbm_cap` is honoured, or whatever `tpurec.plan` takes.
    `stats`, `debug` and `timeout_seconds` have no meaning here: print the plan instead.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int | None = None,
        enumerator: Any = None,
        storage_reservation: Any = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: Any = None,
        stats: Any = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: Any = None,
        timeout_seconds: int | None = None,
        plan_loader: Any = None,
    ) -> None:
        parts = {
            "enumerator": enumerator,
            "proposer": proposer,
            "partitioner": partitioner,
            "performance_model": performance_model,
            "callbacks": callbacks,
            "plan_loader": plan_loader,
        }
        if given := [name for name, part in parts.items() if part]:
            raise NotImplementedError(
                f"tpurec's planner has a search of its own, and would not use {', '.join(given)}. "
                "Steer it with constraints, or load a saved plan with tpurec.Plan.load."
            )
        self._topology, self._reservation = topology, storage_reservation
        self._batch_size, self._constraints = batch_size or DEFAULT_BATCH_SIZE, constraints or {}

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Plan:
        """With several processes, it joins them if that is still to do, so all must call it."""
        init()
        listed, constraints = planning.list_tables(module), dict(self._constraints)
        weights = {table.path: table for table in tables_with_sharders(module, sharders)}
        tables = []
        for table in listed.tables:
            named = weights[table.path].optimizer_class()
            tables.append(replace(table, optimizer=planning.formula_of(named)) if named else table)
            if allowed := weights[table.path].allowed():
                own = constraints.get(table.path, constraints.get(table.name))
                constraints[table.path] = _narrowed(own or ParameterConstraints(), allowed)
        topology = self._devices()
        dense = (p for p in module.parameters() if all(p is not t.weight for t in weights.values()))
        return planning.plan(
            replace(listed, tables=tables),
            topology,
            constraints,
            batch_size=self._batch_size * processes.count(),
            reserved_bytes=self._reserved_bytes(topology, sum(p.nbytes for p in dense)),
            exchange_dtype=exchange_dtype(sharders),
        )

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> Plan:
        """Process 0's plan, in all."""
        init()
        check_group(pg)
        with processes.before_exchange():
            own = self.plan(module, sharders)
        return processes.from_first("share a plan", own)

    def _devices(self) -> Topology:
        given = self._topology
        if isinstance(given, str | Topology):
            return slice_topology(given) if isinstance(given, str) else given
        present = topology_of(make_mesh())
        if given is None:
            return present
        if given.world_size not in (processes.count(), present.num_devices):
            raise ValueError(
                f"The topology has world_size={given.world_size}, but there are "
                f"{processes.count()} processes with {present.num_devices} devices. To plan for "
                'another slice, pass its name, such as topology="v5p-32".'
            )
        limit = given.devices[0].storage.hbm
        is_set = limit not in (0, constants.HBM_CAP)
        return replace(present, hbm_bytes=min(limit, present.hbm_bytes)) if is_set else present

    def _reserved_bytes(self, topology: Topology, dense_bytes: int) -> int | None:
        given = self._reservation
        if given is None:
            return None
        kind = type(given)
        if kind is storage_reservations.FixedAbsoluteStorageReservation:
            return given._hbm_reserved_bytes
        if kind is storage_reservations.FixedPercentageStorageReservation:
            return int(given._percentage * topology.hbm_bytes)
        if kind is storage_reservations.HeuristicalStorageReservation:
            dense = given._dense_tensor_estimate or given._parameter_multiplier * dense_bytes
            return int(given._percentage * topology.hbm_bytes + dense)
        raise NotImplementedError(
            f"tpurec cannot read a {kind.__name__}. Use HeuristicalStorageReservation, "
            "FixedPercentageStorageReservation or FixedAbsoluteStorageReservation."
        )


def check_group(group: Any) -> None:
    if group is not None and group.size() != processes.count():
        raise NotImplementedError(
            f"The process group has {group.size()} of the {processes.count()} processes, but "
            "tpurec shards over all of them. Leave it out."
        )


def _narrowed(own: ParameterConstraints, allowed: Mapping[str, list[str]]) -> ParameterConstraints:
    for field, values in allowed.items():
        both = [value for value in getattr(own, field) or values if value in values]
        if not both:
            raise ValueError(
                f"The constraints allow {field} {getattr(own, field)}, and the sharder {values}. "
                "Give them one in common."
            )
        own = replace(own, **{field: both})
    return own
