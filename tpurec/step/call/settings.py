"""The learning rates and other settings of all that a step trains, read once for each kind."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from tpurec.compat.fields import dict_version, shares_memory
from tpurec.embeddings.optimizers import Settings
from tpurec.optim import rules
from tpurec.optim.binding import rounding_seed

_SEED, _WIDTH = map(Settings._fields.index, ("rounding_seed", "width"))


class Member(NamedTuple):
    """A parameter or a table that trains, with the optimizer and the group that hold it.

    `table` is a table's name, and `max_value` the limit that a wrapper puts on the gradient.
    """

    parameter: torch.Tensor
    optimizer: Optimizer
    group: dict[str, Any]
    table: str | None = None
    fused: bool = False
    max_value: float = math.inf

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.parameter, {})

    def rule(self) -> rules.Rule:
        return rules.next_rule(type(self.optimizer), self.group, self.state)


class StepSettings(NamedTuple):
    """`rows` has one for each member, and a last that is inactive.

    `pattern` is equal in steps for which the same members have equal rows and move every row.
    """

    rows: np.ndarray
    pattern: Hashable


class StepCounts:
    """The members' counts of steps. Their tensors are moved onto one array, to count at once."""

    def __init__(self, states: Sequence[dict[str, Any]]) -> None:
        counting = [state for state in states if "step" in state]
        self.tensors = [state["step"] for state in counting if _can_move(state["step"])]
        self._others = [state for state in counting if not _can_move(state["step"])]
        self.array = np.array([float(count) for count in self.tensors], np.float32)
        with torch.inference_mode(False):
            for at, tensor in enumerate(self.tensors):
                tensor.data = torch.from_numpy(self.array[at, ...])

    def count(self) -> None:
        self.array += 1
        for state in self._others:
            state["step"] += 1

    def take_back(self) -> None:
        for tensor in self.tensors:  # which a later step may have moved onto its own array
            tensor -= 1
        for state in self._others:
            state["step"] -= 1

    def differences(self) -> bytes:
        """Equal for as long as all have been counted together."""
        counts = self.array
        if self._others:
            counts = np.append(counts, [float(state["step"]) for state in self._others])
        return (counts - counts[:1]).tobytes()


def _can_move(count: object) -> bool:
    return isinstance(count, torch.Tensor) and count.is_cpu and not shares_memory(count)


class SettingsReader:
    """Members whose options and counts are equal are of one kind, and share one reading."""

    def __init__(self, members: Sequence[Member], counts: StepCounts) -> None:
        self._members, self._counts = members, counts
        self._groups = list({id(member.group): member.group for member in members}.values())
        self._formulas = [member.rule().formula for member in members]
        self._widths = np.array([*((1, *member.parameter.shape)[-1] for member in members), 1])
        self._half = [
            (at, member)
            for at, member in enumerate(members)
            if member.table and member.parameter.dtype != torch.float32
        ]
        self._sorted_at: list[int] | None = None
        self._differences: bytes | None = None
        self._constant: StepSettings | None = None

    def read(self) -> StepSettings | None:
        """None if an option has changed a member's formula, which needs other state."""
        versions = list(map(dict_version, self._groups))
        if self._differences != (differences := self._counts.differences()):
            self._sort_by_steps()
            self._differences, self._sorted_at = differences, None
        if versions != self._sorted_at:
            self._sort_by_options(versions)
        elif self._constant is not None:
            return self._constant
        by_kind, is_constant = [], not self._half
        for at in self._first_of_kind:
            member = self._members[at]
            if (rule := member.rule()).formula != self._formulas[at]:
                return None
            is_constant &= rule.is_constant and rules.fixed_options(member.group) is not None
            is_ordinary_table = bool(member.table) and not member.fused
            by_kind.append(
                rule.settings._replace(
                    every_row=is_ordinary_table and rule.moves_rows_without_gradient,
                    max_gradient=min(rule.settings.max_gradient, member.max_value),
                )
            )
        rows = np.array([*by_kind, Settings()], np.float32)[self._kinds]
        rows[:, _WIDTH] = self._widths
        for at, member in self._half:
            rows[at, _SEED] = rounding_seed(str(member.table), member.group, member.state)
        alike = list(zip(_numbered(by_kind), (own.every_row for own in by_kind), strict=True))
        settings = StepSettings(rows, (self._kinds_key, *alike))
        self._constant = settings if is_constant else None
        return settings

    def _sort_by_steps(self) -> None:
        keys = [
            (type(m.optimizer), bool(m.table), m.fused, m.max_value, rules.steps_taken(m.state))
            for m in self._members
        ]
        self._sorts = _numbered(list(zip(keys, self._formulas, strict=True)))
        self._group_ids = [id(member.group) for member in self._members]

    def _sort_by_options(self, versions: list[int]) -> None:
        # A group whose options can change unseen is like no other.
        options = _numbered([rules.fixed_options(group) or id(group) for group in self._groups])
        by_group = dict(zip(map(id, self._groups), options, strict=True))
        kinds = _numbered(list(zip(self._sorts, map(by_group.get, self._group_ids), strict=True)))
        self._first_of_kind = [kinds.index(kind) for kind in range(max(kinds, default=-1) + 1)]
        self._kinds = np.array([*kinds, len(self._first_of_kind)])
        self._kinds_key, self._sorted_at = self._kinds.tobytes(), versions


def _numbered(keys: Sequence[Any]) -> list[int]:
    """Equal keys get one number, in the order of their first appearance."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return list(map(numbers.__getitem__, keys))
