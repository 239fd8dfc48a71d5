"""One call of a compiled step: gathers the program's operands, and hands its results to torch."""

import copy
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import torch

from tpurec.compat.torchrec_settings import Clipper
from tpurec.dense.padding import length_of
from tpurec.dense.randomness import draw_seed
from tpurec.dense.residence import device_value, set_device_value
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.malloc import scratch_on_the_heap
from tpurec.embeddings.runtime.mesh import make_mesh, replicated
from tpurec.step.accumulation import Accumulation
from tpurec.step.arguments import unflatten
from tpurec.step.clipping import Norm, NormInputs, norm_inputs
from tpurec.step.program import Gathered, Inputs, Program, State
from tpurec.step.request import Request
from tpurec.step.table_update import DelayedUpdate, Lookup, TableUpdate
from tpurec.step.trainees import Trainees
from tpurec.tensors.conversion import jax_dtype, to_torch
from tpurec.tensors.memory import from_array, is_on_device


class Invocation:
    """One call of a compiled step, from its operands to its result."""

    def __init__(
        self,
        request: Request,
        state: list[torch.Tensor],
        trainees: Trainees,
        accumulation: Accumulation,
        delayed: DelayedUpdate | None = None,
    ) -> None:
        self._request, self._state = request, state
        self._trainees, self._accumulation = trainees, accumulation
        tower = request.tower
        self._collections = collections = list(dict.fromkeys(s.collection for s in tower.sites))
        self._stores = [collection.store for collection in collections]
        settings = [trainees.prepare_tables(collection) for collection in collections]
        self._packed = request.packed()
        layouts = tuple(store.layout() for store in self._stores)
        meshes = {layout.mesh for layout in layouts} or {make_mesh()}
        if len(meshes) > 1:
            raise ValueError("The model's collections are on different devices; use one mesh.")
        if delayed and (not trainees or delayed.update.layouts != layouts):
            delayed.apply_now()  # this program has no update to put it in the place of
        self._delayed = delayed = delayed if trainees else None
        updates = [layout.plan_update(own) for layout, own in zip(layouts, settings, strict=True)]
        self._table_settings = [by_stack for _, by_stack in updates]
        lookups = tuple(
            Lookup(collections.index(site.collection), packed.router, packed.samples)
            for site, packed in zip(tower.sites, self._packed, strict=True)
        )
        compile_key = (lookups, _shapes([packed.buffers for packed in self._packed]))
        formulas = tuple((at, update.rule.formula) for at, update in trainees.dense.items())
        table_updates = tuple(plan for plan, _ in updates)
        if trainees:
            tower.check_loss()
            accumulation.check((layouts, table_updates, formulas))
        learning = sorted(tower.gradient_sources[1])
        self._learners = [*accumulation.lookups, *(lookups[n] for n in learning)]
        self._ids = [*accumulation.ids, *(request.batches[n].ids for n in learning)]
        self._norms = self._plan_norms(compile_key) if accumulation.is_last else []
        self.program = Program(
            tower,
            tower.graph_for(request.counts, compile_key),
            meshes.pop(),
            layouts,
            lookups,
            table_updates,
            formulas,
            torch.get_float32_matmul_precision(),
            tuple(norm for _, norm, _ in self._norms),
            accumulation.batches_per_step,
            tuple(accumulation.lookups) if accumulation.is_last else None,
            delayed.update if delayed else None,
        )
        waiting = (delayed or accumulation).learned if accumulation.is_last else []
        self.buffer_shapes = compile_key[1], _shapes([waiting, [own for *_, own in self._norms]])

    def _plan_norms(self, compile_key: Hashable) -> list[tuple[Clipper, Norm, NormInputs]]:
        lookups = [
            (lookup.collection, lookup.router.query, ids)
            for lookup, ids in zip(self._learners, self._ids, strict=True)
        ]
        planned = []
        for clipper in self._trainees.clippers:
            dense, tables = self._trainees.clipped_by(clipper)
            reads = tuple(
                tuple(
                    i for i, r in enumerate(q.features) if (self._collections[c], r.table) in tables
                )
                for c, q, _ in lookups
            )
            if clipper.order is not None and (dense or any(reads)):
                norm, capacities = Norm(clipper.order, dense, reads), self._request.tower.clip_sizes
                inputs = norm_inputs(norm, clipper.max_norm, lookups, capacities, compile_key)
                planned.append((clipper, norm, inputs))
        return planned

    def _operands(
        self, tables: Any, place: Callable[[torch.Tensor], Any], seed: np.ndarray
    ) -> tuple[State, Inputs, Gathered]:
        trained, held = self._trainees.dense, self._accumulation
        dense: Any = {
            position: {slot: place(tensor) for slot, tensor in update.tensors.items()}
            for position, update in trained.items()
        }
        inputs = Inputs(
            fixed={at: place(tensor) for at, tensor in enumerate(self._state) if at not in trained},
            arguments=self._request.arguments(self.program.mesh),
            ids=[packed.buffers for packed in self._packed],
            externals=self._request.externals(self.program.graph.external_shapes),
            table_settings=self._table_settings,
            dense_settings=np.array(self._trainees.dense_settings(), np.float32).reshape(
                -1, len(Settings._fields)
            ),
            norms=[inputs for *_, inputs in self._norms],
            seed=self._seeds(seed),
        )
        sums = held.dense or {}
        if held.batches_per_step > 1 and not held.batches:
            sums = {at: place(torch.zeros(u.parameter.shape)) for at, u in trained.items()}
        gathered = Gathered(sums, held.learned if held.is_last else [])
        if self._delayed:
            gathered = Gathered({}, self._delayed.learned, self._delayed.settings)
        return State(tables, dense), inputs, gathered

    def _seeds(self, seed: np.ndarray) -> Any:
        """With several processes, a copy for each device. The program takes the first device's."""
        if not self.program.has_seed_by_device:
            return seed
        mesh = self.program.mesh
        return global_arrays.join(np.tile(seed, (mesh.size // processes.count(), 1)), mesh)

    def settings_digest(self) -> int:
        """Of the learning rates and the like, for processes to compare."""
        settings = [*jax.tree.leaves(self._table_settings), self._trainees.dense_settings()]
        return zlib.crc32(b"".join(np.array(own, np.float32).tobytes() for own in settings))

    def shapes(self) -> tuple[State, Inputs, Gathered]:
        def describe(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(tuple(tensor.shape), jax_dtype(tensor.dtype))

        tables = [layout.describe() for layout in self.program.layouts]
        return self._operands(tables, describe, np.zeros(2, np.uint32))

    def launch(self, compiled: jax.stages.Wrapped) -> None:
        """Start the program. The old state is consumed, so the new takes its place at once."""
        everywhere = replicated(self.program.mesh)
        tables = [store.materialize() for store in self._stores]
        seed = draw_seed(self.program.graph)
        operands = self._operands(tables, lambda x: device_value(x, everywhere), seed)
        with scratch_on_the_heap(self.program.mesh):
            state, self._outputs, self._gathered = compiled(*operands)
        for store, arrays in zip(self._stores, state.tables, strict=True):
            store.replace_arrays(arrays)
        if delayed := self._delayed:
            program, (_, delayed.learned, delayed.settings) = self.program, self._gathered
            delayed.update = TableUpdate(program.layouts, program.table_updates, (*self._learners,))
            delayed.stores = self._stores
        for position, update in self._trainees.dense.items():
            for slot, tensor in update.tensors.items():
                set_device_value(tensor, state.dense[position][slot])

    def finish(self) -> object:
        """Wait for the program, and return what the model would."""
        if not self._outputs.indices_in_range:
            self._request.remaps.undo()
            raise IndexError(
                "The dense tower indexed a tensor, such as an nn.Embedding, out of range, or made "
                "an integer beyond 32 bits, or gave an operator a value that torch refuses. "
                "Nothing was updated; run the batch eagerly to see where."
            )
        for position, array in self._outputs.buffers.items():
            set_device_value(self._state[position], array)
        tower, held = self._request.tower, self._accumulation
        for site, batch in zip(tower.sites, self._request.batches, strict=True):
            site.collection.skipped_ids.update(batch.skipped)
        if self._trainees and held.is_last:
            held.clear()
            self._trainees.commit()
            for (clipper, *_), norm in zip(self._norms, self._outputs.norms, strict=True):
                clipper.report(to_torch(norm))
        elif self._trainees:
            # The ids are views of the caller's batch, which may be overwritten by then.
            ids = held.ids + copy.deepcopy(self._ids[len(held.ids) :])
            learned = held.learned + self._gathered.learned
            held.add(self._gathered.dense, self._learners, ids, learned)
        results = (self._result(*numbered) for numbered in enumerate(self._outputs.results))
        return unflatten(tower.result_structure, results)

    def _result(self, position: int, array: jax.Array) -> torch.Tensor:
        like = self._request.tower.result_like(position)
        is_away = any(map(is_on_device, self._state[:1])) or any(
            collection.device.type == "tpu" for collection in self._collections[:1]
        )
        if is_away:
            tensor = from_array(global_arrays.as_own_copies(array), like.dtype)
        else:
            tensor = to_torch(array).to(like.dtype)
        length, rows = length_of(like), self._request.rows
        if length is not None:
            return tensor[: int(length.xreplace(self._request.counts))]
        is_loss = position == 0 and bool(self._trainees)
        has_rows = rows is not None and tensor.shape[:1] == (rows.total,) and not is_loss
        return tensor[rows.own] if rows and has_rows else tensor


def _shapes(tree: object) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)  # which holds the limits of SparseCore calls
    return structure, *map(np.shape, leaves)
