"""A collection's stacks on a mesh, and the programs that look them up and update them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.engines.tensorcore import TensorCoreEngine, reduces_across_shards
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.mesh import sharded
from tpurec.embeddings.routing import ByStack, PackedBatch, Router
from tpurec.planners.placements import Placement
from tpurec.planners.stacks import build_stacks

_ENGINES = {"tensorcore": TensorCoreEngine}


class UpdatePlan(NamedTuple):
    """The static side of an update: the stacks that train, and those that move every row."""

    stacks: tuple[int, ...]
    every_row: tuple[int, ...]


class Layout:
    """It holds no arrays, so it can be built for devices that are only described."""

    def __init__(self, placements: Sequence[Placement], mesh: Mesh) -> None:
        self.mesh = mesh
        self.engines: list[Engine] = [
            _ENGINES[stack.kind.engine](stack, mesh)
            for stack in build_stacks(placements, mesh.size)
        ]
        self.stack_of = {
            table: number
            for number, engine in enumerate(self.engines)
            for table in engine.stack.pieces_by_table
        }
        self.router = functools.cache(self._router)
        # Jitted for each layout, so that its programs are freed with it.
        jit = functools.partial(jax.jit, out_shardings=sharded(mesh))
        self._run_lookup = jit(self._lookup, static_argnums=(0, 1))
        self._run_gain_gradients = jit(self._gain_gradients, static_argnums=0)
        self._run_update = jit(self._update, static_argnums=(0, 1), donate_argnums=2)

    def _router(self, query: Query) -> Router:
        return Router(query, self.engines)

    def repack(
        self, batch: IdBatch, packed: PackedBatch, with_origins: bool = False
    ) -> PackedBatch:
        """`packed`, or `batch` packed anew if the tables have been restacked since."""
        router = self.router(packed.router.query)
        return packed if packed.router is router else router.pack(batch, with_origins)

    def describe(self) -> list[dict[Any, jax.ShapeDtypeStruct]]:
        return [{slot: e.describe(slot) for slot in e.stack.slots} for e in self.engines]

    def plan_update(self, settings: Mapping[str, Settings]) -> tuple[UpdatePlan, ByStack]:
        """Lay out the settings of the tables that train; the others stay as they are."""
        stacks = sorted({self.stack_of[table] for table in settings})
        every_row = set()
        for table, own in settings.items():
            if own.every_row:
                every_row.add(self.stack_of[table])
                if reduces_across_shards(self.engines[self.stack_of[table]].stack):
                    raise NotImplementedError(
                        f"Table {table!r} is split by columns, and its row-wise optimizer decays "
                        "rows that were not looked up. Shard it by rows, or attach the optimizer "
                        "with apply_optimizer_in_backward, which decays touched rows only."
                    )
        by_stack = {
            number: np.array(
                [settings.get(p.table, Settings()) for p in self.engines[number].stack.pieces],
                np.float32,
            )
            for number in stacks
        }
        return UpdatePlan(tuple(stacks), tuple(sorted(every_row))), by_stack

    def trace_update(
        self,
        plan: UpdatePlan,
        arrays: Sequence[Arrays],
        lookups: Sequence[tuple[ByStack, ByStack]],
        settings: ByStack,
        after: Sequence[ByStack] = (),
    ) -> list[Arrays]:
        """Step each stack once, over all `lookups`: pairs of delivered ids and gradients."""
        updated = list(arrays)
        for number in plan.stacks:
            updated[number] = self.engines[number].update(
                arrays[number],
                [(ids[number], gradients[number]) for ids, gradients in lookups if number in ids],
                settings[number],
                number in plan.every_row,
                [results[number] for results in after if number in results],
            )
        return updated

    def lookup(self, arrays: Sequence[Arrays], batch: PackedBatch) -> jax.Array:
        return self._run_lookup(batch.router, batch.samples, arrays, batch.buffers)

    def gain_gradients(
        self, arrays: Sequence[Arrays], batch: PackedBatch, gradient: np.ndarray
    ) -> ByStack:
        return self._run_gain_gradients(batch.router, arrays, batch.buffers, _pad(gradient, batch))

    def update(
        self,
        arrays: Sequence[Arrays],
        lookups: Sequence[tuple[PackedBatch, np.ndarray]],
        settings: Mapping[str, Settings],
    ) -> list[Arrays]:
        """Run one update. `arrays` are consumed."""
        plan, by_stack = self.plan_update(settings)
        routers = tuple(batch.router for batch, _ in lookups)
        data = [(batch.buffers, _pad(gradient, batch)) for batch, gradient in lookups]
        return self._run_update(routers, plan, arrays, data, by_stack)

    def _lookup(self, router: Router, samples: int, arrays: Any, buffers: ByStack) -> jax.Array:
        return router.assemble(router.lookup(arrays, router.deliver(buffers), samples), samples)

    def _gain_gradients(self, router: Router, arrays: Any, buffers: Any, gradient: Any) -> ByStack:
        return router.gain_gradients(arrays, router.deliver(buffers), router.split(gradient))

    def _update(
        self, routers: Sequence[Router], plan: UpdatePlan, arrays: Any, data: Any, settings: Any
    ) -> list[Arrays]:
        lookups = [
            (router.deliver(buffers), router.split(gradient))
            for router, (buffers, gradient) in zip(routers, data, strict=True)
        ]
        return self.trace_update(plan, arrays, lookups, settings)


def _pad(gradient: np.ndarray, batch: PackedBatch) -> np.ndarray:
    missing = batch.samples * batch.router.num_devices - len(gradient)
    return np.pad(gradient, ((0, missing), (0, 0))) if missing else gradient
