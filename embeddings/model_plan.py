"""The one plan that all collections of a model share."""

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from tpurec.embeddings.runtime import messages, processes
from tpurec.embeddings.runtime.mesh import device_memory_bytes, host_bytes_per_device, topology_of
from tpurec.planners.estimates import estimated_plan, make_problem
from tpurec.planners.search import fits, search
from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE, DoesNotFitError, Plan
from tpurec.planners.spec.report import format_bytes
from tpurec.planners.spec.steps import StepEstimate, TowerCost, TowerEstimate, TowerMemory
from tpurec.planners.spec.tables import MAX_POOLING_FACTOR, Table
from tpurec.planners.spec.topologies import Topology

if TYPE_CHECKING:
    from tpurec.embeddings.store import TableStore

for _kind in (StepEstimate, TowerEstimate, TowerMemory):
    messages.sendable(_kind)


class ModelPlan:
    """A model's plan, with the tables that it must hold as they are now.

    Unless a plan is `given`, it is made at the first lookup, for all tables and that batch size.
    A collection whose own first lookup is of another size is then estimated for that. When a
    table's optimizer or dtype changes, the memory is estimated again too. If it no longer fits, a
    given plan is refused, and any other is made anew, around the unchanged collections if it can.

    Args:
        reserved_bytes: what an automatic plan leaves on each device, until its tower is counted.
        taken_bytes: the part of that which is for other plans' tables, and so stays reserved.
    """

    def __init__(
        self,
        tables: Iterable[Table] = (),
        given: Plan | None = None,
        reserved_bytes: int = 0,
        taken_bytes: int = 0,
    ) -> None:
        self.given, self.reserved_bytes, self.taken_bytes = given, reserved_bytes, taken_bytes
        self.tower: TowerCost | None = None
        self.is_planned_by_user = given is not None
        """If so, a call that fails its check on a TPU is refused, and not replaced."""
        self.tables = {table.path: table for table in tables}
        self.stores = weakref.WeakValueDictionary[str, "TableStore"]()
        self._plan = given
        self._batch_sizes: dict[str, int] = {}
        self._unchanged: set[str] = set()
        self._allocated_bytes: dict[str, tuple[int, int]] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._batch_sizes)

    def change(self, table: Table, **fields: Any) -> None:
        self.tables[table.path] = replace(self.tables[table.path], **fields)
        self._unchanged.discard(table.collection)

    def reserve_for(self, tower: TowerCost) -> None:
        """Leave room for a compiled step's tower. Tables that have their places stay there."""
        self.tower, plan = tower, self._plan
        if plan is None or not plan.memory.total:
            return
        need = tower.memory(tower.samples, plan.topology.num_devices).total
        if _check_room(plan, need) and not self.given:
            memory = replace(plan.memory, reserved=self.taken_bytes + need)
            roomier = _estimated(plan.tables, replace(plan, memory=memory))
            self._plan = replace(plan, devices=roomier.devices, memory=roomier.memory)

    def check_optimizers(self, optimizers: Mapping[Table, str], mesh: Mesh) -> None:
        """Refuse new optimizers whose state would not fit. Nothing changes."""
        trial = object.__new__(ModelPlan)
        vars(trial).update(vars(self), tables=dict(self.tables), _unchanged=set(self._unchanged))
        for table, optimizer in optimizers.items():
            trial.change(table, optimizer=optimizer)
        if self._plan is not None:
            trial._check_growth(trial.propose(table.collection, mesh))

    def batch_size(self, collection: str) -> int:
        """That of its first lookup. For sequences, it is the number of ids of one feature."""
        return self._batch_sizes.get(collection, DEFAULT_BATCH_SIZE)

    def propose(
        self, collection: str, mesh: Mesh, batch_size: int | None = None, samples: int | None = None
    ) -> Plan:
        """The plan by which `collection` would be laid out now. Nothing changes.

        `samples` is the size of the batch in which a sequence collection got `batch_size` ids.
        """
        if self.given:
            return self._plan or self.given
        sizes = ({collection: batch_size} if batch_size else {}) | self._batch_sizes
        plan = self._plan
        if plan is None:
            is_pooled = any(t.pooled for t in self.tables.values() if t.collection == collection)
            size = (batch_size if is_pooled else samples) or DEFAULT_BATCH_SIZE
            return self._search(
                topology_of(mesh), self.tower.samples if self.tower else size, sizes
            )
        placements = [
            replace(placement, table=self._expected(placement.table, sizes, plan.batch_size))
            for placement in plan.tables
        ]
        if placements == list(plan.tables):
            return plan
        if collection in self._batch_sizes:  # moving rows takes time, and room for two copies
            with contextlib.suppress(ValueError):
                if fits(in_place := _estimated(placements, plan)):
                    return in_place
        with contextlib.suppress(DoesNotFitError):
            return _plan_around(placements, self._unchanged, plan)
        return self._search(plan.topology, plan.batch_size, sizes)

    def _search(self, topology: Topology, batch_size: int, sizes: dict[str, int]) -> Plan:
        tables = [self._expected(table, sizes, batch_size) for table in self.tables.values()]
        if self.tower is None:
            return self._search_tables(tables, topology, batch_size, sizes)
        with contextlib.suppress(DoesNotFitError):
            return search(tables, topology, None, batch_size, self.taken_bytes, tower=self.tower)
        # The tower's size is an estimate, so a step whose tables fit is tried all the same.
        plan = self._search_tables(tables, topology, batch_size, sizes)
        _check_room(plan, self.tower.memory(batch_size, topology.num_devices).total)
        return plan

    def _search_tables(
        self, tables: list[Table], topology: Topology, batch_size: int, sizes: dict[str, int]
    ) -> Plan:
        try:
            return search(tables, topology, None, batch_size, self.reserved_bytes)
        except DoesNotFitError:
            if all(table.collection in sizes for table in tables):
                raise
        # A collection that has had no batch yet may get a far smaller one.
        tables = [t if t.collection in sizes else replace(t, num_poolings=0) for t in tables]
        return search(tables, topology, None, batch_size, self.reserved_bytes)

    def _expected(self, planned: Table, sizes: dict[str, int], batch_size: int) -> Table:
        """A collection's first lookup tells how many bags, or ids, it gets for each sample."""
        table = self.tables[planned.path]
        if table.collection not in sizes:
            return replace(table, num_poolings=planned.num_poolings)
        count = sizes[table.collection] / batch_size
        if table.pooled or count > MAX_POOLING_FACTOR:
            return replace(table, num_poolings=count)
        return replace(table, pooling_factors=(count,) * len(table.pooling_factors))

    def agree(
        self, collection: str, mesh: Mesh, batch_size: int | None, samples: int | None
    ) -> Plan:
        """Process 0's proposal, since hosts and their batches may differ. All call this."""
        with processes.before_exchange():
            plan = self.propose(collection, mesh, batch_size, samples)
            if plan.topology.num_devices != mesh.size:
                raise ValueError(
                    f"The plan is for {plan.topology.num_devices} devices ({plan.topology.name}), "
                    f"but the mesh has {mesh.size}. Plan again for the devices present."
                )
            self._check_growth(plan)
        return processes.from_first("share a plan", plan)

    def _check_growth(self, plan: Plan) -> None:
        grown = {
            entry.table.path: replace(entry.table, dtype=table.dtype, optimizer=table.optimizer)
            for table, entry in plan.entries_for(self.tables.values() if self.given else ())
            if table.nbytes > entry.table.nbytes
        }
        now = [replace(one, table=grown.get(one.table.path, one.table)) for one in plan.tables]
        if grown and not fits(estimate := _estimated(now, plan)):
            table = max(grown.values(), key=lambda table: table.nbytes)
            planned = plan.entries_for([table])[0][1].table
            raise DoesNotFitError(
                f"Table {table.path!r} was planned for {planned.optimizer} in {planned.dtype}, and "
                f"now has {table.optimizer} in {table.dtype}. The plan then needs "
                f"{format_bytes(estimate.hbm_bytes)} of memory on each device, and may take "
                f"{format_bytes(plan.topology.usable_bytes)}. Shard by tpurec.plan(model, "
                f"optimizer={table.optimizer!r}), or choose a smaller dtype or optimizer."
            )

    def adopt(self, plan: Plan, collection: str, batch_size: int | None) -> list["TableStore"]:
        """Record that `collection` has been laid out by `plan`. Returns others that must move."""
        before = {(p.table.path, p.engine, p.shards) for p in (self._plan or plan).tables}
        moved = {
            p.table.collection
            for p in plan.tables
            if (p.table.path, p.engine, p.shards) not in before
        }
        self._plan = plan
        self._batch_sizes.setdefault(collection, batch_size or plan.batch_size)
        self._unchanged.add(collection)
        moved &= self._allocated_bytes.keys() | self._unchanged
        return [store for path, store in self.stores.items() if path in moved - {collection}]

    def claim_memory(self, collection: str, mesh: Mesh, device_bytes: int, host_bytes: int) -> None:
        """Refuse arrays that the machine cannot hold. A plan may be for a larger one."""
        claims = self._allocated_bytes | {collection: (device_bytes, host_bytes)}
        needs = map(sum, zip(*claims.values(), strict=True))
        rooms = {"on": device_memory_bytes(mesh), "in host memory for": host_bytes_per_device(mesh)}
        for need, (where, room) in zip(needs, rooms.items(), strict=True):
            if need > room:
                largest = max(self.tables.values(), key=lambda table: table.nbytes)
                raise DoesNotFitError(
                    f"The tables need {format_bytes(need)} {where} each device with their "
                    f"optimizer state, but one has {format_bytes(room)}. The largest is "
                    f"{largest.path!r}. Plan again for the devices present and this optimizer."
                )
        self._allocated_bytes = claims

    def __getstate__(self) -> dict[str, object]:
        """A copy starts afresh, and holds the tables of the stores that were copied with it."""
        kept = ("given", "reserved_bytes", "taken_bytes", "is_planned_by_user")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModelPlan.__init__(self, (), state["given"], state["reserved_bytes"])
        self.taken_bytes = state.get("taken_bytes", 0)
        self.is_planned_by_user = state["is_planned_by_user"]


