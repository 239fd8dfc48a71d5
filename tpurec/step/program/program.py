"""Lookup, tower, backward and all updates, traced into one XLA program."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpurec.dense.graph import Graph
from tpurec.dense.optimizers import Slots, step_dense
from tpurec.dense.precision import matmul_precision
from tpurec.dense.randomness import key_of
from tpurec.embeddings.engines.base import Buffers
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.lookup import ranking
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import replicated, sharded
from tpurec.step.capture.sites import FIXED_WEIGHTS
from tpurec.step.capture.tower import Tower
from tpurec.step.program.clipping import Learned, Norm, NormInputs, clip
from tpurec.step.program.table_update import Lookup, TableUpdate
from tpurec.step.program.tied import LookupTerms, Tied, with_lookups

_Dense = dict[int, jax.Array]
"""An array for some of the tower's state, or of its lookups, by position."""

_SWITCHES = [Settings._fields.index(name) for name in ("active", "every_row")]


class State(NamedTuple):
    """What an update consumes and returns: each collection's stacks, and the dense trainees.

    `dense` has each trained parameter, followed by its optimizer's state.
    """

    tables: list[list[Arrays]]
    dense: list[Any]


class DenseFormula(NamedTuple):
    """How the parameter at a position of the tower's state is stepped."""

    position: int
    formula: str
    slots: tuple[str, ...]


class Inputs(NamedTuple):
    """What a step only reads. `fixed` is the rest of the state; settings are rows of `Settings`.

    `tied` has what the lookups add to each tied table that trains, and its settings.
    Unless `failure_before`, the `Outputs.failure` of the step before, is 0, nothing is updated.
    """

    fixed: list[Any]
    arguments: list[Any]
    ids: list[ByStack[Buffers]]
    externals: dict[str, jax.Array]
    table_settings: list[ByStack[np.ndarray]]
    dense_settings: np.ndarray
    norms: list[NormInputs]
    tied: dict[str, tuple[LookupTerms, np.ndarray]]
    seed: Any
    failure_before: Any


class Gathered(NamedTuple):
    """Gradients that have not been applied yet."""

    dense: _Dense
    learned: list[Learned]
    table_settings: Sequence[ByStack[Any]] = ()  # of a delayed update
    tied: Mapping[str, jax.Array] = {}


class Outputs(NamedTuple):
    """What a step hands to the host: the model's results, written buffers, and gradient norms.

    `failure` is 0, or counts from 1 into the graph's `problems`, or is -1 after a failed step.
    """

    results: list[Any]
    buffers: list[jax.Array]
    failure: jax.Array
    norms: list[jax.Array]


