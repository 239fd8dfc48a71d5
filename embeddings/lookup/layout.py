"""A collection's stacks on a mesh, and the programs that look them up and update them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.base import Buffers, Engine, StackUpdate
from tpurec.embeddings.engines.tensorcore.engine import TensorCoreEngine
from tpurec.embeddings.kernels.operands import PADDING, Arrays, Buffer
from tpurec.embeddings.lookup import inline
from tpurec.embeddings.lookup.results import ResultMemory
from tpurec.embeddings.lookup.router import ByStack, PackedBatch, Router
from tpurec.embeddings.lookup.table_wise import Gathered, TableWiseLookup, owners_of
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.malloc import scratch_on_the_heap
from tpurec.embeddings.runtime.mesh import sharded, sparsecores_for
from tpurec.embeddings.runtime.targets import Backend, choose_backend, target_of
from tpurec.planners.sizing.stacks import Stack, build_stacks
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Slot, Table


class UpdatePlan(NamedTuple):
    """The static side of an update: the stacks that train, by number, and how each does."""

    stacks: tuple[int, ...]
    updates: tuple[StackUpdate, ...]


class Lookup(NamedTuple):
    """The ids of an eager lookup, with their buffers if a program serves it.

    Without those, several processes have `gathered` the ids on their hosts. They give equal
    `number`s to the lookups that they have made together.
    """

    query: Query
    batch: IdBatch
    packed: PackedBatch | None = None
    gathered: tuple[TableWiseLookup, Gathered] | None = None
    number: int = 0


def _make_engine(stack: Stack, mesh: Mesh, backend: Backend, exchange_dtype: str) -> Engine:
    if not stack.kind.on_sparsecore:
        return TensorCoreEngine(stack, mesh, backend, exchange_dtype)
    from tpurec.embeddings.engines.sparsecore.engine import SparseCoreEngine

    return SparseCoreEngine(stack, mesh, backend)


class TableLayout:
    """A collection's engines. It holds no arrays, so it also serves described devices.

    Args:
        backend_of: each stack's backend. By default, all have the one that suits the mesh.
    """

    def __init__(
        self,
        plan: Plan,
        tables: Iterable[Table],
        mesh: Mesh,
        backend_of: Callable[[Stack], Backend] | None = None,
    ) -> None:
        self.mesh = mesh
        placements, usual = plan.placements_for(tables), choose_backend(mesh)
        stacks = build_stacks(placements, mesh.size, sparsecores_for(plan, placements, mesh))
        self.engines = [
            _make_engine(own, mesh, backend_of(own) if backend_of else usual, plan.exchange_dtype)
            for own in stacks
        ]
        self.stack_of = {
            table: number
            for number, engine in enumerate(self.engines)
            for table in engine.stack.pieces_by_table
        }
        self.runs_inline = inline.suits(self.engines, plan.exchange_dtype)
        self._inline = functools.cache(functools.partial(inline.InlineLookup, engines=self.engines))
        self._table_wise = functools.cache(self._make_table_wise)
        self._results: dict[Query, ResultMemory] = defaultdict(ResultMemory)
        self.router = functools.cache(self._router)
        # Jitted for each layout, so that its programs are freed with it.
        jit = functools.partial(jax.jit, out_shardings=sharded(mesh))
        self._run_lookup = jit(self._lookup, static_argnums=(0, 1))
        self._run_weight_gradients = jit(self._weight_gradients, static_argnums=0)
        self._run_update = jit(
            self._update, static_argnums=(0, 1), donate_argnums=2, out_shardings=self.placements()
        )

    def _router(self, query: Query) -> Router:
        return Router(query, self.engines)

    def _make_table_wise(self, query: Query) -> TableWiseLookup | None:
        owners = owners_of(query, self.engines) if query.pooled else None
        return TableWiseLookup(query, self.engines, owners) if owners else None

    def prepare_inline(self, query: Query, batch: IdBatch) -> Lookup | None:
        """A lookup for `look_up_inline`, unless it needs a program."""
        if not self.runs_inline:
            return None
        if processes.count() == 1:
            return Lookup(query, batch)
        tables = None if batch.is_global else self._table_wise(query)
        return Lookup(query, batch, None, (tables, tables.input_dist(batch))) if tables else None

    def look_up_inline(self, arrays: Sequence[Arrays], lookup: Lookup) -> np.ndarray:
        query, batch, gathered = lookup.query, lookup.batch, lookup.gathered
        result = self._results[query].empty((batch.num_results(query), query.width))
        if gathered:
            gathered[0].look_up(arrays, gathered[1], result)
        else:
            self._inline(query).look_up(arrays, batch, result)
        return result

    def update_inline(
        self,
        arrays: Sequence[Arrays],
        lookup: Lookup,
        gradient: np.ndarray,
        settings: Mapping[str, Settings],
    ) -> bool:
        """Update in place, or return False if that needs a program. All processes agree on it."""
        query, batch, gathered = lookup.query, lookup.batch, lookup.gathered
        rows = sum(gathered[1].samples) if gathered else len(gradient)
        is_here = gathered[0] is self._table_wise(query) if gathered else processes.count() == 1
        if (
            not (self.runs_inline and is_here and isinstance(gradient, np.ndarray))
            or rows * query.width > inline.MAX_GRADIENT
            or any(own.every_row for own in settings.values())
        ):
            return False
        _, by_stack = self.plan_update(settings)
        if gathered:
            gathered[0].update(arrays, gathered[1], gradient, by_stack)
        else:
            self._inline(query).update(arrays, batch, gradient, by_stack)
        return True

    def pack(self, lookup: Lookup, with_positions: bool = False) -> PackedBatch:
        """Its own buffers, unless it has none or the tables have been restacked since."""
        router, packed = self.router(lookup.query), lookup.packed
        if packed is None or packed.router is not router:
            return router.pack(lookup.batch, with_positions)
        return packed

    def describe(self) -> list[dict[Slot, jax.ShapeDtypeStruct]]:
        return [{slot: own.describe() for slot, own in e.storages.items()} for e in self.engines]

    def placements(self) -> list[dict[Slot, Any]]:
        """The arrays' shardings, for `jit`."""
        return [{slot: own.placement() for slot, own in e.storages.items()} for e in self.engines]

    def plan_update(
        self, settings: Mapping[str, Settings]
    ) -> tuple[UpdatePlan, ByStack[np.ndarray]]:
        """Lay out the settings of the tables that train; the others stay as they are."""
        stacks = sorted({self.stack_of[table] for table in settings})
        for table, own in settings.items():
            kind = self.engines[self.stack_of[table]].stack.kind
            if own.every_row and kind.sums_across_shards:
                raise NotImplementedError(
                    f"Table {table!r} is split by columns, and its row-wise optimizer decays "
                    "rows that were not looked up. Shard it by rows, or attach the optimizer "
                    "with apply_optimizer_in_backward, which decays touched rows only."
                )
            if own.every_row and kind.engine == "host" and target_of(self.mesh).tpu_kind:
                raise NotImplementedError(
                    f"Table {table!r} is on the host, and its optimizer moves every row in each "
                    "step, which would bring the whole table into HBM. Attach the optimizer with "
                    "apply_optimizer_in_backward, which moves touched rows only."
                )
        inactive = Settings()
        by_stack = {
            number: [settings.get(p.table, inactive) for p in self.engines[number].stack.pieces]
            for number in stacks
        }
        updates = tuple(self.engines[n].plan_update(own) for n, own in by_stack.items())
        rows = {number: np.array(own, np.float32) for number, own in by_stack.items()}
        return UpdatePlan(tuple(stacks), updates), rows

    def trace_update(
        self,
        plan: UpdatePlan,
        arrays: Sequence[Arrays],
        lookups: Sequence[tuple[ByStack[Buffers], ByStack[jax.Array]]],
        settings: ByStack[jax.Array],
        after: Sequence[ByStack[jax.Array]] = (),
    ) -> list[Arrays]:
        """Step each stack once, over all `lookups`: pairs of ids at their owners and gradients."""
        updated: ByStack[Arrays] = {}
        for number, update in zip(*plan, strict=True):
            engine = self.engines[number]
            own_ids = engine.in_turn([ids[number] for ids, _ in lookups if number in ids], updated)
            own_gradients = [gradients[number] for ids, gradients in lookups if number in ids]
            updated[number] = engine.update(
                arrays[number],
                list(zip(own_ids, own_gradients, strict=True)),
                settings[number],
                update,
                [results[number] for results in after if number in results],
            )
        return [updated.get(number, own) for number, own in enumerate(arrays)]

    @uninterrupted()  # a kernel that XLA calls in this thread would garble the error
    def lookup(self, arrays: Sequence[Arrays], batch: PackedBatch) -> jax.Array:
        with scratch_on_the_heap(self.mesh):
            result, ids = self._run_lookup(batch.router, batch.samples, arrays, batch.buffers)
        batch.dist_input.update(ids)
        return result

    @uninterrupted()
    def weight_gradients(
        self, arrays: Sequence[Arrays], lookup: Lookup, gradient: np.ndarray
    ) -> np.ndarray:
        """The gradient of each id's weight, over the samples on this process's devices."""
        packed, total = self.pack(lookup, with_positions=True), np.zeros(len(lookup.batch.ids))
        operands = packed.router, arrays, packed.buffers, _pad(gradient, packed)
        with scratch_on_the_heap(self.mesh):
            by_stack = self._run_weight_gradients(*operands)
        for number, array in by_stack.items():
            used, by_entry = packed.id_positions[number] != PADDING, global_arrays.local_part(array)
            total += np.bincount(packed.id_positions[number][used], by_entry[used], len(total))
        return total

    def update(
        self,
        arrays: Sequence[Arrays],
        lookups: Sequence[tuple[PackedBatch, np.ndarray]],
        settings: Mapping[str, Settings],
    ) -> list[Arrays]:
        """Run one update. `arrays` are consumed."""
        plan, by_stack = self.plan_update(settings)
        routers = tuple(batch.router for batch, _ in lookups)
        data = [(b.buffers, b.dist_input, _pad(gradient, b)) for b, gradient in lookups]
        with scratch_on_the_heap(self.mesh):
            return self._run_update(routers, plan, arrays, data, by_stack)

    def _lookup(
        self, router: Router, samples: int, arrays: Sequence[Arrays], buffers: ByStack[Buffers]
    ) -> tuple[jax.Array, ByStack[Buffers]]:
        result, ids, _ = router.forward(arrays, buffers, samples)
        return result, {n: own for n, own in ids.items() if self.engines[n].stack.bucketizes_ids}

    def _weight_gradients(
        self, router: Router, arrays: list[Arrays], buffers: ByStack[Buffers], gradient: jax.Array
    ) -> ByStack[jax.Array]:
        return router.per_sample_weight_grads(arrays, router.input_dist(buffers), gradient)

    def _update(
        self,
        routers: list[Router],
        plan: UpdatePlan,
        arrays: list[Arrays],
        data: Any,
        settings: Any,
    ) -> list[Arrays]:
        lookups = [
            (router.input_dist(buffers, dist_input), router.split(gradient))
            for router, (buffers, dist_input, gradient) in zip(routers, data, strict=True)
        ]
        return self.trace_update(plan, arrays, lookups, settings)


def _pad(gradient: np.ndarray, batch: PackedBatch) -> Buffer:
    missing = batch.samples * batch.router.devices_for(batch) - len(gradient)
    padded = np.pad(gradient, ((0, missing), (0, 0))) if missing else gradient
    if isinstance(padded, jax.Array):  # on the devices already
        return padded
    place = global_arrays.split if batch.is_global else global_arrays.join
    return place(padded, batch.router.mesh)
