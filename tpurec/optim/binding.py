"""Keeps a table's optimizer state on its shards, and handles to it in `optimizer.state`."""

import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from tpurec.embeddings.fills import Fill
from tpurec.embeddings.optimizers import Settings
from tpurec.optim.rules import (
    Rule,
    UnsupportedOptimizerError,
    count_step,
    next_rule,
    start_counting,
    steps_taken,
)
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter
from tpurec.tensors.sources import Source, gathering
from tpurec.tensors.stored import StoredRows


class _StateRows(Source):
    """One slot of a table's state. If another optimizer takes the slot, this keeps its values."""

    def __init__(self, rows: StoredRows) -> None:
        super().__init__(rows.shape, rows.dtype)
        self._held: StoredRows | torch.Tensor = rows

    def move_to_host(self) -> None:
        with gathering():
            self._held = self.read()

    def read(self) -> torch.Tensor:
        return self._held.read() if isinstance(self._held, Source) else self._held

    def write(self, values: torch.Tensor) -> None:
        if isinstance(self._held, Source):
            self._held.write(values)
        else:
            self._held = values

    def shortcut(self, op: Any, *args: Any, **kwargs: Any) -> Source | torch.Tensor | None:
        if not isinstance(self._held, Source) or op.is_view:  # a view must follow a later move
            return None
        result = self._held.shortcut(op, *args, **kwargs)
        return self if result is self._held else result


@dataclass(frozen=True)
class Binding:
    """A table with the optimizer, and the group in it, that trains it."""

    parameter: TableParameter
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    fused: bool

    def rule(self) -> Rule:
        state = self.optimizer.state.get(self.parameter, {})
        rule = next_rule(type(self.optimizer), self.group, state)
        if rule.formula not in OPTIMIZER_STATE:
            raise UnsupportedOptimizerError(
                f"A sharded table has no room for the third moment that {rule.formula} keeps. Turn "
                f"that option off for table {self.parameter.table!r}, in a group of its own."
            )
        return rule

    @property
    def is_on_shards(self) -> bool:
        """Whether the table has the slots of this optimizer. One that has stepped it has."""
        if getattr(self.optimizer, "_opt_called", False):
            return True
        return self.parameter.store.tables[self.parameter.table].optimizer == self.rule().formula

    def prepare(self) -> Settings:
        """Put the optimizer's state on the shards, and return the settings of its next step."""
        rule, parameter = self.rule(), self.parameter
        is_half = parameter.dtype != torch.float32
        state = {}
        if self.fused or rule.state_keys or is_half:  # as in torch, plain SGD has no state
            state = self.optimizer.state[parameter]
            start_counting(state)
        self._adopt_state(rule, state)
        seed = 0
        if is_half and self.group.get("stochastic_rounding", True):
            seed = 1 + zlib.crc32(f"{parameter.table} {steps_taken(state)}".encode()) % (2**24 - 1)
        return rule.settings._replace(
            width=parameter.shape[1],
            every_row=not self.fused and rule.moves_rows_without_gradient,
            rounding_seed=seed,
        )

    def commit(self) -> None:
        """Record that the step was taken."""
        if "step" in self.optimizer.state.get(self.parameter, {}):
            count_step(self.optimizer.state[self.parameter])
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # read by schedulers
        torch.autograd.graph.increment_version(self.parameter)

    def _adopt_state(self, rule: Rule, state: dict[str, Any]) -> None:
        store, table = self.parameter.store, self.parameter.table
        owners: dict[Slot, weakref.ref[_StateRows]] = vars(self.parameter).setdefault("_slots", {})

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
            if slot in owners and getattr(held, "source", False) is owners[slot]():
                continue
            give_up(slot)
            rows = StoredRows(store, table, slot)
            if held is None or held.is_meta:
                store.fill(
                    table, slot, Fill(rule.initial_momentum2 if slot == "momentum2" else 0.0)
                )
            elif held.shape != rows.shape:
                raise ValueError(
                    f"The optimizer's {key!r} for table {table!r} has shape {tuple(held.shape)}, "
                    f"not {rows.shape}. Load state that was saved for this table and optimizer."
                )
            elif type(held) is torch.Tensor and (held == (first := held[0, 0].item())).all():
                store.fill(table, slot, Fill(first))  # a new optimizer's, which allocates nothing
            else:
                rows.copy_from(held.source if isinstance(held, TableTensor) else held)
            source = _StateRows(rows)
            state[key], owners[slot] = TableTensor(source), weakref.ref(source)
