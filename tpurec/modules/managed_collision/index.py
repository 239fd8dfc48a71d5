"""Evicts from a large mapping as TorchRec would, at a cost that follows the interval's ids.

An admitted id is written over the evicted one, and the buffers are sorted only when they are read.
"""

import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from tpurec.compat import lazy_mapping
from tpurec.compat.interrupts import uninterrupted
from tpurec.compat.lazy_mapping import Columns, History, LazyMapping
from tpurec.compat.managed_collision import FREE
from tpurec.modules.managed_collision import slots, victims
from tpurec.modules.managed_collision.slots import Run, Runs
from tpurec.modules.managed_collision.victims import Entries, Policy, Pools

FEWEST_ROWS = 2**13
"""TorchRec sorts a shorter mapping in the time that the index would take."""

logger = logging.getLogger("tpurec")


class _Guide(NamedTuple):
    """Where ids, the lowest scores and the free slots are, in one state of the mapping."""

    runs: Runs
    pools: Pools
    first_free: int
    open_slots: int


@dataclass(eq=False)
class _Arrangement:
    """The slots as they have been since the mapping was last sorted.

    A sort ends it, and leaves its `order`, by which an eviction that is under way can go back.
    """

    columns: Columns
    tensors: list[torch.Tensor]
    writes: Hashable
    guide: _Guide
    is_sorted: bool = True
    order: np.ndarray | None = None


@dataclass
class Eviction:
    """One eviction, worked out but not made: some slots' entries, before and after it.

    The last of them are those of `rows`, which change hands. `moves` has the ids whose rows change,
    ascending, and `moved_to` their rows afterwards.
    """

    arrangement: _Arrangement
    guide: _Guide
    before: Entries
    after: Entries
    rows: np.ndarray
    first_free: int
    moves: np.ndarray
    moved_to: np.ndarray


class MappingIndex:
    """The index of one mapping. Any thread may use it."""

    def __init__(self, buffers: dict[str, torch.Tensor], table: str) -> None:
        self._buffers, self._table, self._lock = buffers, table, threading.RLock()
        self._arrangement: _Arrangement | None = None
        self._writes: Hashable = None
        self._has_declined = False

    def _current(self) -> _Arrangement | None:
        """What torch has written may be out of order, if it came from a view of another mapping."""
        if (writes := lazy_mapping.writes(self._buffers)) != self._writes:
            with uninterrupted():
                self.sort()
                columns, self._writes = lazy_mapping.columns(self._buffers), writes
                if (columns.ids[1:] < columns.ids[:-1]).any():
                    _sort(columns)
        return self._arrangement

    @uninterrupted()
    def _enter(self, own: _Arrangement) -> _Arrangement:
        """The way from one arrangement to another leads through the sorted order."""
        self.sort()
        if own.order is not None:
            for column in (x for x in own.columns if x is not None):
                column[own.order] = column.copy()
        own.order, self._arrangement, self._writes = None, own, own.writes
        lazy_mapping.watch(own.tensors, self)
        return own

    def sort(self) -> None:
        """The reader may write too, so the next eviction starts from what the buffers then hold."""
        with self._lock, uninterrupted():
            own, self._arrangement = self._arrangement, None
            if own:
                lazy_mapping.watch(own.tensors, None)
                own.order = None if own.is_sorted else _sort(own.columns)

    def open_slots(self) -> int | None:
        with self._lock:
            own = self._current()
            return own.guide.open_slots if own else None

    def rows_of(self, ids: np.ndarray, eviction: Eviction | None = None) -> np.ndarray:
        """The rows that `ids` have, or will have after `eviction`."""
        distinct, places = np.unique_inverse(ids)
        with self._lock:
            if own := self._current():
                columns, found = own.columns, _find(own, distinct)
            else:
                columns, found = lazy_mapping.columns(self._buffers), np.full(len(distinct), -1)
                known, their_slots = slots.search(columns.ids, distinct)
                found[known] = their_slots
            rows = np.where(found < 0, len(columns.ids) - 1, columns.rows[found])
        if eviction:
            moved, moves = slots.search(eviction.moves, distinct)
            rows[moved] = eviction.moved_to[moves]
        return rows[places]

    def work_out(self, history: History, exponent: float) -> Eviction | None:
        """None where numbers overflow, or a loaded mapping has ids twice or from the future."""
        policy = Policy(exponent, history.now)
        overflows = isinstance(exponent, int) and (history.now + 1) ** exponent > FREE
        with self._lock:
            if not policy.is_local:
                self.sort()
            own = self._current() or self._arrange(history.now)
            found = _work_out(own, history, policy) if own and not overflows else None
        if not found and not self._has_declined:
            self._has_declined = True
            logger.warning(
                "Evictions sort the whole mapping of table %r while it has an id twice, last "
                "accesses in the future or scores that overflow. Load mappings into a new model.",
                self._table,
            )
        return found

    def _arrange(self, now: int) -> _Arrangement | None:
        ids, _, counts, last_access = columns = lazy_mapping.columns(self._buffers)
        first_free = int(np.searchsorted(ids, FREE))
        held = ids[:first_free]
        if (
            first_free == len(ids)
            or (held[1:] <= held[:-1]).any()
            or (ids[first_free:] != FREE).any()
            or (counts is not None and counts.min() < 0)
            or (last_access is not None and not 0 <= last_access.min() <= last_access.max() < now)
        ):
            return None
        run = Run(held.copy(), np.arange(first_free, dtype=_slot_type(ids)))
        guide = _Guide((run,), (), first_free, len(ids) - 1 - first_free)
        tensors = lazy_mapping.tensors(self._buffers)
        return self._enter(_Arrangement(columns, tensors, self._writes, guide))

    @uninterrupted()
    def apply(self, eviction: Eviction) -> None:
        with self._lock:
            own, guide = self._write(eviction.arrangement, eviction.after), eviction.guide
            if count := len(eviction.rows):
                admitted = eviction.after.take(slice(-count, None))
                admitted = admitted.take(np.argsort(admitted.ids))
                run = Run(admitted.ids, admitted.slots.astype(_slot_type(own.columns.ids)))
                taken = int(np.count_nonzero(eviction.before.ids[-count:] == FREE))
                runs = slots.add(guide.runs, own.columns.ids, run)
                guide = _Guide(runs, guide.pools, eviction.first_free, guide.open_slots - taken)
                own.is_sorted = False
            own.guide = guide

    @uninterrupted()
    def take_back(self, eviction: Eviction) -> None:
        """It need not have been applied."""
        with self._lock:
            self._write(eviction.arrangement, eviction.before).guide = eviction.guide

    def _write(self, own: _Arrangement, entries: Entries) -> _Arrangement:
        if own is not self._arrangement:
            self._enter(own)
        own.columns.ids[entries.slots] = entries.ids
        for metadata, values in zip(own.columns[2:], entries[2:], strict=True):
            if metadata is not None:
                metadata[entries.slots] = values
        return own


