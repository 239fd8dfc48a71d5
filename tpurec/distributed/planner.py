"""`tpurec.plan` behind the interface of TorchRec's planner."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torchrec.distributed.planner import constants
from torchrec.distributed.planner.types import ParameterConstraints, StorageReservation

from tpurec.cluster import init
from tpurec.compat.torchrec_settings import reserved_bytes
from tpurec.distributed.sharders import Sharders, exchange_dtype, tables_with_sharders
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.modules.sharding import planning
from tpurec.modules.sharding.choosing import Embeddings
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE, Plan
from tpurec.planners.spec.topologies import Topology, slice_topology


class EmbeddingShardingPlanner:
    """A planner with the signature of TorchRec's, for the devices of all processes.

    `stats`, `debug` and `timeout_seconds` have no meaning here: print the plan instead.

    Args:
        topology: TorchRec's, of which `hbm_cap` is honoured, or whatever `tpurec.plan` takes.
        batch_size: that of one process.

    Example:
        >>> import torchrec, tpurec
        >>> from torchrec.distributed.planner import ParameterConstraints
        >>> model = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(100, 8, "ads")])
        >>> constraints = {"ads": ParameterConstraints(sharding_types=["table_wise"])}
        >>> planner = tpurec.EmbeddingShardingPlanner(batch_size=32, constraints=constraints)
        >>> planner.collective_plan(model).tables[0].sharding
        'table_wise'
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int | None = None,
        enumerator: object = None,
        storage_reservation: StorageReservation | None = None,
        proposer: object = None,
        partitioner: object = None,
        performance_model: object = None,
        stats: object = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: object = None,
        timeout_seconds: int | None = None,
        plan_loader: object = None,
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

    def plan(
        self, module: nn.Module, sharders: Sharders = None, embeddings: Embeddings = None
    ) -> Plan:
        """With several processes, it joins them if that is still to do, so all must call it."""
        init()
        listed, constraints = planning.list_tables(module, embeddings), dict(self._constraints)
        weights = {table.path: table for table in tables_with_sharders(module, sharders)}
        tables = []
        for table in listed.tables:
            if table.path not in weights:  # an embedding, which has no sharder
                tables.append(table)
                continue
            named = weights[table.path].optimizer_class()
            tables.append(replace(table, optimizer=planning.formula_of(named)) if named else table)
            if allowed := weights[table.path].allowed():
                given = constraints.get(table.path, constraints.get(table.name))
                constraints[table.path] = _narrowed(given or ParameterConstraints(), allowed)
        topology = self._devices()
        reserved = None
        if self._reservation is not None:
            dense_bytes = listed.reserved_bytes // planning.COPIES_OF_DENSE
            reserved = reserved_bytes(self._reservation, topology.hbm_bytes, dense_bytes)
        return planning.plan_listed(
            replace(listed, tables=tables),
            topology,
            constraints,
            batch_size=self._batch_size * processes.count(),
            reserved_bytes=reserved,
            exchange_dtype=exchange_dtype(sharders),
        )

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sharders = None,
        pg: ProcessGroup | None = None,
        embeddings: Embeddings = None,
    ) -> Plan:
        """Process 0's plan, in all."""
        init()
        check_group(pg)
        with processes.before_exchange():
            proposed = self.plan(module, sharders, embeddings)
        return processes.from_first("share a plan", proposed)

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


def check_group(group: ProcessGroup | None) -> None:
    if group is not None and group.size() != processes.count():
        raise NotImplementedError(
            f"The process group has {group.size()} of the {processes.count()} processes, but "
            "tpurec shards over all of them. Leave it out."
        )


def _narrowed(given: ParameterConstraints, allowed: dict[str, list[str]]) -> ParameterConstraints:
    for field, values in allowed.items():
        both = [value for value in getattr(given, field) or values if value in values]
        if not both:
            raise ValueError(
                f"The constraints allow {field} {getattr(given, field)}, and the sharder {values}. "
                "Give them one in common."
            )
        given = replace(given, **{field: both})
    return given
