"""Lookup, tower, backward and all updates, traced into one XLA program."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpurec.dense.graph import Graph
from tpurec.dense.optimizers import Slots, step_dense
from tpurec.dense.precision import matmul_precision
from tpurec.dense.randomness import key_of
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import replicated, sharded
from tpurec.step.clipping import Learned, Norm, NormInputs, clip
from tpurec.step.sites import FIXED_GAINS
from tpurec.step.table_update import Lookup, TableUpdate
from tpurec.step.tower import Tower

_SWITCHES = [Settings._fields.index(name) for name in ("active", "every_row")]


class State(NamedTuple):
    """What a step consumes and returns: each collection's stacks, and trained dense parameters."""

    tables: list[list[Arrays]]
    dense: dict[int, Slots]


class Inputs(NamedTuple):
    """`fixed` is the rest of the tower's state. The settings are rows of `Settings`."""

    fixed: dict[int, Any]
    arguments: list[Any]
    ids: list[ByStack]
    externals: dict[str, Any]
    table_settings: list[ByStack]
    dense_settings: Any
    norms: list[NormInputs]
    seed: Any


class Gathered(NamedTuple):
    """Gradients that have not been applied yet."""

    dense: dict[int, Any]
    learned: list[Learned]
    table_settings: Any = ()  # of a delayed update


class Outputs(NamedTuple):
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

    def jit(self) -> Any:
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

    def _argument_shardings(self) -> list[Any]:
        return [
            sharded(self.mesh) if is_split(shape, self.mesh) else replicated(self.mesh)
            for shape in self.tower.argument_shapes
        ]

    def _step(
        self, state: State, inputs: Inputs, held: Gathered
    ) -> tuple[State, Outputs, Gathered]:
        weights = {position: arrays["weight"] for position, arrays in state.dense.items()}
        per_sample_weights, gains_vjp = jax.vjp(
            functools.partial(self._position_gains, inputs), weights
        )
        dist_input, pooled, looked_up = [], [], {}
        for number, lookup in enumerate(self.lookups):
            router, ids = (
                lookup.router,
                _with_gains(inputs.ids[number], per_sample_weights.get(number, {})),
            )
            dist_input.append(router.input_dist(ids))
            pooled.append(
                router.lookup(state.tables[lookup.collection], dist_input[-1], lookup.samples)
            )
            looked_up[number] = router.assemble(pooled[-1], lookup.samples)

        with matmul_precision(self.matmul_precision):
            tower = functools.partial(self._tower, inputs)
            if not weights and not any(plan.stacks for plan in self.table_updates):
                return state, tower(weights, looked_up)[1], Gathered({}, [])
            backward = jax.grad(tower, argnums=(0, 1), has_aux=True)
            (gradients, lookup_gradients), outputs = backward(weights, looked_up)

        per_sample_weight_grads = {
            n: self.lookups[n].router.per_sample_weight_grads(
                state.tables[self.lookups[n].collection],
                dist_input[n],
                self.lookups[n].router.split(lookup_gradients[n]),
            )
            for n in per_sample_weights
        }
        if per_sample_weights:
            gradients = jax.tree.map(jnp.add, gradients, gains_vjp(per_sample_weight_grads)[0])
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
        results = [*enumerate(pooled), *per_sample_weight_grads.items()]
        readers = [(self.lookups[n].collection, result) for n, result in results]
        if self.delayed is None:
            update, unapplied = (
                TableUpdate(self.layouts, self.table_updates, learners),
                Gathered({}, []),
            )
            tables = update.trace(state.tables, learned, table_settings, readers)
        else:
            unapplied = Gathered({}, learned, table_settings)
            tables = self.delayed.trace(state.tables, held.learned, held.table_settings, readers)
        dense = {
            at: step_dense(formula, state.dense[at], gradients[at], dense_settings[row])
            for row, (at, formula) in enumerate(self.dense_formulas)
        }
        return State(tables, dense), outputs, unapplied

    def _tower(self, inputs: Inputs, weights: Any, looked_up: Any) -> tuple[jax.Array, Outputs]:
        state = [value for _, value in sorted((inputs.fixed | weights).items())]
        externals = dict(inputs.externals)
        for name, (number, read) in self.tower.rows.items():
            size, *_ = self.graph.external_shapes.get(name, [0])
            rows = looked_up[number]
            if read is not None:  # what follows the read's own rows is masked by the graph
                spacious = jnp.pad(rows, ((0, size), (0, 0)))
                rows = jax.lax.dynamic_slice_in_dim(spacious, externals[start_name(name)], size)
            externals[name] = rows[:size]  # a batch's padding ends here
        key = key_of(inputs.seed[0] if self.has_seed_by_device else inputs.seed)
        values, in_range = self.graph([*state, *inputs.arguments, None], externals, key)
        buffers = {position: values[at] for position, at in self.tower.changed_buffers.items()}
        results = values[: self.tower.num_results]
        loss = results[0].sum() / self.batches_per_step if results else jnp.zeros(())
        return loss, Outputs(results, buffers, in_range, [])

    def _vectors(self, inputs: Inputs, weights: Any) -> dict[int, jax.Array]:
        """For each position-weighted lookup, the weights that its packed gains are indices into."""
        state = inputs.fixed | weights
        return {
            number: jnp.concatenate([jnp.array(FIXED_GAINS), *(state[at] for at in positions)])
            for number, positions in self.tower.position_weights.items()
        }

    def _position_gains(self, inputs: Inputs, weights: Any) -> dict[int, ByStack]:
        per_sample_weights = {}
        for number, vector in self._vectors(inputs, weights).items():
            per_sample_weights[number] = {
                stack: vector[buffers.entries.per_sample_weights.astype(jnp.int32)]
                for stack, buffers in inputs.ids[number].items()
            }
        return per_sample_weights


def is_split(shape: Any, mesh: Mesh) -> bool:
    """Arguments are split by sample where the devices get equal shares; XLA slices the others."""
    return bool(shape) and shape[0] % mesh.size == 0


def start_name(rows: str) -> str:
    """The external value that tells where a read's rows start in its lookup's result."""
    return f"start of {rows}"


def _with_gains(ids: ByStack, per_sample_weights: ByStack) -> ByStack:
    return ids | {
        stack: ids[stack]._replace(entries=ids[stack].entries._replace(per_sample_weights=values))
        for stack, values in per_sample_weights.items()
    }
