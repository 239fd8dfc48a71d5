"""Steps dense parameters inside the compiled program, with state that stays torch's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from tpurec.embeddings.formulas import Settings, apply_formula
from tpurec.optim.fused import FusedTableOptimizer
from tpurec.optim.rules import (
    FBGEMM_DEFAULTS,
    Rule,
    UnsupportedOptimizerError,
    check_supported,
    count_step,
    next_rule,
    start_counting,
)
from tpurec.planners.tables import OPTIMIZER_STATE, Slot


def plain_optimizers(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """The torch optimizers inside TorchRec's wrappers."""
    if type(optimizer) is CombinedOptimizer:
        for _, inner in optimizer.optimizers:
            yield from plain_optimizers(inner)
    elif type(optimizer) in (KeyedOptimizerWrapper, WarmupOptimizer):
        yield from plain_optimizers(optimizer._optimizer)
    elif optimizer is not None and type(optimizer) not in (
        FusedTableOptimizer,
        EmptyFusedOptimizer,
    ):
        check_supported(type(optimizer))
        if type(optimizer) in FBGEMM_DEFAULTS or optimizer._optimizer_step_pre_hooks:
            raise UnsupportedOptimizerError(
                f"This {type(optimizer).__name__} has a step pre-hook, which would see no "
                "gradients in a compiled step, or it works only in backward. Pass a plain torch "
                "optimizer."
            )
        yield optimizer


@dataclass(frozen=True)
class DenseUpdate:
    """The next step of one dense parameter. Nothing changes before `commit`."""

    parameter: torch.Tensor
    optimizer: torch.optim.Optimizer
    rule: Rule
    slots: dict[Slot, torch.Tensor]

    @classmethod
    def prepare(cls, parameter: torch.Tensor, optimizer: Any, group: Any) -> "DenseUpdate":
        state = optimizer.state.get(parameter, {})
        rule = next_rule(type(optimizer), group, state)
        slots = {}
        for slot, key in rule.state_keys.items():
            slots[slot] = state.get(key)
            if slots[slot] is None:
                per_row = OPTIMIZER_STATE[rule.formula][slot] == "row"
                shape = (parameter.shape[0], 1) if per_row else parameter.shape
                initial = rule.initial_second if slot == "second" else 0.0
                slots[slot] = torch.full(shape, initial, dtype=parameter.dtype)
        return cls(parameter, optimizer, rule, slots)

    @property
    def settings(self) -> Settings:
        return self.rule.settings._replace(width=(1, *self.parameter.shape)[-1])

    @property
    def tensors(self) -> dict[Slot, torch.Tensor]:
        return {"weight": self.parameter, **self.slots}

    def commit(self) -> None:
        if self.slots:
            state = self.optimizer.state[self.parameter]
            if "second" in self.slots:  # torch's SGD keeps no count
                start_counting(state)
                count_step(state)
            state.update({key: self.slots[slot] for slot, key in self.rule.state_keys.items()})


def step_dense(
    formula: str, arrays: dict[Slot, jax.Array], gradient: jax.Array, settings: Settings
) -> dict[Slot, jax.Array]:
    """`arrays` are a parameter and its state. An inactive step leaves them as they are."""
    wide = {slot: array.astype(jnp.float32) for slot, array in arrays.items()}
    w, m, v = apply_formula(
        formula, wide["weight"], gradient, wide.get("first"), wide.get("second"), settings
    )
    stepped = {"weight": w, "first": m, "second": v}
    return {
        slot: jnp.where(settings.active > 0, stepped[slot].astype(array.dtype), array)
        for slot, array in arrays.items()
    }
