"""A choice of option and devices for each table, with the time and memory that it adds up to."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpurec.planners.estimates import Problem
from tpurec.planners.search.options import Option
from tpurec.planners.sizing.stacks import StackKind
from tpurec.planners.spec.placements import Placement

_MEMORY_WEIGHT = 0.01
"""Between plans whose times are this close, the one that takes less memory wins."""


class Choice(NamedTuple):
    """A table's option, with the device on which each of its shards starts."""

    option: Option
    first_devices: tuple[int, ...]


class Room(NamedTuple):
    """The bytes that tables may take on a device, and on its host."""

    device: float
    host: float


class Score(NamedTuple):
    """Lower is better: first fit, then be fast."""

    excess_bytes: float
    seconds: float


class _Kind(NamedTuple):
    """The tables of one kind of stack, and their bytes on each device."""

    tables: int
    by_device: np.ndarray
    fullest: int


class Assignment:
    """Arrays are replaced and never changed, so a copy is cheap.

    Tables that are still to be placed count with their cheapest option, spread evenly.
    """

    def __init__(self, options: Sequence[Sequence[Option]], problem: Problem, room: Room) -> None:
        self.problem, self.room = problem, room
        self._devices = problem.topology.num_devices
        self._has_host = problem.topology.host_bytes > 0
        self._least_seconds = [min(option.mean_seconds for option in own) for own in options]
        self._least_bytes = [
            min(0 if self._in_host_ram(option.kind) else option.mean_bytes for option in own)
            for own in options
        ]
        self.choices: list[Choice | None] = [None] * len(options)
        self.owner_seconds = np.zeros(self._devices)
        self._kinds: dict[StackKind, _Kind] = {}
        self._common_seconds = 0.0
        self._seconds_to_come, self._bytes_to_come = (
            sum(self._least_seconds),
            sum(self._least_bytes),
        )
        self._allocated = [0, 0]  # on a device, and on its host
        self._held = 0  # on all devices, without padding

    def copy(self) -> "Assignment":
        twin = copy.copy(self)
        twin.choices = list(self.choices)
        vars(twin).update(_kinds=dict(self._kinds), _allocated=list(self._allocated))
        return twin

    def _in_host_ram(self, kind: StackKind) -> bool:
        return self._has_host and kind.engine == "host"

    @property
    def table_bytes(self) -> int:
        return self._allocated[0]

    @property
    def least_table_bytes(self) -> float:
        """What no assignment of these options can go below."""
        return sum(self._least_bytes)

    @property
    def seconds(self) -> float:
        return self._common_seconds + float(self.owner_seconds.max())

    @property
    def score(self) -> Score:
        mean_seconds = self.owner_seconds.sum() / self._devices + self._seconds_to_come
        seconds = max(self.seconds, self._common_seconds + mean_seconds)
        (allocated, on_host), held = self._allocated, self._held / self._devices
        on_device = max(allocated, held + self._bytes_to_come - 1)  # the 1 absorbs rounding
        excess = max(0, on_device - self.room.device) + max(0, on_host - self.room.host)
        # Padding counts against a plan, up to the point where it doubles the memory.
        padding = min(1, 2 * (1 - held / allocated)) if allocated else 0
        return Score(excess, seconds * (1 + _MEMORY_WEIGHT * padding))

    def add(self, table: int, choice: Choice) -> None:
        self.choices[table] = choice
        self._change(table, choice, 1)

    def remove(self, table: int) -> Choice:
        choice, self.choices[table] = self.choices[table], None
        assert choice is not None
        self._change(table, choice, -1)
        return choice

    def _change(self, table: int, choice: Choice, sign: int) -> None:
        option = choice.option
        empty = _Kind(0, np.zeros(self._devices, np.int64), 0)
        old = self._kinds.pop(option.kind, empty)
        by_device, self.owner_seconds = old.by_device.copy(), self.owner_seconds.copy()
        for first in choice.first_devices:
            by_device[first : first + option.owners] += sign * option.shard_bytes
            self.owner_seconds[first : first + option.owners] += sign * option.owner_seconds
        new = _Kind(old.tables + sign, by_device, int(by_device.max()))
        if new.tables:
            self._kinds[option.kind] = new
        if not old.tables or not new.tables:
            self._common_seconds += sign * self.problem.stack_seconds(option.kind)
        self._common_seconds += sign * option.source_seconds
        self._seconds_to_come -= sign * self._least_seconds[table]
        self._bytes_to_come -= sign * self._least_bytes[table]
        in_host_ram = self._in_host_ram(option.kind)
        self._allocated[in_host_ram] += new.fullest - old.fullest
        if not in_host_ram:
            self._held += sign * option.shard_bytes * option.owners * option.shards

    def position(self, option: Option, by_memory: bool = False) -> Choice:
        """`option` on the devices that have the least work, or the fewest rows of its stack."""
        groups = self._devices // option.owners
        if groups == 1:
            return Choice(option, (0,) * option.shards)
        held = self._kinds.get(option.kind)
        keys = [self.owner_seconds] + ([held.by_device] if held else [])
        keys = [key.reshape(groups, -1).max(1) if option.owners > 1 else key for key in keys]
        order = np.lexsort(keys if by_memory else keys[::-1])
        return Choice(option, tuple((np.resize(order, option.shards) * option.owners).tolist()))

    def with_choice(self, table: int, choice: Choice) -> "Assignment":
        twin = self.copy()
        twin.add(table, choice)
        return twin

    def placements(self) -> tuple[Placement, ...]:
        return tuple(choice.option.place(choice.first_devices) for choice in self.choices if choice)
