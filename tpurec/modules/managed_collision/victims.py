"""Chooses the slots that TorchRec's policies would evict, without scoring all of them.

TorchRec evicts the lowest scores first, and among equal ones the last in its order: the highest id,
and of free slots the last. Here nested pools hold the lowest eighth of all slots, the lowest eighth
of those, and so on. An eviction scores the smallest pool only. Each pool has a floor under the
slots that it left out, which proves the choice right or shows that the pool is used up. A pool is
filled again from the one around it, so a slot that is admitted pays a fixed share for each pool.
"""

from typing import NamedTuple

import numpy as np
import torch

from tpurec.compat.lazy_mapping import Columns
from tpurec.compat.managed_collision import FREE
from tpurec.modules.managed_collision.slots import search

_RATIO = 8
_SMALLEST_POOL = 256
_EVICTIONS_IN_A_POOL = 4
_DENSE_COUNTS = 2**12


class Entries(NamedTuple):
    """Some slots, with their ids and what the policy scores them by."""

    slots: np.ndarray
    ids: np.ndarray
    counts: np.ndarray | None
    last_access: np.ndarray | None

    @classmethod
    def at(cls, columns: Columns, slots: np.ndarray) -> "Entries":
        return cls(slots, columns.ids[slots], *(x if x is None else x[slots] for x in columns[2:]))

    def take(self, places: np.ndarray | slice) -> "Entries":
        return Entries._make(x if x is None else x[places] for x in self)


def joined(*parts: Entries) -> Entries:
    by_field = zip(*parts, strict=True)
    return Entries._make(None if x[0] is None else np.concatenate(x) for x in by_field)


class Policy(NamedTuple):
    """LFU, LRU or DistanceLFU at batch `now`. No score falls as a count or a last access rises."""

    exponent: float
    now: int

    @property
    def is_local(self) -> bool:
        """Whether a score can be had alone. Torch rounds other powers by their tensor's layout."""
        return self.exponent in (0.5, 1, 2)

    def scores(self, entries: Entries) -> np.ndarray:
        """With TorchRec's operations, so that rounding makes the same ties."""
        if entries.last_access is None:
            assert entries.counts is not None
            return entries.counts
        distances = torch.from_numpy(self.now + 1 - entries.last_access).pow(self.exponent)
        if entries.counts is None:
            return distances.neg().numpy()
        return torch.from_numpy(entries.counts).div(distances).numpy()


class Pool(NamedTuple):
    """Ascending slots. At any time, no other slot is evicted before all the entries of `floor`."""

    slots: np.ndarray
    floor: Entries


Pools = tuple[Pool, ...]


class Choice(NamedTuple):
    """The slots that fall, lowest first, and the new ids that win one, as places, best first.

    Each of the `pools` has all those slots.
    """

    slots: np.ndarray
    winners: np.ndarray
    pools: Pools


def choose(pools: Pools, columns: Columns, policy: Policy, hits: Entries, new: Entries) -> Choice:
    """`hits` are the entries whose metadata rise, as they will be. `new` is in TorchRec's order."""
    if not len(new.ids):
        return Choice(new.slots, new.slots, pools)
    if not policy.is_local:
        return _choose_among_all(columns, policy, hits, new)
    best_first, offers = _ranked(policy.scores(new))
    smallest = max(_SMALLEST_POOL, _EVICTIONS_IN_A_POOL * len(offers))
    old = len(pools)
    pools = _deepened(pools, columns, policy, smallest)
    while True:
        slots = pools[-1].slots if pools else np.arange(len(columns.ids) - 1)
        entries = _risen(Entries.at(columns, slots), hits)
        victims = _outbid(entries, policy.scores(entries), offers)
        if not pools or _is_proven(victims, pools[-1].floor, policy, offers):
            return Choice(victims.slots, best_first[: len(victims.slots)], pools)
        pools = pools[:-1]
        if len(pools) < old:
            old, pools = len(pools), _deepened(pools, columns, policy, smallest)


def _choose_among_all(columns: Columns, policy: Policy, hits: Entries, new: Entries) -> Choice:
    """Score the very tensor that TorchRec would. `columns` must be sorted."""
    size = len(columns.ids)
    merged = joined(Entries(np.arange(size), columns.ids, *columns[2:]), new)
    held = _risen(merged.take(slice(size - 1)), hits)
    scores = policy.scores(merged)
    best_first, offers = _ranked(scores[size:])
    slots = _outbid(held, scores[: size - 1], offers).slots
    return Choice(slots, best_first[: len(slots)], ())


def _ranked(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-scores, kind="stable")
    return order, scores[order]


def _risen(entries: Entries, hits: Entries) -> Entries:
    """`entries`, which are changed in place."""
    found, places = search(entries.slots, hits.slots)
    for own, risen in zip(entries[2:], hits[2:], strict=True):
        if own is not None and risen is not None:
            own[places] = risen[found]
    return entries