def _sort(columns: Columns) -> np.ndarray:
    order = np.argsort(columns.ids, kind="stable")
    for column in (x for x in columns if x is not None):
        column[:] = column[order]
    return order


def _slot_type(ids: np.ndarray) -> type:
    return np.int32 if len(ids) < 2**31 else np.int64


def _find(own: _Arrangement, ids: np.ndarray) -> np.ndarray:
    """As in TorchRec, the id that marks free slots finds the first of them."""
    found = slots.find(own.guide.runs, own.columns.ids, ids)
    found[ids == FREE] = own.guide.first_free
    return found


def _work_out(own: _Arrangement, history: History, policy: Policy) -> Eviction | None:
    columns, last = own.columns, len(own.columns.ids) - 1
    counts = None if columns.counts is None else history.counts
    seen = Entries(_find(own, history.ids), history.ids, counts, history.last_access)
    hits = seen.take((seen.slots >= 0) & (seen.slots != last))
    if hits.counts is not None and columns.counts is not None:
        hits.counts[:] += columns.counts[hits.slots]
        if (hits.counts < 0).any():
            return None
    is_new = np.flatnonzero(seen.slots < 0)
    new = seen.take(is_new[np.argsort(-history.counts[is_new], kind="stable")])
    given, winners, pools = victims.choose(own.guide.pools, columns, policy, hits, new)
    # TorchRec gives the best new id the slot of the best evicted one.
    admitted = new.take(winners)._replace(slots=given[::-1])
    shared = Entries(*(np.array([x]) for x in (last, FREE, FREE, policy.now)))
    after = victims.joined(hits, shared, admitted)  # where a slot comes twice, the last counts
    first_free = own.guide.first_free
    if first_free in given:
        free = first_free + np.flatnonzero(columns.ids[first_free:] == FREE)
        first_free = int(free[~np.isin(free, given)][0])
    rows, evicted = columns.rows[admitted.slots], columns.ids[given]
    evicted = evicted[evicted != FREE]
    moves = np.concatenate([admitted.ids, evicted, [FREE]])
    moved_to = np.concatenate([rows, np.full(len(evicted), last), [columns.rows[first_free]]])
    order, guide = np.argsort(moves), own.guide._replace(pools=pools)
    before = Entries.at(columns, after.slots)
    return Eviction(own, guide, before, after, rows, first_free, moves[order], moved_to[order])


def attach(module: MCHManagedCollisionModule, table: str) -> None:
    """Give a large mapping an index, and say so if its policy cannot make full use of it."""
    if module.output_size() < FEWEST_ROWS or index_of(module):
        return
    exponent = lazy_mapping.decay_exponent(module)
    module.__class__ = LazyMapping
    module.index = MappingIndex(lazy_mapping.buffers_of(module), table)
    if exponent is None or not Policy(exponent, 0).is_local:
        logger.warning(
            "Each eviction sorts the whole mapping of table %r. Give it a long interval, or use "
            "TorchRec's LFU, LRU or DistanceLFU policy with a decay_exponent of 0.5, 1 or 2.",
            table,
        )


def index_of(module: MCHManagedCollisionModule) -> MappingIndex | None:
    return getattr(module, "index", None)
