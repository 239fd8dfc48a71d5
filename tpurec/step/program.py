"""Lookup, tower, backward and all updates, traced into one XLA program."""

import functools
from collections.abc import Sequence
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
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import replicated, sharded
from tpurec.step.clipping import Learned, Norm, NormInputs, clip
from tpurec.step.sites import FIXED_WEIGHTS
from tpurec.step.table_update import Lookup, TableUpdate
from tpurec.step.tower import Tower

_Dense = dict[int, jax.Array]
"""An array for some of the tower's state, or of its lookups, by position."""

_SWITCHES = [Settings._fields.index(name) for name in ("active", "every_row")]


class State(NamedTuple):
    """What a step consumes and returns: each collection's stacks, and trained dense parameters."""

    tables: list[list[Arrays]]
    dense: dict[int, Slots]


class Inputs(NamedTuple):
    """What a step only reads. `fixed` is the rest of the state; settings are rows of `Settings`."""

    fixed: _Dense
    arguments: list[Any]
    ids: list[ByStack[Buffers]]
    externals: dict[str, jax.Array]
    table_settings: list[ByStack[np.ndarray]]
    dense_settings: np.ndarray
    norms: list[NormInputs]
    seed: jax.Array


class Gathered(NamedTuple):
    """Gradients that have not been applied yet."""

    dense: _Dense
    learned: list[Learned]
    table_settings: Sequence[ByStack[Any]] = ()  # of a delayed update


class Outputs(NamedTuple):
    """What a step hands to the host: the model's results, changed buffers, and gradient norms."""

    results: list[jax.Array]
    buffers: dict[int, jax.Array]
    indices_in_range: jax.Array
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
    dense_formulas: tuple[tuple[int, str], ...]
    matmul_precision: str
    norms: tuple[Norm, ...]
    batches_per_step: int
    earlier: tuple[Lookup, ...] | None
    delayed: TableUpdate | None = None

    @property
    def has_seed_by_device(self) -> bool:
        """So that process 0's seed reaches the others with no exchange on the host."""
        return self.graph.is_random and processes.count() > 1

    def jit(self) -> jax.stages.Wrapped:
        split: Any = sharded(self.mesh)
        whole: Any = replicated(self.mesh)
        state = State(tables=[layout.placements() for layout in self.layouts], dense=whole)
        seed = split if self.has_seed_by_device else whole
        inputs = Inputs(whole, self._argument_shardings(), split, whole, whole, whole, whole, seed)
        gathered = Gathered(whole, None, whole)  # type: ignore[arg-type]
        return jax.jit(
            self._step,
            in_shardings=(state, inputs, gathered),
            out_shardings=(state, whole, gathered),
            donate_argnums=0,
        )

    def _argument_shardings(self) -> list[NamedSharding]:
        return [
            sharded(self.mesh) if is_split(shape, self.mesh) else replicated(self.mesh)
            for shape in self.tower.argument_shapes
        ]

    def _step(
        self, state: State, inputs: Inputs, held: Gathered
    ) -> tuple[State, Outputs, Gathered]:
        weights = {position: arrays["weight"] for position, arrays in state.dense.items()}
        per_id, per_id_vjp = jax.vjp(functools.partial(self._per_sample_weights, inputs), weights)
        looked_up, dist_input, pooled = {}, {}, {}
        for n, (collection, router, samples) in enumerate(self.lookups):
            ids, arrays = _with_weights(inputs.ids[n], per_id.get(n, {})), state.tables[collection]
            looked_up[n], dist_input[n], pooled[n] = router.forward(arrays, ids, samples)

        with matmul_precision(self.matmul_precision):
            tower = functools.partial(self._tower, inputs)
            if not weights and not any(plan.stacks for plan in self.table_updates):
                return state, tower(weights, looked_up)[1], Gathered({}, [])
            backward = jax.grad(tower, argnums=(0, 1), has_aux=True)
            (gradients, lookup_gradients), outputs = backward(weights, looked_up)

        per_id_grads = {
            n: router.per_sample_weight_grads(state.tables[at], dist_input[n], lookup_gradients[n])
            for n, (at, router, _) in enumerate(self.lookups)
            if n in per_id
        }
        if per_id:
            gradients = jax.tree.map(jnp.add, gradients, per_id_vjp(per_id_grads)[0])
        if held.dense:
            gradients = jax.tree.map(jnp.add, gradients, held.dense)
        learning, vectors = sorted(self.tower.gradient_sources[1]), self._vectors(inputs, weights)
        learned = [Learned(dist_input[n], lookup_gradients[n], vectors.get(n)) for n in learning]
        if self.earlier is None:
            return state, outputs, Gathered(gradients, learned)

        learners = (*self.earlier, *(self.lookups[n] for n in learning))
        learned = held.learned + learned if self.delayed is None else learned
        for norm, own in zip(self.norms, inputs.norms, strict=True):
            queries = [lookup.router.query for lookup in learners]
            total, gradients, learned = clip(norm, own, queries, gradients, learned)
            outputs.norms.append(total)

        # After a bad index in the tower the step raises, so nothing may change.
        table_settings, dense_settings = jax.tree.map(
            lambda rows: rows.at[:, _SWITCHES].multiply(outputs.indices_in_range),
            (inputs.table_settings, inputs.dense_settings),
        )
        results = [*pooled.items(), *per_id_grads.items()]
        readers = [(self.lookups[n].collection, result) for n, result in results]
        if self.delayed is None:
            update = TableUpdate(self.layouts, self.table_updates, learners)
            unapplied = Gathered({}, [])
            tables = update.trace(state.tables, learned, table_settings, readers)
        else:
            unapplied = Gathered({}, learned, table_settings)
            tables = self.delayed.trace(state.tables, held.learned, held.table_settings, readers)
        dense = {
            at: step_dense(formula, state.dense[at], gradients[at], dense_settings[row])
            for row, (at, formula) in enumerate(self.dense_formulas)
        }
        return State(tables, dense), outputs, unapplied

    def _tower(
        self, inputs: Inputs, weights: _Dense, looked_up: _Dense
    ) -> tuple[jax.Array, Outputs]:
        state = [value for _, value in sorted((inputs.fixed | weights).items())]
        externals = dict(inputs.externals)
        for name, (number, read) in self.tower.rows.items():
            size, *_ = self.graph.external_shapes.get(name, [0])
            rows = looked_up[number]
            if read is not None:  # what follows the feature's rows is masked by the graph
                spacious = jnp.pad(rows, ((0, size), (0, 0)))
                rows = jax.lax.dynamic_slice_in_dim(spacious, externals[start_name(name)], size)
            externals[name] = rows[:size]  # a batch's padding ends here
        key = key_of(inputs.seed[0] if self.has_seed_by_device else inputs.seed)
        values, in_range = self.graph([*state, *inputs.arguments, None], externals, key)
        buffers = {position: values[at] for position, at in self.tower.changed_buffers.items()}
        results = values[: self.tower.num_results]
        loss = results[0].sum() / self.batches_per_step if results else jnp.zeros(())
        return loss, Outputs(results, buffers, in_range, [])

    def _vectors(self, inputs: Inputs, weights: _Dense) -> dict[int, jax.Array]:
        """For each position-weighted lookup, the vector that its packed weights index."""
        state = inputs.fixed | weights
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
