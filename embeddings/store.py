"""Owns the arrays of one collection's tables."""

import copy
import zlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpurec.embeddings import messages, processes, targets
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.layout import Layout
from tpurec.embeddings.mesh import (
    chosen_devices,
    device_memory_bytes,
    devices_of,
    make_mesh,
    platform,
    topology_of,
)
from tpurec.embeddings.routing import PackedBatch
from tpurec.embeddings.trials.first_use import checked_layout
from tpurec.planners.memory import Memory
from tpurec.planners.placements import Placement, Shard
from tpurec.planners.plans import DeviceMemory, DoesNotFitError, Plan, check_plan
from tpurec.planners.report import format_bytes
from tpurec.planners.search import DEFAULT_BATCH_SIZE, search
from tpurec.planners.tables import OPTIMIZER_STATE, Slot, Table
from tpurec.planners.topologies import Topology

SMALL_ELEMENTS = 2**24
"""A collection of at most this many weights may be held whole on the host for a while."""

_BLOCK_ELEMENTS = 2**22

for _kind in (Plan, Topology, Placement, Shard, Table, DeviceMemory, Memory):
    messages.sendable(_kind)


def is_small(tables: Sequence[Table]) -> bool:
    return sum(table.num_embeddings * table.embedding_dim for table in tables) <= SMALL_ELEMENTS


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows that are small enough to pass through the host."""
    step = max(1, _BLOCK_ELEMENTS // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class TableStore:
    """Tables are planned and allocated at first use, and restacked if their optimizer changes.

    Until then, what is written to them waits in `_pending`, which overrides the arrays. With
    several processes all make the same calls, and where their values differ, process 0's count.
    """

    def __init__(self, tables: Sequence[Table], plan: Plan | None = None) -> None:
        self.tables = {table.name: table for table in tables}
        self.is_small = is_small(tables)
        self.gathers_when_all_read = False
        """Whether whole tables may be read across processes, if all ask at the same time."""
        self.is_planned_by_user = False
        """If so, a call that fails its check on a TPU is refused, and not replaced."""
        self._devices = chosen_devices()
        self._given_plan: Plan | None = None
        self._plan: Plan | None = None
        self._layout: Layout | None = None
        self._allocated: Layout | None = None
        self._arrays: list[Arrays] = []
        self._pending: dict[tuple[str, Slot], Fill | np.ndarray] = {}
        if plan is not None:
            self.use_plan(plan)

    def use_plan(self, plan: Plan, collection: str | None = None) -> None:
        """Move to `plan`, in which this collection may go by a module path."""
        tables = self.tables
        if collection is not None:
            tables = {name: replace(t, collection=collection) for name, t in tables.items()}
        check_plan(plan).placements_for(tables.values())
        self.tables, self._layout = tables, None
        self._given_plan = self._plan = plan
        self.is_planned_by_user = True

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self._layout.mesh if self._layout else make_mesh(self._devices)

    def plan(self, batch_size: int = DEFAULT_BATCH_SIZE) -> Plan:
        if self._plan is not None:
            return self._plan
        tables = list(self.tables.values())
        # A sequence lookup has a result row for each id, and the planner expects one a feature.
        features = sum(len(table.pooling_factors) for table in tables if not table.pooled)
        return search(tables, topology_of(self.mesh), None, max(1, batch_size // max(1, features)))

    @property
    def current_layout(self) -> Layout | None:
        """`layout()`, if that would not have to ask the other processes."""
        return self._layout

    def layout(self, batch_size: int = DEFAULT_BATCH_SIZE) -> Layout:
        if self._layout is None:
            with processes.before_exchange():
                plan, mesh = self.plan(batch_size), self.mesh
                switches = targets.switches()
            processes.check_equal("place tables", self.tables, "their tables or optimizers")
            processes.check_equal("choose kernels", switches, "their TPUREC_ variables")
            plan = processes.from_first("share a plan", plan)  # since hosts and shares may differ
            if plan.topology.num_devices != mesh.size:
                raise ValueError(
                    f"The plan is for {plan.topology.num_devices} devices ({plan.topology.name}), "
                    f"but the mesh has {mesh.size}. Plan again for the devices present."
                )
            plan, self._layout = checked_layout(
                plan, self.tables.values(), mesh, not self.is_planned_by_user
            )
            self._plan, self._devices = plan, devices_of(mesh)
        return self._layout

    @property
    def arrays(self) -> list[Arrays]:
        """The arrays of `layout()`, with everything pending written to them."""
        self._settle()
        return self._arrays

    @arrays.setter
    def arrays(self, updated: list[Arrays]) -> None:
        self._arrays = updated

    def update(
        self, lookups: Sequence[tuple[PackedBatch, np.ndarray]], settings: Mapping[str, Settings]
    ) -> None:
        self._arrays = self.layout().update(self.arrays, lookups, settings)
        jax.block_until_ready(self._arrays)  # the gradients are read in place, and are the caller's

    def set_optimizer(self, name: str, optimizer: str) -> None:
        """Give a table the slots of `optimizer`, all zero."""
        for slot in OPTIMIZER_STATE[self.tables[name].optimizer]:
            self._pending.pop((name, slot), None)
        self._change(name, optimizer=optimizer)
        self._pending.update({(name, slot): Fill() for slot in OPTIMIZER_STATE[optimizer]})

    def set_dtype(self, name: str, dtype: str) -> None:
        if self.tables[name].dtype not in (dtype, "float32") and (name, "weight") in self._pending:
            self._settle()  # so that the values are rounded to the format that they leave
        self._change(name, dtype=dtype)

    def _change(self, name: str, **fields: Any) -> None:
        changed = replace(self.tables[name], **fields)
        if changed != self.tables[name]:
            self.tables[name], self._layout = changed, None
            if self._given_plan is None and self._plan and not self._plan.suits(changed):
                self._plan = None

    def shape(self, name: str, slot: Slot) -> tuple[int, int]:
        table = self.tables[name]
        per_row = OPTIMIZER_STATE[table.optimizer].get(slot) == "row"
        return table.num_embeddings, 1 if per_row else table.embedding_dim

    def fill(self, name: str, slot: Slot, fill: Fill) -> None:
        self._pending[name, slot] = fill

    def read(self, name: str, slot: Slot, ids: np.ndarray | range) -> np.ndarray:
        """A float32 copy of some rows."""
        _check_same_rows("read", name, slot, ids)
        if not self._is_on_host(name, slot):
            return _read(self.layout(), self.arrays, name, slot, _as_array(ids))
        return processes.from_first("share rows", self._read_pending(name, slot, ids))

    def _read_pending(self, name: str, slot: Slot, ids: np.ndarray | range) -> np.ndarray:
        held = self._pending[name, slot]
        if isinstance(held, Fill):
            return np.full((len(ids), self.shape(name, slot)[1]), held.shift, np.float32)
        return held[_as_array(ids)]

    def _is_on_host(self, name: str, slot: Slot) -> bool:
        held = self._pending.get((name, slot))
        return not held.scale if isinstance(held, Fill) else held is not None

    def write(self, name: str, slot: Slot, ids: np.ndarray | range, values: np.ndarray) -> None:
        held = self._pending.get((name, slot))
        is_whole = isinstance(ids, range) and len(ids) == self.tables[name].num_embeddings
        if isinstance(held, np.ndarray):
            held[_as_array(ids)] = values
        elif is_whole and self.is_small:
            self._pending[name, slot] = np.array(values, np.float32)
        else:
            if is_whole and held is not None:
                self._pending[name, slot] = Fill()  # spare the draw that this would overwrite
            _check_same_rows("write", name, slot, ids)
            layout = self.layout()
            if layout.engines[layout.stack_of[name]].stack.kind.replicated:
                values = processes.from_first("share rows", values)  # so that copies stay equal
            _write(layout, self.arrays, name, slot, _as_array(ids), values)

    def _settle(self) -> None:
        layout = self.layout()
        if self._pending:
            self._pending = processes.from_first("share new weights", self._pending)
        if self._allocated is not layout:
            self._restack(layout)
        if self._pending:
            self._write_pending(layout)

    def _restack(self, layout: Layout) -> None:
        """Allocate `layout`, keeping the arrays that do not change and moving the other rows."""
        old = self._allocated
        reusable = {
            _identity(engine, slot): array
            for engine, arrays in zip(old.engines if old else (), self._arrays, strict=True)
            for slot, array in arrays.items()
        }
        with processes.together("allocate tables"):
            _check_room(layout, reusable)
        new: list[Arrays] = [{} for _ in layout.engines]
        loaded = []
        for engine, arrays in zip(layout.engines, new, strict=True):
            names = engine.stack.pieces_by_table
            for slot in engine.stack.slots:
                if _identity(engine, slot) in reusable:
                    arrays[slot] = reusable[_identity(engine, slot)]
                elif self.is_small and all(self._is_on_host(name, slot) for name in names):
                    every_row = {name: range(self.shape(name, slot)[0]) for name in names}
                    whole = {n: self._read_pending(n, slot, ids) for n, ids in every_row.items()}
                    arrays[slot] = engine.load(slot, whole)  # which compiles nothing
                    loaded += [(name, slot) for name in names]
                else:
                    arrays[slot] = engine.allocate(slot)
                    for name in names:
                        held = self._pending.get((name, slot))
                        if isinstance(held, Fill) and held == Fill():
                            loaded.append((name, slot))  # zeros already
                        elif held is None and old is not None:
                            self._move(old, layout, new, name, slot)
        for key in loaded:
            del self._pending[key]
        self._allocated, self._arrays = layout, new

    def _move(self, old: Layout, layout: Layout, new: list[Arrays], name: str, slot: Slot) -> None:
        for block in row_blocks(*self.shape(name, slot)):
            ids = np.arange(block.start, block.stop)
            _write(layout, new, name, slot, ids, _read(old, self._arrays, name, slot, ids))

    def _write_pending(self, layout: Layout) -> None:
        fills: dict[tuple[int, Slot], dict[str, Fill]] = defaultdict(dict)
        for (name, slot), held in self._pending.items():
            if isinstance(held, Fill):
                fills[layout.stack_of[name], slot][name] = held
            else:
                _write(layout, self._arrays, name, slot, np.arange(len(held)), held)
        for (number, slot), by_table in fills.items():
            arrays = self._arrays[number]
            arrays[slot] = layout.engines[number].fill(arrays[slot], slot, by_table)
        self._pending.clear()

    def __getstate__(self) -> dict[str, Any]:
        """Weights only, since optimizers pickle their own state. Any devices may load it."""
        weights = {}
        for name, table in self.tables.items():
            held = self._pending.get((name, "weight"))
            every_row = range(table.num_embeddings)
            weights[name] = held if isinstance(held, Fill) else self.read(name, "weight", every_row)
        tables = [replace(table, optimizer="sgd") for table in self.tables.values()]
        plan = {"plan": self._given_plan, "is_planned_by_user": self.is_planned_by_user}
        return {"tables": tables, "weights": weights} | plan

    def __setstate__(self, state: dict[str, Any]) -> None:
        TableStore.__init__(self, state["tables"], state["plan"])
        self.is_planned_by_user = state.get("is_planned_by_user", self.is_planned_by_user)
        self._pending = {(name, "weight"): held for name, held in state["weights"].items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableStore":
        twin = copy.copy(self)  # through `__getstate__`, which copies the weights
        twin._devices = self._devices
        return twin


def _as_array(ids: np.ndarray | range) -> np.ndarray:
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def _check_same_rows(verb: str, name: str, slot: Slot, ids: np.ndarray | range) -> None:
    if processes.count() > 1:
        digest = zlib.crc32(np.ascontiguousarray(_as_array(ids), np.int64).data)
        purpose = f"{verb} rows of table {name!r}"
        processes.check_equal(purpose, (slot, digest), f"the rows that they {verb}")


def _check_room(layout: Layout, reusable: Container[object]) -> None:
    """A plan may have been made for larger devices, or for an optimizer with less state."""
    targets.check_attached(layout.mesh)
    sizes: Counter[str] = Counter()
    for engine in layout.engines:
        largest = max(engine.stack.pieces, key=lambda piece: piece.rows).table
        for slot, storage in engine.storages.items():
            takes_room = not storage.on_host or platform(layout.mesh) == "cpu"
            if takes_room and _identity(engine, slot) not in reusable:
                sizes[largest] += storage.on_device().size * storage.on_device().dtype.itemsize
    if sizes.total() > (room := device_memory_bytes(layout.mesh)):
        raise DoesNotFitError(
            f"The tables need {format_bytes(sizes.total())} on each device with their optimizer "
            f"state, but one has {format_bytes(room)}. The largest is "
            f"{sizes.most_common()[0][0]!r}. Plan again for the devices present and this optimizer."
        )


def _identity(engine: Any, slot: Slot) -> tuple[object, ...]:
    return slot, engine.storages[slot], engine.stack.cores, engine.stack.pieces


def _read(layout: Layout, arrays: list[Arrays], name: str, slot: Slot, ids: Any) -> np.ndarray:
    number = layout.stack_of[name]
    return layout.engines[number].read_rows(arrays[number][slot], slot, name, ids)


def _write(
    layout: Layout, arrays: list[Arrays], name: str, slot: Slot, ids: Any, values: np.ndarray
) -> None:
    own = arrays[layout.stack_of[name]]
    own[slot] = layout.engines[layout.stack_of[name]].write_rows(own[slot], slot, name, ids, values)