def _check_room(plan: Plan, tower_bytes: int) -> bool:
    """Whether the plan leaves so much. It warns if not."""
    room = plan.memory.reserved + max(0, plan.topology.usable_bytes - plan.memory.total)
    if tower_bytes > room:
        warnings.warn(
            f"The tower is estimated to take {format_bytes(tower_bytes)} on each device, and the "
            f"plan leaves {format_bytes(room)}, so the step may run out of memory. Use a smaller "
            "batch or more devices, or shard by tpurec.plan(model, example_batch=batch).",
            stacklevel=2,
        )
    return tower_bytes <= room


def _estimated(placements: Sequence[Placement], like: Plan) -> Plan:
    problem = make_problem(like.topology, like.batch_size, like.exchange_dtype)
    return estimated_plan(placements, problem, like.memory.reserved)


def _plan_around(placements: Sequence[Placement], staying: Collection[str], old: Plan) -> Plan:
    """Place all tables anew, apart from those of the collections in `staying`."""
    fixed = [one for one in placements if one.table.collection in staying]
    movable = [one.table for one in placements if one.table.collection not in staying]
    if not fixed:
        return search(movable, old.topology, None, old.batch_size, old.memory.reserved)
    taken, topology = _estimated(fixed, old).devices[0], old.topology
    if topology.host_bytes:  # of which 0 would mean that the devices share the host's
        topology = replace(topology, host_bytes=max(1, topology.host_bytes - taken.host_bytes))
    moved = search(movable, topology, None, old.batch_size, taken.hbm_bytes).tables
    by_path = {one.table.path: one for one in moved}
    return _estimated([by_path.get(one.table.path, one) for one in placements], old)