@dataclass(frozen=True)
class Program:
    """Everything that decides the compiled code, apart from the shapes of its operands.

    `earlier` are the lookups of the batches accumulated before this one. It is None unless this
    is a step's last batch, and then the program returns its gradients and updates nothing.

    With `delayed`, the program makes that update of the tables, and returns its own unapplied.
    """

    tower: Tower
    graph: Graph
    mesh: Mesh
    layouts: tuple[TableLayout, ...]
    lookups: tuple[Lookup, ...]
    table_updates: tuple[UpdatePlan, ...]
    dense_formulas: tuple[DenseFormula, ...]
    matmul_precision: str
    norms: tuple[Norm, ...]
    batches_per_step: int
    earlier: tuple[Lookup, ...] | None
    delayed: TableUpdate | None = None
    tied: tuple[tuple[str, Tied], ...] = ()

    @property
    def has_seed_by_device(self) -> bool:
        """So that process 0's seed reaches the others with no exchange on the host."""
        return self.graph.is_random and processes.count() > 1

    @property
    def updates(self) -> bool:
        """Whether it consumes its `State`, and returns the next."""
        return self._trains and self.earlier is not None

    @property
    def _trains(self) -> bool:
        tied = (own.member is not None for _, own in self.tied)
        return any((*self.dense_formulas, *(plan.stacks for plan in self.table_updates), *tied))

    def jit(self) -> jax.stages.Wrapped:
        split: Any = sharded(self.mesh)
        whole: Any = replicated(self.mesh)
        state = State(tables=[layout.placements() for layout in self.layouts], dense=whole)
        inputs = Inputs(*[whole] * len(Inputs._fields))._replace(
            arguments=self._argument_shardings(),
            ids=split,
            seed=split if self.has_seed_by_device else whole,
        )
        gathered = Gathered(whole, None, whole, split)  # type: ignore[arg-type]
        return jax.jit(
            self._step,
            in_shardings=(state, inputs, gathered),
            out_shardings=(state if self.updates else None, whole, gathered),
            donate_argnums=(0,) if self.updates else (),
        )

    def _argument_shardings(self) -> list[NamedSharding]:
        return [
            sharded(self.mesh) if is_split(shape, self.mesh) else replicated(self.mesh)
            for shape in self.tower.argument_shapes
        ]

    def _step(
        self, state: State, inputs: Inputs, held: Gathered
    ) -> tuple[State | None, Outputs, Gathered]:
        arrays = iter(state.dense)
        trained: dict[int, Slots] = {
            position: {slot: next(arrays) for slot in slots}
            for position, _, slots in self.dense_formulas
        }
        weights = {position: slots["weight"] for position, slots in trained.items()}
        per_id, per_id_vjp = jax.vjp(functools.partial(self._per_sample_weights, inputs), weights)
        looked_up, dist_input, pooled = {}, {}, {}
        with jax.named_scope("lookup"):
            for n, (at, router, samples) in enumerate(self.lookups):
                ids = _with_weights(inputs.ids[n], per_id.get(n, {}))
                looked_up[n], dist_input[n], pooled[n] = router.forward(
                    state.tables[at], ids, samples
                )
            tied = dict(self.tied)
            wholes = {name: own.read(state.tables) for name, own in tied.items()}

        with matmul_precision(self.matmul_precision):
            externals = inputs.externals | dict(self._rankers(state)) | wholes
            tower = functools.partial(self._tower, inputs._replace(externals=externals))
            if not self._trains:
                return None, tower(weights, looked_up, {})[1], Gathered({}, [])
            backward = jax.grad(tower, argnums=(0, 1, 2), has_aux=True)
            of_tied = {name: wholes[name] for name in inputs.tied}
            (gradients, lookup_gradients, of_tied), outputs = backward(weights, looked_up, of_tied)

        per_id_grads = {
            n: router.per_sample_weight_grads(state.tables[at], dist_input[n], lookup_gradients[n])
            for n, (at, router, _) in enumerate(self.lookups)
            if n in per_id
        }
        if per_id:
            gradients = jax.tree.map(jnp.add, gradients, per_id_vjp(per_id_grads)[0])
        if held.dense:
            gradients = jax.tree.map(jnp.add, gradients, held.dense)
        learning, vectors = self.tower.learning, self._vectors(inputs, weights)
        learned = [Learned(dist_input[n], lookup_gradients[n], vectors.get(n)) for n in learning]
        for name, (terms, _) in inputs.tied.items():
            queries = [self.lookups[n].router.query for n in learning]
            so_far = of_tied[name] + held.tied[name] if held.tied else of_tied[name]
            of_tied[name] = with_lookups(tied[name], so_far, terms, queries, learned)
        if self.earlier is None:
            return None, outputs, Gathered(gradients, learned, tied=of_tied)

        gradients |= of_tied
        learners = (*self.earlier, *(self.lookups[n] for n in learning))
        learned = held.learned + learned if self.delayed is None else learned
        with jax.named_scope("clipping"):
            for norm, own in zip(self.norms, inputs.norms, strict=True):
                queries = [lookup.router.query for lookup in learners]
                total, gradients, learned = clip(norm, own, queries, gradients, learned, self.mesh)
                outputs.norms.append(total)

        # After a failed check the step raises, so nothing may change.
        table_settings, dense_settings = jax.tree.map(
            lambda rows: rows.at[:, _SWITCHES].multiply(outputs.failure == 0),
            (inputs.table_settings, inputs.dense_settings),
        )
        results = [*pooled.items(), *per_id_grads.items()]
        readers = [(self.lookups[n].collection, result) for n, result in results]
        readers += [
            (own.collection, {own.stack: wholes[name]})
            for name, own in tied.items()
            if name not in of_tied
        ]
        with jax.named_scope("table_update"):
            tables = list(map(list, state.tables))
            for name, (_, settings) in inputs.tied.items():
                at, stack, whole, _ = tied[name]
                switched = jnp.asarray(settings).at[_SWITCHES[0]].multiply(outputs.failure == 0)
                tables[at][stack] = whole.update(tables[at][stack], gradients[name], switched)
            if self.delayed is None:
                update = TableUpdate(self.layouts, self.table_updates, learners)
                unapplied = Gathered({}, [])
                tables = update.trace(tables, learned, table_settings, readers)
            else:
                unapplied = Gathered({}, learned, table_settings)
                tables = self.delayed.trace(tables, held.learned, held.table_settings, readers)
        dense = []
        with jax.named_scope("dense_update"):
            for row, (at, formula, slots) in enumerate(self.dense_formulas):
                stepped = step_dense(formula, trained[at], gradients[at], dense_settings[row])
                dense += [stepped[slot] for slot in slots]
        return State(tables, dense), outputs, unapplied

    def _rankers(self, state: State) -> Iterator[tuple[str, Any]]:
        """For each `top_k` of the tower, the function that ranks its table."""
        for name, (owner, table) in self.tower.trace.ranked.items():
            at = self.tower.collections.index(owner)
            stack, rows = self.layouts[at].stack_of[table], owner.store.shape(table, "weight")[0]
            engine, array = self.layouts[at].engines[stack], state.tables[at][stack]["weight"]
            yield name, functools.partial(ranking.top_k, engine, table, rows, array)

    def _state(self, inputs: Inputs, weights: _Dense) -> list[jax.Array]:
        fixed = iter(inputs.fixed)
        return [
            weights[at] if at in weights else next(fixed) for at in range(len(self.tower.state))
        ]

    @jax.named_scope("tower")
    def _tower(
        self, inputs: Inputs, weights: _Dense, looked_up: _Dense, wholes: dict[str, jax.Array]
    ) -> tuple[jax.Array, Outputs]:
        tower, state = self.tower, self._state(inputs, weights)
        externals: dict[str, Any] = inputs.externals | wholes
        externals |= {name: own.as_tensor(externals[name]) for name, own in self.tied}
        for name, (number, read) in tower.trace.rows.items():
            size, *_ = self.graph.external_shapes.get(name, [0])
            rows, query = looked_up[number], self.lookups[number].router.query
            if read is not None and query.pooled:
                first = query.first_columns[read]
                rows = rows[:, first : first + query.features[read].embedding_dim]
            elif read is not None:  # what follows the feature's rows is masked by the graph
                spacious = jnp.pad(rows, ((0, size if read else max(0, size - len(rows))), (0, 0)))
                start = externals[start_name(name)] if read else 0
                rows = jax.lax.dynamic_slice_in_dim(spacious, start, size)
            externals[name] = rows[:size]  # a batch's padding ends here
        key = None
        if self.graph.is_random:
            key = key_of(inputs.seed[0] if self.has_seed_by_device else inputs.seed)
        given, sizes = [*state, *inputs.arguments, None], tower.unpacked_numbers(externals)
        values, holds = self.graph.checked(given, externals, key, sizes, self.mesh)
        failure = jnp.argmin(jnp.insert(holds, 0, True))
        failure = jnp.where(inputs.failure_before == 0, failure, -1).astype(jnp.int32)
        buffers = [
            jnp.where(failure == 0, values[at], state[tower.positions[id(buffer)]])
            for at, buffer in tower.written_by_devices.items()
        ]
        results = values[: tower.trace.num_results]
        loss = results[0].sum() / self.batches_per_step if self._trains else jnp.zeros(())
        return loss, Outputs(results, buffers, failure, [])

    def _vectors(self, inputs: Inputs, weights: _Dense) -> dict[int, jax.Array]:
        """For each position-weighted lookup, the vector that its packed weights index."""
        state = self._state(inputs, weights)
        return {
            number: jnp.concatenate([jnp.array(FIXED_WEIGHTS), *(state[at] for at in positions)])
            for number, positions in self.tower.position_weights.items()
        }

    def _per_sample_weights(self, inputs: Inputs, weights: _Dense) -> dict[int, ByStack[jax.Array]]:
        return {
            number: {
                stack: vector[jnp.asarray(buffers.entries.per_sample_weights).astype(jnp.int32)]
                for stack, buffers in inputs.ids[number].items()
            }
            for number, vector in self._vectors(inputs, weights).items()
        }


def is_split(shape: Sequence[int] | None, mesh: Mesh) -> bool:
    """Arguments are split by sample where the devices get equal shares; XLA slices the others."""
    return not shape[0] % mesh.size if shape else False


def start_name(rows: str) -> str:
    """The external value that tells where a feature's rows start in its lookup's result."""
    return f"start of {rows}"


def _with_weights(ids: ByStack[Any], weights: ByStack[jax.Array]) -> ByStack[Buffers]:
    return ids | {
        stack: ids[stack]._replace(entries=ids[stack].entries._replace(per_sample_weights=values))
        for stack, values in weights.items()
    }
