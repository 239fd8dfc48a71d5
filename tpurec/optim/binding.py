"""Keeps a table's optimizer state on its shards, and handles to it in `optimizer.state`."""

import warnings
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jax.sharding import Mesh

from tpurec.compat.interrupts import uninterrupted
from tpurec.compat.optimizers import is_marked_stepped, mark_stepped
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.model_plan import ModelPlan
from tpurec.embeddings.optimizers import Settings
from tpurec.optim import rules
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot, Table
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter
from tpurec.tensors.stored import StateRows, StoredRows

KEPT, RESUMED = "_tpurec_kept", "_tpurec_resumed"
"""Marks on a fused optimizer: checkpoints hold its state, and a trainer has loaded its table."""


@dataclass(frozen=True)
class Binding:
    """A table with the optimizer, and the group in it, that trains it."""

    parameter: TableParameter
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    fused: bool

    def rule(self) -> rules.Rule:
        state = self.optimizer.state.get(self.parameter, {})
        rule = rules.next_rule(type(self.optimizer), self.group, state)
        if rule.formula not in OPTIMIZER_STATE:
            raise rules.UnsupportedOptimizerError(
                f"A sharded table has no room for the third moment that {rule.formula} keeps. Turn "
                f"that option off for table {self.parameter.table!r}, in a group of its own."
            )
        return rule

    @property
    def is_on_shards(self) -> bool:
        """Whether the table has the slots of this optimizer. One that has stepped it has."""
        if is_marked_stepped(self.optimizer):
            return True
        return self.parameter.store.tables[self.parameter.table].optimizer == self.rule().formula

    def prepare(self) -> Settings:
        """Put the optimizer's state on the shards, and return the settings of its next step."""
        rule, parameter = self.rule(), self.parameter
        is_half = parameter.dtype != torch.float32
        state = {}
        if self.fused or rule.state_keys or is_half:  # as in torch, plain SGD has no state
            state = self.optimizer.state[parameter]
            rules.start_counting(state)
        if not self._has_adopted(rule, state):
            self._adopt_state(rule, state)
        return rule.settings._replace(
            width=parameter.shape[1],
            every_row=not self.fused and rule.moves_rows_without_gradient,
            rounding_seed=rounding_seed(parameter.table, self.group, state) if is_half else 0,
        )

    def check_resumed(self) -> None:
        """Warn at the first update after a trainer has loaded the table without this state."""
        if vars(self.optimizer).pop(RESUMED, False):
            self.warn_unless_kept()

    def warn_unless_kept(self) -> None:
        has_state = self.rule().state_keys or self.parameter.dtype != torch.float32
        if has_state and KEPT not in vars(self.optimizer):
            warnings.warn(
                "The trainer saves and loads fused tables without their optimizer state, so a run "
                "does not resume exactly. Call tpurec.keep_fused_state(model, optimizer) on the "
                "optimizer that the trainer saves.",
                stacklevel=2,
            )

    def commit(self) -> None:
        """Record that the step was taken."""
        if "step" in (state := self.optimizer.state.get(self.parameter, {})):
            rules.count_step(state)
        mark_stepped(self.optimizer)
        torch.autograd.graph.increment_version(self.parameter)

    def _has_adopted(self, rule: rules.Rule, state: dict[str, torch.Tensor]) -> bool:
        store, table = self.parameter.store, self.parameter.table
        return store.tables[table].optimizer == rule.formula and all(
            self._is_handle(state.get(key), slot) for slot, key in rule.state_keys.items()
        )

    def _is_handle(self, held: object, slot: Slot) -> bool:
        owners = self.parameter.slot_owners
        return slot in owners and getattr(held, "source", False) is owners[slot]()

    @uninterrupted()
    def _adopt_state(self, rule: rules.Rule, state: dict[str, torch.Tensor]) -> None:
        """Move `state` to the shards, and leave handles to it in its place."""
        store, table = self.parameter.store, self.parameter.table
        owners = self.parameter.slot_owners

        def give_up(slot: Slot) -> None:
            owner = owners.pop(slot)() if slot in owners else None
            if owner is not None:
                owner.move_to_host()

        if store.tables[table].optimizer != rule.formula:
            for slot in list(owners):
                give_up(slot)
            store.set_optimizer(table, rule.formula)
        for slot, key in rule.state_keys.items():
            held = state.get(key)
            if self._is_handle(held, slot):
                continue
            give_up(slot)
            rows = StoredRows(store, table, slot)
            if held is None or held.is_meta:
                initial = rule.initial_momentum2 if slot == "momentum2" else 0.0
                store.fill(table, slot, Fill(initial))
            elif held.shape != rows.shape:
                raise ValueError(
                    f"The optimizer's {key!r} for table {table!r} has shape {tuple(held.shape)}, "
                    f"not {rows.shape}. Load state that was saved for this table and optimizer."
                )
            elif type(held) is torch.Tensor and (held == (first := held[0, 0].item())).all():
                store.fill(table, slot, Fill(first))  # a new optimizer's, which allocates nothing
            else:
                rows.copy_from(held.source if isinstance(held, TableTensor) else held)
            source = StateRows(rows)
            state[key], owners[slot] = TableTensor(source), weakref.ref(source)


def rounding_seed(table: str, group: dict[str, Any], state: dict[str, Any]) -> int:
    """For the next step of a half-precision table."""
    if not group.get("stochastic_rounding", True):
        return 0
    return 1 + zlib.crc32(f"{table} {rules.steps_taken(state)}".encode()) % (2**24 - 1)


def check_state_fits(bindings: Iterable[Binding]) -> None:
    """Refuse optimizers that are new to their tables and too large, before any table changes."""
    new: dict[tuple[ModelPlan, Mesh], dict[Table, str]] = defaultdict(dict)
    for binding in bindings:
        store, formula = binding.parameter.store, binding.rule().formula
        if (table := store.tables[binding.parameter.table]).optimizer != formula:
            new[store.model_plan, store.mesh][table] = formula
    for (model_plan, mesh), optimizers in new.items():
        model_plan.check_optimizers(optimizers, mesh)
