"""Our optimizers, as the function of one row that a SparseCore's backward call takes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tpurec.embeddings.optimizers import FORMULAS, Settings, effective_gradient
from tpurec.planners.spec.tables import OPTIMIZER_STATE

RowStep = Callable[..., tuple[jax.Array, ...]]


def row_step(optimizer: str) -> RowStep:
    """`step(gradient, weight, *state, *settings)`, which returns the next weight and state.

    All are [1, width], except state with one value a row, which is [1]. The compiler widens the
    first axis by rewriting shapes, and can follow broadcasts and reductions but no reshape.
    """
    formula, extents = FORMULAS[optimizer], OPTIMIZER_STATE[optimizer]

    def step(gradient: jax.Array, weight: jax.Array, *rest: jax.Array) -> tuple[jax.Array, ...]:
        def widen(values: jax.Array) -> jax.Array:
            return jax.lax.broadcast_in_dim(values, weight.shape, range(values.ndim))

        state: dict[str, jax.Array] = dict(zip(extents, map(widen, rest), strict=False))
        settings = Settings(*rest[len(extents) :])
        gradient = effective_gradient(weight, gradient, settings)
        operands = (weight, gradient, state.get("momentum1"), state.get("momentum2"))
        terms = formula.terms(*operands, settings)[: formula.num_terms]
        w, m, v = formula.step(*operands, [widen(term.sum(1)) for term in terms], settings)
        old, new = state | {"weight": weight}, {"weight": w, "momentum1": m, "momentum2": v}
        kept = {slot: jnp.where(settings.active > 0, new[slot], old[slot]) for slot in old}
        narrowed = (kept[slot].max(1) if extents[slot] == "row" else kept[slot] for slot in extents)
        return kept["weight"], *narrowed

    return step
