"""Lookup, tower, backward and all updates, traced into one XLA program."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpurec.dense.optimizers import step_dense
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.layout import Layout, UpdatePlan
from tpurec.embeddings.mesh import replicated, sharded
from tpurec.embeddings.routing import ByStack, Router
from tpurec.step.sites import FIXED_GAINS
from tpurec.step.tower import Tower, result_name

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}
_SWITCHES = [Settings._fields.index(name) for name in ("active", "every_row")]


class Lookup(NamedTuple):
    """A site's static side. `collection` indexes the program's layouts."""

    collection: int
    router: Router
    size: int
    samples: int


class State(NamedTuple):
    """What a step consumes and returns: each collection's stacks, and trained dense parameters."""

    tables: list[list[Arrays]]
    dense: dict[int, Arrays]


class Inputs(NamedTuple):
    """`fixed` is the rest of the tower's state. The settings are rows of `Settings`."""

    fixed: dict[int, Any]
    arguments: list[Any]
    ids: list[ByStack]
    externals: dict[str, Any]
    table_settings: list[ByStack]
    dense_settings: Any


class Outputs(NamedTuple):
    results: list[jax.Array]
    buffers: dict[int, jax.Array]
    indices_in_range: jax.Array


@dataclass(frozen=True)
class Program:
    """Everything that decides the compiled code, apart from the shapes of `State` and `Inputs`."""

    tower: Tower
    mesh: Mesh
    layouts: tuple[Layout, ...]
    lookups: tuple[Lookup, ...]
    table_updates: tuple[UpdatePlan, ...]
    dense_formulas: tuple[tuple[int, str], ...]
    matmul_precision: str

    def jit(self) -> Any:
        split: Any = sharded(self.mesh)
        whole: Any = replicated(self.mesh)
        state = State(tables=split, dense=whole)
        inputs = Inputs(whole, self._argument_shardings(), split, whole, whole, whole)
        return jax.jit(
            self._step, in_shardings=(state, inputs), out_shardings=(state, whole), donate_argnums=0
        )

    def _argument_shardings(self) -> list[Any]:
        """Split by sample where the devices get equal shares; XLA slices the others itself."""
        sizes = {lookup.size for lookup in self.lookups if lookup.size % self.mesh.size == 0}
        return [
            sharded(self.mesh) if shape and shape[0] in sizes else replicated(self.mesh)
            for shape in self.tower.argument_shapes
        ]

    def _step(self, state: State, inputs: Inputs) -> tuple[State, Outputs]:
        weights = {position: arrays["weight"] for position, arrays in state.dense.items()}
        gains, gains_vjp = jax.vjp(functools.partial(self._position_gains, inputs), weights)
        delivered, pooled, looked_up = [], [], {}
        for number, lookup in enumerate(self.lookups):
            router, ids = lookup.router, _with_gains(inputs.ids[number], gains.get(number, {}))
            delivered.append(router.deliver(ids))
            pooled.append(
                router.lookup(state.tables[lookup.collection], delivered[-1], lookup.samples)
            )
            looked_up[number] = router.assemble(pooled[-1], lookup.samples)

        with jax.default_matmul_precision(_PRECISIONS[self.matmul_precision]):
            tower = functools.partial(self._tower, inputs)
            if not weights and not any(plan.stacks for plan in self.table_updates):
                return state, tower(weights, looked_up)[1]
            backward = jax.grad(tower, argnums=(0, 1), has_aux=True)
            (gradients, lookup_gradients), outputs = backward(weights, looked_up)

        by_stack = [self.lookups[n].router.split(lookup_gradients[n]) for n in looked_up]
        gain_gradients = {
            n: self.lookups[n].router.gain_gradients(
                state.tables[self.lookups[n].collection], delivered[n], by_stack[n]
            )
            for n in gains
        }
        if gains:
            gradients = jax.tree.map(jnp.add, gradients, gains_vjp(gain_gradients)[0])

        # After a bad index in the tower the step raises, so nothing may change.
        table_settings, dense_settings = jax.tree.map(
            lambda rows: rows.at[:, _SWITCHES].multiply(outputs.indices_in_range),
            (inputs.table_settings, inputs.dense_settings),
        )
        tables = []
        for index, (layout, plan) in enumerate(zip(self.layouts, self.table_updates, strict=True)):
            own = [n for n, lookup in enumerate(self.lookups) if lookup.collection == index]
            readers = [pooled[n] for n in own] + [gain_gradients[n] for n in own if n in gains]
            learning = [
                (delivered[n], by_stack[n]) for n in own if n in self.tower.gradient_sources[1]
            ]
            tables.append(
                layout.trace_update(
                    plan, state.tables[index], learning, table_settings[index], readers
                )
            )
        dense = {
            position: step_dense(
                formula, state.dense[position], gradients[position], Settings(*dense_settings[row])
            )
            for row, (position, formula) in enumerate(self.dense_formulas)
        }
        return State(tables, dense), outputs

    def _tower(self, inputs: Inputs, weights: Any, looked_up: Any) -> tuple[jax.Array, Outputs]:
        state = [value for _, value in sorted((inputs.fixed | weights).items())]
        # Padding ends here, so it reaches no loss, norm or metric.
        rows = {
            result_name(n): looked_up[n][: lookup.size] for n, lookup in enumerate(self.lookups)
        }
        values, in_range = self.tower.graph(
            [*state, *inputs.arguments, None], inputs.externals | rows
        )
        buffers = {position: values[at] for position, at in self.tower.changed_buffers.items()}
        results = values[: self.tower.num_results]
        return results[0].sum() if results else jnp.zeros(()), Outputs(results, buffers, in_range)

    def _position_gains(self, inputs: Inputs, weights: Any) -> dict[int, ByStack]:
        """For position-weighted lookups, the packed gains are indices into the learned weights."""
        state, gains = inputs.fixed | weights, {}
        for number, positions in self.tower.position_weights.items():
            vector = jnp.concatenate([jnp.array(FIXED_GAINS), *(state[at] for at in positions)])
            gains[number] = {
                stack: vector[buffers.entries.gains.astype(jnp.int32)]
                for stack, buffers in inputs.ids[number].items()
            }
        return gains


def _with_gains(ids: ByStack, gains: ByStack) -> ByStack:
    return ids | {
        stack: ids[stack]._replace(entries=ids[stack].entries._replace(gains=values))
        for stack, values in gains.items()
    }
