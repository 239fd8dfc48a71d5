"""One run of a program: its operands, the model's next state, and its result.

The model takes its next state as the program starts, since that consumes the old. If a check in
the program fails, the new state equals the old, and `take_back` undoes what the host has changed.
"""

import copy
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.compat.interrupts import uninterrupted
from tpurec.compat.symbols import evaluate
from tpurec.compat.torchrec_settings import Clipper
from tpurec.dense.lowerings.overflow import TOO_WIDE
from tpurec.dense.padding.sizes import varies
from tpurec.dense.randomness import draw_seed
from tpurec.dense.residence import Resident, check_apart
from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.runtime import background, global_arrays, processes
from tpurec.embeddings.runtime.malloc import scratch_on_the_heap
from tpurec.embeddings.runtime.mesh import platform, replicated
from tpurec.step.arguments import unflatten
from tpurec.step.call.held import Accumulated, Accumulation, DelayedUpdate
from tpurec.step.call.prepared import Call, PreparedBatch
from tpurec.step.call.settings import StepSettings
from tpurec.step.call.trainees import Trainees
from tpurec.step.capture.edits import contents, repeat_edits
from tpurec.step.capture.escapes import fill
from tpurec.step.program.clipping import Norm, NormInputs, norm_inputs
from tpurec.step.program.program import Gathered, Inputs, Outputs, Program, State
from tpurec.step.program.programs import Executable
from tpurec.step.program.table_update import Lookup, TableUpdate
from tpurec.step.program.tied import Tied, lookup_terms
from tpurec.tensors.conversion import jax_dtype, to_torch
from tpurec.tensors.memory import from_array

Operands = tuple[State, Inputs, Gathered]


