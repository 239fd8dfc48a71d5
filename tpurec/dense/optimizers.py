"""Steps dense parameters inside the compiled program, with state that stays torch's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

from tpurec.embeddings.optimizers import Settings, apply_formula, effective_gradient
from tpurec.optim.rules import Rule
from tpurec.planners.spec.tables import OPTIMIZER_STATE

Slots = dict[str, Any]


def dense_state(parameter: torch.Tensor, state: dict[str, Any], rule: Rule) -> Slots:
    """The parameter's state by slot. What `state` lacks is made as the optimizer would make it."""
    slots = {}
    for slot, key in rule.state_keys.items():
        slots[slot] = state.get(key)
        if slots[slot] is None:
            per_row = OPTIMIZER_STATE.get(rule.formula, {}).get(slot) == "row"
            shape = (parameter.shape[0], 1) if per_row else parameter.shape
            initial = rule.initial_momentum2 if slot == "momentum2" else 0.0
            slots[slot] = torch.full(shape, initial, dtype=parameter.dtype, device=parameter.device)
    return slots


@functools.partial(jax.jit, static_argnums=0)  # traced once for each shape
def step_dense(formula: str, arrays: Slots, gradient: jax.Array, row: jax.Array) -> Slots:
    """`arrays` are a parameter and its state. An inactive step leaves them as they are."""
    settings = Settings(*row)
    wide = {slot: array.astype(jnp.float32) for slot, array in arrays.items()}
    if formula in _WITH_THIRD_SLOT:
        gradient = effective_gradient(wide["weight"], gradient, settings)
        stepped = _WITH_THIRD_SLOT[formula](wide, gradient, settings)
    else:
        w, m, v = apply_formula(
            formula,
            wide["weight"],
            gradient,
            wide.get("momentum1"),
            wide.get("momentum2"),
            settings,
        )
        stepped = {"weight": w, "momentum1": m, "momentum2": v}
    return {
        slot: jnp.where(settings.active > 0, stepped[slot].astype(array.dtype), array)
        for slot, array in arrays.items()
    }


def _amsgrad(old: Slots, g: jax.Array, s: Settings) -> Slots:
    m = s.m_keep * old["momentum1"] + s.m_gain * g
    v = s.v_keep * old["momentum2"] + s.v_gain * g * g
    peak = jnp.maximum(old["momentum3"], v)
    update = m / s.m_correction / (jnp.sqrt(peak / s.v_correction) + s.eps)
    w = old["weight"] - s.lr * (update + s.decay * old["weight"])
    return {"weight": w, "momentum1": m, "momentum2": v, "momentum3": peak}


def _centered_rmsprop(old: Slots, g: jax.Array, s: Settings) -> Slots:
    v = s.v_keep * old["momentum2"] + s.v_gain * g * g
    mean = s.v_keep * old["momentum3"] + s.v_gain * g
    m = s.m_keep * old.get("momentum1", 0) + g / (jnp.sqrt(v - mean * mean) + s.eps)
    return {"weight": old["weight"] - s.lr * m, "momentum1": m, "momentum2": v, "momentum3": mean}


_WITH_THIRD_SLOT = {"amsgrad": _amsgrad, "centered_rmsprop": _centered_rmsprop}
"""Formulas that keep more state than a table has room for."""