def _outbid(entries: Entries, scores: np.ndarray, offers: np.ndarray) -> Entries:
    count = min(len(offers), int(np.count_nonzero(scores < offers[0])))
    places = np.flatnonzero(_is_lowest(scores, entries.ids, count))
    places = places[_in_eviction_order(scores[places], entries.take(places))]
    return entries.take(places[scores[places] < offers[:count]])


def _in_eviction_order(scores: np.ndarray, entries: Entries) -> np.ndarray:
    return np.lexsort((~entries.slots, ~entries.ids, scores))


def _is_lowest(scores: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """Marks the first `count` to be evicted, of entries with ascending slots."""
    if not count:
        return np.zeros(len(scores), bool)
    highest = np.partition(scores, count - 1)[count - 1]
    chosen, ties = scores < highest, np.flatnonzero(scores == highest)
    wanted, tied_ids = count - np.count_nonzero(chosen), ids[ties]
    lowest_id = np.partition(tied_ids, -wanted)[-wanted]
    above = ties[tied_ids > lowest_id]
    chosen[above] = chosen[ties[tied_ids == lowest_id][len(above) - wanted :]] = True
    return chosen


def _is_proven(victims: Entries, floor: Entries, policy: Policy, offers: np.ndarray) -> bool:
    """Whether no slot above the floor would go before a victim, or to the next offer."""
    count = len(victims.slots)
    if count < len(offers) and policy.scores(floor).min() < offers[count]:
        return False
    rivals = joined(victims.take(slice(-1, None)), floor)
    return not count or not _in_eviction_order(policy.scores(rivals), rivals)[0]


def _deepened(pools: Pools, columns: Columns, policy: Policy, smallest: int) -> Pools:
    while (size := len(pools[-1].slots) if pools else len(columns.ids) - 1) > 2 * smallest:
        if pools:
            entries = Entries.at(columns, pools[-1].slots)
        else:  # the last slot is never given out
            every = Entries(np.arange(size + 1), columns.ids, *columns[2:])
            entries = every.take(slice(size))
        inside = _is_lowest(policy.scores(entries), entries.ids, max(size // _RATIO, smallest))
        floor = joined(_floor(entries, ~inside), *(pool.floor for pool in pools[-1:]))
        pools = (*pools, Pool(entries.slots[inside], floor))
    return pools


def _floor(entries: Entries, among: np.ndarray) -> Entries:
    """A few entries, of which one is evicted no later than any `among` these, at any time.

    They are those that no other beats in both count and last access. Rounding may give a beaten
    one the same score, so their neighbours join them, with the highest id.
    """
    counts, last_access = entries.counts, entries.last_access
    if counts is None or last_access is None:
        column = counts if last_access is None else last_access
        assert column is not None
        on_front = among & (column == column.min(where=among, initial=FREE))
        kinds = np.zeros(np.count_nonzero(on_front), np.intp)
    else:
        kinds = np.minimum(counts, _DENSE_COUNTS)
        frequent = np.flatnonzero(kinds == _DENSE_COUNTS)
        kinds[frequent] += np.unique_inverse(counts[frequent]).inverse_indices
        last_access = np.where(among, last_access, FREE)
        oldest = np.full(kinds.max() + 1, FREE)
        np.minimum.at(oldest, kinds, last_access)
        oldest[oldest >= np.minimum.accumulate(np.append(FREE, oldest[:-1]))] = -1
        on_front = (last_access == oldest[kinds]) | (among & (counts == 0))
        kinds = kinds[on_front]
    front = entries.take(_first_of_each(kinds, entries.ids[on_front], np.flatnonzero(on_front)))
    if front.counts is not None and front.last_access is not None:
        # A count of 0 scores 0 at any age, so one entry stands for all those slots.
        front.last_access[front.counts == 0] = 0
    highest = front._replace(
        slots=np.full_like(front.slots, FREE), ids=np.full_like(front.ids, FREE)
    )
    parts = [front]
    if front.counts is not None:
        parts.append(highest._replace(counts=np.minimum(front.counts, FREE - 1) + 1))
    if front.last_access is not None:
        later = highest._replace(last_access=front.last_access + 1)
        parts.append(later if front.counts is None else later.take(front.counts > 0))
    return joined(*parts)


def _first_of_each(kinds: np.ndarray, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of each kind, the place with the highest id, and among equal ids the last."""
    highest, last = (np.full(kinds.max() + 1, low) for low in (~FREE, -1))
    np.maximum.at(highest, kinds, ids)
    is_highest = ids == highest[kinds]
    np.maximum.at(last, kinds[is_highest], places[is_highest])
    return last[last >= 0]
