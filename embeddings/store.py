"""Owns the arrays of one collection's tables."""

import copy
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.diagnostics.first_use import checked_layout
from tpurec.embeddings.engines import combining
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.kernels.operands import Arrays, aligned_array
from tpurec.embeddings.lookup.layout import Lookup, TableLayout
from tpurec.embeddings.lookup.router import PackedBatch
from tpurec.embeddings.model_plan import ModelPlan
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import background, messages, processes, targets
from tpurec.embeddings.runtime.mesh import chosen_devices, devices_of, make_mesh, platform
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.planners.spec.placements import Placement, Shard
from tpurec.planners.spec.plans import DeviceMemory, Memory, Plan, check_plan
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot, Table
from tpurec.planners.spec.topologies import Topology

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
    """The tables of one collection, and the arrays that hold them.

    They pass through three stages. At first what is written to them waits in `_pending`. `layout`
    stacks them by the model's plan, and `materialize` allocates the stacks and writes what is
    pending. A change of plan, optimizer or dtype drops the layout; the arrays stay as they are
    until the next `materialize` restacks them.

    With several processes all make the same calls, and where their values differ, process 0's
    count.
    """

    def __init__(self, tables: Sequence[Table], plan: Plan | None = None) -> None:
        self.tables = {table.name: table for table in tables}
        self.is_small = is_small(tables)
        self.gathers_when_all_read = False
        """Whether whole tables may be read across processes, if all ask at the same time."""
        self._devices = chosen_devices()
        self._layout: TableLayout | None = None
        self._allocated: TableLayout | None = None
        self._arrays: list[Arrays] = []
        self._pending: dict[tuple[str, Slot], Fill | np.ndarray] = {}
        self._readers: list[tuple[str, weakref.WeakMethod]] = []
        if plan is not None:
            check_plan(plan).placements_for(tables)
        self.model_plan = ModelPlan(tables, plan)
        self.model_plan.stores[self.collection] = self

    def join(self, model_plan: ModelPlan, collection: str) -> None:
        """Move to a model's plan, in which this collection goes by its module path."""
        self.model_plan.stores.pop(self.collection, None)
        self.tables = {name: replace(t, collection=collection) for name, t in self.tables.items()}
        self.model_plan, self._layout = model_plan, None
        model_plan.stores[collection] = self
        for table in self.tables.values():
            if OPTIMIZER_STATE[table.optimizer]:  # the model shows fused optimizers only
                model_plan.change(table, optimizer=table.optimizer)

    @property
    def collection(self) -> str:
        return next(iter(self.tables.values())).collection

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self._layout.mesh if self._layout else make_mesh(self._devices)

    def plan(self) -> Plan:
        return self.model_plan.propose(self.collection, self.mesh)

    @property
    def current_layout(self) -> TableLayout | None:
        """`layout()`, if that would not have to ask the other processes."""
        return self._layout

    @one_at_a_time
    def layout(self, results: int | None = None, samples: int | None = None) -> TableLayout:
        """Plan and stack the tables, if that is still to do. All processes call this together.

        Args:
            results: the rows of a lookup's result, over all processes.
            samples: the size of that lookup's batch, likewise.
        """
        if self._layout is None:
            with processes.before_exchange():
                mesh, switches = self.mesh, targets.switches()
            processes.check_equal("place tables", self.tables, "their tables or optimizers")
            processes.check_equal("choose kernels", switches, "their TPUREC_ variables")
            batch_size = None if results is None else max(1, results // self.results_per_sample)
            plan = self.model_plan.agree(self.collection, mesh, batch_size, samples)
            plan, self._layout = checked_layout(
                plan, self.tables.values(), mesh, not self.model_plan.is_planned_by_user
            )
            self._devices = devices_of(mesh)
            for other in self.model_plan.adopt(plan, self.collection, batch_size):
                other.make_way()
        return self._layout

    def make_way(self) -> None:
        """Move to where a new plan has these tables, before another collection takes the room."""
        self._layout = None
        if self._allocated:
            self._materialize()

    @property
    def results_per_sample(self) -> int:
        """A sequence lookup has a result row for each id, and the planner expects one a feature."""
        return max(1, sum(len(t.pooling_factors) for t in self.tables.values() if not t.pooled))

    @property
    def is_materialized(self) -> bool:
        """Whether `materialize` has nothing to do, and so need not ask the other processes."""
        return not self._pending and self._layout is not None and self._allocated is self._layout

    @property
    def is_allocated(self) -> bool:
        return self._allocated is not None

    def call_before_change(self, name: str, method: Callable[[], None]) -> None:
        """Call a method once before the table may change, unless its object is gone by then."""
        self._readers = [(own, reader) for own, reader in self._readers if reader()]
        self._readers.append((name, weakref.WeakMethod(method)))

    def _call_readers(self, name: str | None = None) -> None:
        for table, reader in self._readers:
            if name in (None, table) and (method := reader()):
                method()
        self._readers = [entry for entry in self._readers if name not in (None, entry[0])]

    def materialize(self) -> list[Arrays]:
        """The arrays of `layout()`, with all that is pending written to them. All call this."""
        if self._readers:  # the caller may consume the arrays
            self._call_readers()
        return self._materialize()

    @one_at_a_time
    def _materialize(self) -> list[Arrays]:
        background.wait()
        layout = self.layout()
        if not self.is_materialized:
            with uninterrupted():
                if self._pending:
                    self._pending = processes.from_first("share new weights", self._pending)
                if self._allocated is not layout:
                    self._restack(layout)
                self._allocate_the_rest(layout)
                self._write_pending(layout)
        return self._arrays

    def replace_arrays(self, updated: list[Arrays]) -> None:
        """Take the results of a program that has consumed those of `materialize`."""
        self._arrays = updated

    @uninterrupted()
    def update(
        self, lookups: Sequence[tuple[PackedBatch, np.ndarray]], settings: Mapping[str, Settings]
    ) -> None:
        self._arrays = self.layout().update(self.materialize(), lookups, settings)
        jax.block_until_ready(self._arrays)  # the gradients are read in place, and are the caller's

    @uninterrupted()
    def update_after(
        self, lookups: Sequence[tuple[Lookup, np.ndarray]], settings: Mapping[str, Settings]
    ) -> None:
        """`update`, with no program if it can. Tables take the processes' mean, as in TorchRec."""
        layout = self.layout()
        if len(lookups) > 1 or not layout.update_inline(self.materialize(), *lookups[0], settings):
            packed = [(layout.pack(own), _share(own, gradient)) for own, gradient in lookups]
            self.update(packed, settings)

    @one_at_a_time
    @uninterrupted()
    def combine(
        self,
        name: str,
        function: combining.Elementwise,
        operands: Sequence[tuple["TableStore", str]],
        numbers: Sequence[float],
    ) -> bool:
        """Overwrite a table's weights with a function of those of tables of its shape.

        Returns False and changes nothing if no one program can, as with tables on other devices.
        """
        tables, num_rows = [(self, name), *operands], self.tables[name].num_embeddings
        if num_rows > combining.MAX_ROWS or any(store.mesh != self.mesh for store, _ in operands):
            return False
        self._call_readers(name)
        terms = repr(([table for _, table in tables], function, numbers))
        processes.check_equal(f"compute table {name!r}", terms, "their operations or numbers")
        stores = dict.fromkeys(store for store, _ in tables)
        for store in stores:  # planning one may move another
            store.layout()
        stacks = {store: store._materialize() for store in stores}  # noqa: SLF001
        places: dict[tuple[TableStore, int], int] = {}
        found = []
        for store, table in tables:
            number = store.layout().stack_of[table]
            engine = store.layout().engines[number]
            place = places.setdefault((store, number), len(places))
            found.append(combining.Operand(engine.stack, engine.storages["weight"], table, place))
        own, *others = (stacks[store][number] for store, number in places)
        for program, data in combining.passes(found[0], num_rows, function, found[1:], numbers):
            updated = program(own["weight"], [arrays["weight"] for arrays in others], data)
            own["weight"] = updated.block_until_ready()  # CPU kernels write operands in place
        return True

    def blank_like(self, name: str, dtype: str) -> "TableStore":
        """A store with one table of zeros, which has the name and the placement of this one's."""
        self.layout()
        plan, table = self.plan(), replace(self.tables[name], optimizer="sgd", dtype=dtype)
        (placement,) = plan.placements_for([table])
        blank: TableStore = TableStore([table], replace(plan, tables=(placement,)))
        blank._devices = self._devices
        return blank

    @uninterrupted()
    def set_optimizer(self, name: str, optimizer: str) -> None:
        """Give a table the slots of `optimizer`, all zero."""
        for slot in OPTIMIZER_STATE[self.tables[name].optimizer]:
            self._pending.pop((name, slot), None)
        self._change(name, optimizer=optimizer)
        self._pending.update({(name, slot): Fill() for slot in OPTIMIZER_STATE[optimizer]})

    def set_dtype(self, name: str, dtype: str) -> None:
        self._call_readers(name)
        is_rounded = (name, "weight") not in self._pending and self._holds_as_is(name)
        if self.tables[name].dtype not in (dtype, "float32") and not is_rounded:
            self._materialize()  # so that the values are rounded to the format that they leave
        self._change(name, dtype=dtype)

    def _change(self, name: str, **fields: Any) -> None:
        changed = replace(self.tables[name], **fields)
        if changed != self.tables[name]:
            self.tables[name], self._layout = changed, None
            self.model_plan.change(changed, **fields)

    def shape(self, name: str, slot: Slot) -> tuple[int, int]:
        table = self.tables[name]
        per_row = OPTIMIZER_STATE[table.optimizer].get(slot) == "row"
        return table.num_embeddings, 1 if per_row else table.embedding_dim

    def fill(self, name: str, slot: Slot, fill: Fill) -> None:
        self._call_readers(name)
        self._pending[name, slot] = fill

    @one_at_a_time
    def read(self, name: str, slot: Slot, ids: np.ndarray | range) -> np.ndarray:
        """A float32 copy of some rows."""
        background.wait()
        _check_same_rows("read", name, slot, ids)
        if self._is_on_host(name, slot):
            return processes.from_first("share rows", self._read_pending(name, slot, ids))
        # Rows are read where they are, so that a change which does not fit loses none.
        if (name, slot) in self._pending or not self._holds_as_is(name):
            self._materialize()
        assert self._allocated
        return _read(self._allocated, self._arrays, name, slot, _as_array(ids))

    def _holds_as_is(self, name: str) -> bool:
        """Whether the table is allocated, and its values need no rounding to its present dtype."""
        layout = self._allocated
        held = layout and layout.engines[layout.stack_of[name]].stack.kind.dtype
        return bool(held) and self.tables[name].dtype in (held, "float32")

    def _read_pending(self, name: str, slot: Slot, ids: np.ndarray | range) -> np.ndarray:
        held = self._pending[name, slot]
        if isinstance(held, Fill):
            return np.full((len(ids), self.shape(name, slot)[1]), held.shift, np.float32)
        return held[_as_array(ids)]

    def _is_on_host(self, name: str, slot: Slot) -> bool:
        held = self._pending.get((name, slot))
        return not held.scale if isinstance(held, Fill) else held is not None

    @one_at_a_time
    @uninterrupted()
    def write(self, name: str, slot: Slot, ids: np.ndarray | range, values: np.ndarray) -> None:
        self._call_readers(name)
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
            _write(layout, self._materialize(), name, slot, _as_array(ids), values)

    def _restack(self, layout: TableLayout) -> None:
        """Carry the rows over to `layout`, in the same arrays where those do not change."""
        with processes.together("allocate tables"):
            targets.check_attached(layout.mesh)
            self.model_plan.claim_memory(self.collection, layout.mesh, *_bytes_of(layout))
        old, new = self._allocated, [Arrays() for _ in layout.engines]
        reusable = {
            _identity(engine, slot): array
            for engine, arrays in zip(old.engines if old else (), self._arrays, strict=True)
            for slot, array in arrays.items()
        }
        for engine, arrays in zip(layout.engines, new, strict=True):
            for slot in engine.stack.slots:
                names = [n for n in engine.stack.pieces_by_table if (n, slot) not in self._pending]
                if _identity(engine, slot) in reusable:
                    arrays[slot] = reusable[_identity(engine, slot)]
                elif old and names:
                    arrays[slot] = engine.allocate(slot)
                    for name in names:
                        self._move(old, layout, new, name, slot)
        self._allocated, self._arrays = layout, new

    def _move(
        self, old: TableLayout, layout: TableLayout, new: list[Arrays], name: str, slot: Slot
    ) -> None:
        for block in row_blocks(*self.shape(name, slot)):
            ids = np.arange(block.start, block.stop)
            _write(layout, new, name, slot, ids, _read(old, self._arrays, name, slot, ids))

    def _allocate_the_rest(self, layout: TableLayout) -> None:
        """Those with no rows to carry over, such as a new optimizer's, once the old are freed."""
        for engine, arrays in zip(layout.engines, self._arrays, strict=True):
            names = engine.stack.pieces_by_table
            for slot in (slot for slot in engine.stack.slots if slot not in arrays):
                if self.is_small and all(self._is_on_host(name, slot) for name in names):
                    every_row = {name: range(self.shape(name, slot)[0]) for name in names}
                    whole = {n: self._read_pending(n, slot, ids) for n, ids in every_row.items()}
                    arrays[slot], written = engine.load(slot, whole), list(names)  # no compiling
                else:
                    arrays[slot] = engine.allocate(slot)
                    written = [name for name in names if _is_zeros(self._pending.get((name, slot)))]
                for name in written:
                    del self._pending[name, slot]

    def _write_pending(self, layout: TableLayout) -> None:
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

    def __getstate__(self) -> dict[str, object]:
        """Weights only, since optimizers pickle their own state. Any devices may load it."""
        weights = {}
        for name, table in self.tables.items():
            held = self._pending.get((name, "weight"))
            every_row = range(table.num_embeddings)
            weights[name] = held if isinstance(held, Fill) else self.read(name, "weight", every_row)
        tables = [replace(table, optimizer="sgd") for table in self.tables.values()]
        return {"tables": tables, "weights": weights, "model_plan": self.model_plan}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TableStore.__init__(self, state["tables"], state.get("plan"))  # as release 0.1 has it
        self.model_plan = state.get("model_plan", self.model_plan)
        self.model_plan.tables |= {table.path: table for table in state["tables"]}
        self.model_plan.stores[self.collection] = self
        self._pending = {(name, "weight"): held for name, held in state["weights"].items()}

    def __deepcopy__(self, memo: dict[int, object]) -> "TableStore":
        twin: TableStore = TableStore.__new__(TableStore)
        plan = copy.deepcopy(self.model_plan, memo)
        twin.__setstate__(self.__getstate__() | {"model_plan": plan})
        twin._devices = self._devices
        return twin


def _share(lookup: Lookup, gradient: np.ndarray) -> np.ndarray:
    if processes.count() == 1 or lookup.batch.is_global:
        return gradient
    return np.divide(gradient, processes.count(), aligned_array(gradient.shape, np.float32))


def _is_zeros(held: Fill | np.ndarray | None) -> bool:
    return isinstance(held, Fill) and held == Fill()


def _as_array(ids: np.ndarray | range) -> np.ndarray:
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def _check_same_rows(verb: str, name: str, slot: Slot, ids: np.ndarray | range) -> None:
    if processes.count() > 1:
        digest = zlib.crc32(np.ascontiguousarray(_as_array(ids), np.int64).data)
        purpose = f"{verb} rows of table {name!r}"
        processes.check_equal(purpose, (slot, digest), f"the rows that they {verb}")


def _bytes_of(layout: TableLayout) -> tuple[int, int]:
    """What one device's arrays take of its own memory, and of its host's."""
    sizes = [0, 0]
    for storage in (storage for engine in layout.engines for storage in engine.storages.values()):
        block = storage.on_device()
        is_on_host = storage.on_host and platform(layout.mesh) != "cpu"
        sizes[is_on_host] += block.size * block.dtype.itemsize
    return sizes[0], sizes[1]


def _identity(engine: Engine, slot: Slot) -> tuple[object, ...]:
    return slot, engine.storages[slot], engine.stack.cores, engine.stack.pieces


def _read(layout: TableLayout, arrays: list[Arrays], name: str, slot: Slot, ids: Any) -> np.ndarray:
    number = layout.stack_of[name]
    return layout.engines[number].read_rows(arrays[number][slot], slot, name, ids)


def _write(
    layout: TableLayout, arrays: list[Arrays], name: str, slot: Slot, ids: Any, values: np.ndarray
) -> None:
    own = arrays[layout.stack_of[name]]
    own[slot] = layout.engines[layout.stack_of[name]].write_rows(own[slot], slot, name, ids, values)
