"""Schedules blocks of rows through all-to-alls of one size, with a lane between any two devices."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpurec.planners.stacks import Stack
from tpurec.planners.tables import Slot


class Block(NamedTuple):
    table: str
    slot: Slot
    rows: range


class Transfer(NamedTuple):
    """Rows that are consecutive on their owner, and evenly spaced in the holder's block."""

    owner: int
    holder: int
    block: Block
    on_owner: tuple[int, int]
    in_lane: slice
    in_block: tuple[slice, slice]


class Lanes(NamedTuple):
    """A lane carries `capacity` rows in a turn. `local` numbers this process's devices."""

    stack: Stack
    capacity: int
    local: Sequence[int]

    def turns(self, holders: Mapping[Block, int], writing: bool) -> list[list[Transfer]]:
        """The transfers that involve this process. All processes get as many turns."""
        count = self.stack.num_devices
        lengths = np.zeros((count, count), np.int64)  # by holder and owner
        is_local = np.isin(np.arange(count), self.local)
        turns = defaultdict(list)
        for block, holder in holders.items():
            for columns, step, runs in self._runs(block, holder, writing):
                owners, _, _, sizes = runs
                ends = lengths[holder].copy()
                np.add.at(lengths[holder], owners, sizes)
                for owner, row, first, left in runs.T[is_local[owners] | is_local[holder]].tolist():
                    while left:
                        turn, at = divmod(int(ends[owner]), self.capacity)
                        size = min(left, self.capacity - at)
                        in_block = slice(first, first + size * step, step), columns
                        places = (row, row + size), slice(at, at + size), in_block
                        turns[turn].append(Transfer(owner, holder, block, *places))
                        ends[owner] += size
                        row, first, left = row + size, first + size * step, left - size
        return [turns[turn] for turn in range(-(-lengths.max() // self.capacity))]

    def _runs(
        self, block: Block, holder: int, writing: bool
    ) -> Iterator[tuple[slice, int, np.ndarray]]:
        """For each shard: its columns, the step between a run's ids, and a matrix of its runs.

        The matrix's rows are the owner, the first row there, the first in the block, and the size.
        """
        stack = self.stack
        pieces, per_row = stack.pieces_by_table[block.table], stack.kind.is_per_row(block.slot)
        for piece in pieces[:1] if per_row and not writing else pieces:  # each has a row's state
            (owners, starts), step = stack.runs(piece), stack.owners(piece)
            first_ids = np.arange(len(owners)) % step
            before = -((first_ids - block.rows.start) // step)
            sizes = -((first_ids - block.rows.stop) // step) - before
            if stack.kind.replicated and not writing:
                sizes *= owners == holder
            in_block = first_ids + before * step - block.rows.start
            columns = slice(1) if per_row else slice(piece.columns.start, piece.columns.stop)
            yield columns, step, np.stack([owners, starts + before, in_block, sizes])