class Launch:
    """One call of a compiled step, from its operands to its result."""

    def __init__(
        self,
        call: Call | None,
        batch: PreparedBatch,
        trainees: Trainees,
        settings: StepSettings,
        accumulation: Accumulation,
        delayed: DelayedUpdate | None = None,
    ) -> None:
        self.call, self.batch, self.trainees, self.settings = call, batch, trainees, settings
        self._accumulation, tower = accumulation, batch.tower
        self._packed, collections = batch.packed(), tower.collections
        self._stores = [collection.store for collection in collections]
        layouts = tuple(store.layout() for store in self._stores)
        mesh = batch.mesh
        if any(layout.mesh != mesh for layout in layouts):
            raise ValueError("The model's collections are on different devices; use one mesh.")
        if delayed and (not trainees or delayed.update.layouts != layouts):
            delayed.apply_now()  # this program has no update to put it in the place of
        self._delayed = delayed = delayed if trainees else None
        self._tied = tied = self._find_tied(layouts)
        trained = {name: own for name, own in tied.items() if own.member is not None}
        members = {own.member for own in tied.values() if own.member is not None}
        updates = [
            trainees.plan_update(*own, settings, members)
            for own in zip(collections, layouts, strict=True)
        ]
        self._table_settings = [by_stack for _, by_stack in updates]
        lookups = tuple(
            Lookup(collections.index(site.collection), packed.router, packed.samples)
            for site, packed in zip(tower.sites, self._packed, strict=True)
        )
        compile_key = (lookups, _shapes([packed.buffers for packed in self._packed]))
        formulas, self._fixed = trainees.split(tower)
        table_updates = tuple(plan for plan, _ in updates)
        self._formulas, self._trained_tied = formulas, trained
        self._subject = layouts, table_updates, formulas, tuple(trained.items())
        if trainees:
            tower.check_loss()
            trainees.check_lookups(tower)
            accumulation.check(self._subject)
        so_far, is_last = accumulation.so_far, accumulation.is_last
        self._learners = (*so_far.lookups, *(lookups[n] for n in tower.learning))
        self._ids = tuple(batch.batches[n].ids for n in tower.learning)
        own_lookups = _with_ids(self._learners[len(so_far.lookups) :], self._ids) if trained else []
        self._terms = {
            name: lookup_terms(own, own_lookups, tower.tied_sizes[name], compile_key)
            for name, own in trained.items()
        }
        self._norms = self._plan_norms(compile_key) if is_last and trainees.clippers else []
        self.program = Program(
            tower,
            tower.graph_for(batch.counts, compile_key),
            mesh,
            layouts,
            lookups,
            table_updates,
            formulas,
            torch.get_float32_matmul_precision(),
            tuple(norm for _, norm, _ in self._norms),
            accumulation.batches_per_step,
            so_far.lookups if is_last else None,
            delayed.update if delayed else None,
            tuple(tied.items()),
        )
        self._waiting = list((delayed or so_far).learned) if is_last else []
        others: list[Any] = [*self._waiting, *(own for *_, own in self._norms)]
        others += [self._terms, so_far.tied] if trained else []
        self.buffer_shapes = compile_key[1], _shapes(others) if others else None
        self.undoers: list[Callable[[], None]] = []
        self._is_concluded = self.has_compiled = False
        self.grad_norm: torch.Tensor | None = None

    def _find_tied(self, layouts: tuple[TableLayout, ...]) -> dict[str, Tied]:
        tower, tied = self.batch.tower, {}
        for name, (collection, weight, line) in tower.trace.wholes.items():
            at, learns = tower.collections.index(collection), name in tower.trace.learning_wholes
            member = self.trainees.place_of(weight) if learns else None
            tied[name] = Tied.of(at, layouts[at], weight.table, weight.shape, member)
            tied[name].check_size(weight.shape[1], line)
        return tied

    def _plan_norms(self, compile_key: Hashable) -> list[tuple[Clipper, Norm, NormInputs]]:
        tower, all_ids = self.batch.tower, (*self._accumulation.so_far.ids, *self._ids)
        lookups, planned = _with_ids(self._learners, all_ids), []
        tied = {
            (tower.collections[own.collection], own.whole.table): name
            for name, own in self._trained_tied.items()
        }
        for number, clipper in enumerate(self.trainees.clippers):
            members, tables = self.trainees.clipped_by(number)
            dense: tuple[int | str, ...] = tuple(self._formulas[at].position for at in members)
            dense += tuple(name for table, name in tied.items() if table in tables)
            tables = tables - tied.keys()
            reads = tuple(
                tuple(
                    index
                    for index, read in enumerate(query.features if tables else ())
                    if (tower.collections[collection], read.table) in tables
                )
                for collection, query, _ in lookups
            )
            if clipper.order is not None and (dense or any(reads)):
                norm = Norm(clipper.order, dense, reads)
                inputs = norm_inputs(
                    norm,
                    clipper.max_norm,
                    lookups,
                    self.batch.mesh.size,
                    tower.clip_sizes,
                    compile_key,
                )
                planned.append((clipper, norm, inputs))
        return planned

    def shapes(self) -> Operands:
        def describe(resident: Resident) -> list[jax.ShapeDtypeStruct]:
            return [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in resident.tensors]

        tables = [layout.describe() for layout in self.program.layouts]
        return self._operands(tables, describe, np.zeros(2, np.uint32), np.int32(0))

    def operands(self, before: "Launch | None") -> Operands:
        """`before` is a step whose checks are not known yet. If they fail, this one does too."""
        background.wait()
        mesh, tower = self.program.mesh, self.batch.tower
        everywhere = replicated(mesh)
        tables = [store.materialize() for store in self._stores]
        failure = _no_failure(mesh)
        if before is not None:
            failure = before.outputs.failure
            if before.program.mesh != mesh:
                failure = global_arrays.place(np.asarray(failure), everywhere)
        if self.batch.draws:
            self.batch.draws.use_up()
        seed = draw_seed(self.program.graph) if self.program.graph.is_random else None
        operands = self._operands(tables, lambda own: own.arrays(everywhere), seed, failure)
        self._unwatched = [*self.trainees.resident.unwatched(), *self._fixed.unwatched()]
        if self._unwatched:
            written = [*self.trainees.resident.tensors, *tower.trace.written]
            check_apart(written, [*self._unwatched, *tower.constants], tower.trace.state)
        return operands

    def with_present_tables(self, operands: Operands) -> Operands:
        """For use after rows have been written, which consumes their arrays."""
        state, *rest = operands
        return state._replace(tables=[store.materialize() for store in self._stores]), *rest  # type: ignore[return-value]

    def _operands(
        self, tables: Any, place: Callable[[Resident], list[Any]], seed: Any, failure: Any
    ) -> Operands:
        program, held, dense = self.program, self._accumulation, self.trainees.dense
        if program.has_seed_by_device:  # the program takes the first device's
            copies = np.tile(seed, (program.mesh.size // processes.count(), 1))
            seed = global_arrays.join(copies, program.mesh)
        inputs = Inputs(
            fixed=place(self._fixed),
            arguments=self.batch.arguments(program.mesh),
            ids=[packed.buffers for packed in self._packed],
            externals=self.batch.externals(program.graph.external_shapes),
            table_settings=self._table_settings,
            dense_settings=self.settings.rows[: len(dense)],
            norms=[inputs for *_, inputs in self._norms],
            tied={
                name: (own, self.settings.rows[self._tied[name].member])
                for name, own in self._terms.items()
            },
            seed=seed,
            failure_before=failure,
        )
        sums = held.so_far.dense or {}
        if held.batches_per_step > 1 and not held.so_far.batches:
            zeros = place(Resident([torch.zeros(member.parameter.shape) for member in dense]))
            sums = dict(zip((own.position for own in program.dense_formulas), zeros, strict=True))
        waiting = self._delayed.settings if self._delayed else ()
        gathered = Gathered(sums, self._waiting, waiting, held.so_far.tied or {})
        return State(tables, place(self.trainees.resident)), inputs, gathered

    def start(self, compiled: Executable, operands: Operands, overlapped: bool) -> None:
        """Call it uninterrupted. With `overlapped`, it returns before the program has ended."""
        tower, held = self.batch.tower, self._accumulation
        if tower.trace.edits and self.call:
            self._containers = list(contents(self.call.given))
        if tower.can_widen and self.call and overlapped:
            self.call = self.call.copied()
        self._dispatched: Future[None] | None = None
        self._ended: Future[None] | None = None
        self.started_at = self.ended_at = time.perf_counter()
        holds_gradients = self._delayed or held.batches_per_step > 1
        # Only tables and lent tensors make their readers wait for another thread.
        may_be_left = overlapped and not (self._unwatched or holds_gradients)
        may_be_left &= not compiled.needs_main_thread
        if may_be_left and platform(self.program.mesh) == "cpu":
            self._dispatched = background.start(lambda: self._dispatch(compiled, operands))
        else:
            self._dispatch(compiled, operands)
        if overlapped:
            self._ended = background.aside(self._note_end)
        for position, buffer in tower.written_by_host.items():
            self.undoers.append(functools.partial(_write, buffer, buffer.detach().clone()))
            _write(buffer, self.batch.host_outputs[position])
        if self.program.updates:
            self.trainees.count_step(self.undoers)

    def _dispatch(self, compiled: Executable, operands: Operands) -> None:
        program, held = self.program, self._accumulation
        with scratch_on_the_heap(program.mesh):
            state, self._outputs, gathered = compiled.call(*operands)
        if state is not None:
            for store, arrays in zip(self._stores, state.tables, strict=True):
                store.replace_arrays(arrays)
            self.trainees.resident.take(state.dense)
        if written := self.batch.tower.written_by_devices:
            self._fixed.take(self._outputs.buffers, self._fixed.places_of(written.values()))
        if self._delayed:
            self._delayed.trained = self.trainees.parameters
            update = TableUpdate(program.layouts, program.table_updates, self._learners)
            self._delayed.hold(self._stores, update, gathered.learned, gathered.table_settings)
        elif held.batches_per_step > 1:
            old, held.trained = held.so_far, self.trainees.parameters
            # The ids are views of the caller's batch, which the next one may overwrite.
            ids, learned = old.ids + copy.deepcopy(self._ids), (*old.learned, *gathered.learned)
            new = Accumulated(
                old.batches + 1,
                self._subject,
                gathered.dense,
                self._learners,
                ids,
                learned,
                gathered.tied,
            )
            held.hold(Accumulated() if held.is_last else new)
            self.undoers.append(functools.partial(held.go_back, old, held.drops))

    def _note_end(self) -> None:
        self.outputs.failure.block_until_ready()
        self.ended_at = time.perf_counter()

    @property
    def outputs(self) -> Outputs:
        if self._dispatched is not None:
            self._dispatched.result()
        return self._outputs

    def problem(self) -> str | None:
        """Wait for the program. Returns what its first failed check found, if one failed."""
        failure = int(np.asarray(self.outputs.failure))
        if self._ended is not None:
            self._ended.result()
        if failure < 0:
            return "the step before failed."
        return self.program.graph.problems[failure - 1] if failure else None

    def needs_wider_tower(self, problem: str) -> bool:
        return problem.startswith(TOO_WIDE) and self.batch.tower.can_widen

    def take_back(self) -> None:
        while self.undoers:
            self.undoers.pop()()

    def settle(self) -> None:
        """Wait until the model and its optimizer are at one step. The result can still be had."""
        has_failed = self.problem() is not None
        with uninterrupted():
            self.take_back() if has_failed else self.conclude()

    def conclude(self) -> None:
        """Do what cannot be taken back, once, for a step whose checks have held."""
        if self._is_concluded:
            return
        self._is_concluded = True
        for site, batch in zip(self.batch.tower.sites, self.batch.batches, strict=True):
            if batch.skipped:
                site.collection.skipped_ids.update(batch.skipped)
        if self.program.updates and self.trainees.steps_optimizer():
            self.trainees.step_optimizer()  # which clears a wrapper's norm
        norms = list(map(to_torch, self.outputs.norms))
        for (clipper, *_), norm in zip(self._norms, norms, strict=True):
            clipper.report(norm)
        self.grad_norm = norms[0] if norms else None

    def result(self) -> object:
        """What the model would return. Its changes to its arguments are made too."""
        tower = self.batch.tower
        is_away = tower.is_on_tpu_device()
        leaves = (self._leaf(at, array, is_away) for at, array in enumerate(self.outputs.results))
        result, new = unflatten(tower.trace.result_structure, leaves)
        if tower.trace.edits and self.call:
            repeat_edits(tower.trace.edits, iter(new), self._containers)
        if tower.trace.kept:
            fill(tower.trace.kept, leaves)
        return result

    def _leaf(self, position: int, array: jax.Array | None, is_away: bool) -> object:
        tower, rows = self.batch.tower, self.batch.rows
        dtype = tower.result_likes[position].dtype
        if array is None:
            leaf = self.batch.host_outputs[position]
            if not isinstance(leaf, torch.Tensor):
                return leaf
            leaf = leaf.to("tpu") if is_away else leaf
        elif is_away:
            leaf = from_array(global_arrays.as_own_copies(array), dtype)
        else:
            leaf = to_torch(array, dtype)
        shape = tower.varying_results.get(position, leaf.shape)
        if array is not None and position in tower.varying_results:
            leaf = leaf[tuple(slice(evaluate(size, self.batch.counts)) for size in shape)]
            leaf = leaf.contiguous()
        is_loss = position == 0 and bool(self.trainees)
        if rows is None or is_loss or any(map(varies, shape[:1])):
            return leaf
        return rows.of_result(leaf, (tower.trace.result_structure, position, tuple(shape[1:])))


@functools.lru_cache(maxsize=16)
def _no_failure(mesh: Mesh) -> jax.Array:
    return global_arrays.place(np.zeros((), np.int32), replicated(mesh))


def _write(buffer: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        buffer.copy_(values)


def _with_ids(
    lookups: Sequence[Lookup], ids: Sequence[IdBatch]
) -> list[tuple[int, Query, IdBatch]]:
    return [(one.collection, one.router.query, own) for one, own in zip(lookups, ids, strict=True)]


def _shapes(tree: object) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)  # which holds the limits of SparseCore calls
    return structure, *(leaf.shape for leaf in leaves)
