"""Sorts each device's entries into buckets, by the device that owns their rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.tensorcore.strategies import (
    DistinctRows,
    DistStrategy,
    OwnRows,
    PartialSums,
)
from tpurec.embeddings.kernels.cpu.threads import run_on_ranges, thread_scratch
from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries, aligned_array
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.packing.flattening import ENTRY_COST, Flat, Packer, host_kernel
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.buffers import EXCHANGE_UNIT, MAX_BUFFER_ENTRIES, power_of_two, round_up

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Bucketizer(Packer):
    """A packer that takes, at the first batch of each size, the strategy that moves fewer rows."""

    def __init__(self, query: Query, stack: Stack) -> None:
        super().__init__(query, stack)
        self._most_per_peer = MAX_BUFFER_ENTRIES // power_of_two(stack.num_devices)
        has_extras = self._has_means or stack.kind.sums_across_shards
        self._is_plain = query.pooled and query.out_of_range == "raise" and not has_extras

    def pack(
        self, batch: IdBatch, samples: int, capacities: Capacities, with_positions: bool
    ) -> tuple[DistStrategy, np.ndarray | None]:
        fit_entries = functools.partial(capacities.fit, "entries")
        if self.stack.peers == 1:
            flat = self.flatten(batch, samples, with_positions, fit_entries)
            return OwnRows(flat.entries), flat.id_positions
        if "sends sums" not in capacities.sizes:
            flat = self.flatten(batch, samples, False)
            is_less = self._sums(flat)[3].max() < self._distinct(flat)[1].max()
            capacities.sizes["sends sums"] = int(is_less)
        if not capacities.sizes["sends sums"]:
            flat = self.flatten(batch, samples, with_positions, fit_entries)
            return self._distinct_rows(flat, capacities), flat.id_positions
        if self._is_plain and batch.weights is None and not with_positions:
            return self._plain_sums(batch, samples, capacities), None
        return self._partial_sums(self.flatten(batch, samples, with_positions), samples, capacities)

    def _distinct_rows(self, flat: Flat, capacities: Capacities) -> DistinctRows:
        places, counts = self._distinct(flat)
        size = capacities.fit("ids", int(counts.max()), self._most_per_peer)
        rows, bags, weights, column_groups = flat.entries
        wanted, column_groups = (
            self._spread(flat, values, places, size) for values in (rows, column_groups)
        )
        np.add(flat.owners * size, places, out=np.asarray(rows), where=rows != PADDING)
        return DistinctRows(Entries(rows, bags, weights), wanted, column_groups, counts)

    def _partial_sums(
        self, flat: Flat, samples: int, capacities: Capacities
    ) -> tuple[PartialSums, np.ndarray | None]:
        places, id_counts, sum_places, sum_counts = self._sums(flat)
        size, sums = self._fit_sums(id_counts, sum_counts, samples, capacities)
        fields = (*flat.entries._replace(bags=sum_places), flat.id_positions)
        *entries, id_positions = (self._spread(flat, values, places, size) for values in fields)
        targets = self._spread(flat, flat.entries.bags, sum_places, sums)
        return PartialSums(Entries(*entries), targets, id_counts, sum_counts), id_positions

    def _plain_sums(self, batch: IdBatch, samples: int, capacities: Capacities) -> PartialSums:
        """`_partial_sums` in one pass over the ids, and one more if the buffers must grow."""
        shape, bags = (self.own_devices, self.stack.peers), self._bags(batch, samples)
        sizes = capacities.sizes.get("ids", 1), capacities.sizes.get("sums", 1)
        rows, places, targets = (aligned_array((*shape, size)) for size in (sizes[0], *sizes))
        id_counts, sum_counts = aligned_array(shape), aligned_array(shape)
        operands = batch.ids, bags, self._routes, self._offsets
        work = functools.partial(_deal, *operands, (rows, places, targets), (id_counts, sum_counts))
        run_on_ranges(work, self.own_devices, ENTRY_COST * len(batch.ids))
        if self._fit_sums(id_counts, sum_counts, samples, capacities) != sizes:
            return self._plain_sums(batch, samples, capacities)
        return PartialSums(Entries(rows, places), targets, id_counts, sum_counts)

    def _fit_sums(
        self, id_counts: np.ndarray, sum_counts: np.ndarray, samples: int, capacities: Capacities
    ) -> tuple[int, int]:
        most_sums = round_up(samples * len(self.feature_shards), EXCHANGE_UNIT)
        return (
            capacities.fit("ids", int(id_counts.max()), self._most_per_peer),
            capacities.fit("sums", int(sum_counts.max()), min(self._most_per_peer, most_sums)),
        )

    def _distinct(self, flat: Flat) -> tuple[np.ndarray, np.ndarray]:
        places = _scratch_like(flat, "places")
        counts = np.zeros((len(flat.used), self.stack.peers), np.int32)
        _for_each_source(flat, _number_distinct_rows, flat.entries.rows, places, counts)
        return places, counts

    def _sums(self, flat: Flat) -> tuple[np.ndarray, ...]:
        places, sum_places = _scratch_like(flat, "places"), _scratch_like(flat, "sum places")
        entries, sums = np.zeros((2, len(flat.used), self.stack.peers), np.int32)
        results = places, entries, sum_places, sums
        _for_each_source(flat, _number_entries_and_sums, flat.entries.bags, *results)
        return results

    def _spread(self, flat: Flat, values: Buffer | None, places: np.ndarray, size: int) -> Any:
        """A value for each entry, laid out [source, owner, place]."""
        if values is None:
            return None
        spread = aligned_array((len(values), self.stack.peers, size), values.dtype)
        padding = values.dtype.type(PADDING if values.dtype == np.int32 else 0)
        _for_each_source(flat, _scatter, values, places, np.full(len(values), padding), spread)
        return spread


def _scratch_like(flat: Flat, purpose: str) -> np.ndarray:
    return thread_scratch(flat.owners.size, np.int32, purpose).reshape(flat.owners.shape)


def _for_each_source(flat: Flat, kernel: Callable[..., None], *arrays: Any) -> None:
    """Call `kernel` with each source's owners and its row of each array, on all cores."""

    def work(first: int, stop: int) -> None:
        for source in range(first, stop):
            kernel(flat.owners[source, : flat.used[source]], *(own[source] for own in arrays))

    run_on_ranges(work, len(flat.used), ENTRY_COST * int(flat.used.sum()))


@host_kernel
def _scatter(
    owners: np.ndarray, values: np.ndarray, places: np.ndarray, padding: float, out: np.ndarray
) -> None:
    out.fill(padding)
    for at in range(len(owners)):
        out[np.uintp(owners[at]), np.uintp(places[at])] = values[at]


@host_kernel
def _deal(
    ids: np.ndarray,
    bags: tuple[np.ndarray, ...],
    routes: np.ndarray,
    row_offsets: np.ndarray,
    buffers: tuple[np.ndarray, ...],
    counts: tuple[np.ndarray, ...],
    first_source: int,
    last_source: int,
) -> None:
    """Writes `PartialSums`' rows, bags and targets. Only the `counts` hold if those overflow."""
    offsets, spans, _, bounds = bags
    for source in range(first_source, last_source):
        rows, places, targets = buffers[0][source], buffers[1][source], buffers[2][source]
        last_place, last_sum = rows.shape[1] - 1, targets.shape[1] - 1
        seen = np.zeros((len(rows), 3), np.int64)  # entries, sums, and the last target plus 1
        for index in range(len(routes)):
            route = routes[index]
            first, last = spans[route["feature"], 0], spans[route["feature"], 1]
            owners, first_owner = route["owners"], route["first_owner"]
            start = first + bounds[source]
            for bag in range(start, min(first + bounds[source + 1], last)):
                target = route["feature_shard"] + (bag - start) * len(routes)
                for at in range(offsets[bag], offsets[bag + 1]):
                    row, rank = np.uint64(ids[np.uintp(at)]), np.uint64(0)
                    if owners > 1:
                        row, rank = row // np.uint64(owners), row % np.uint64(owners)
                    owner = np.uintp(first_owner) + rank
                    count, sums = seen[owner, 0], seen[owner, 1] + (seen[owner, 2] != target + 1)
                    place = np.uintp(min(count, last_place))
                    rows[owner, place] = np.int64(row) + row_offsets[index, rank]
                    places[owner, place] = sums - 1
                    targets[owner, np.uintp(min(sums - 1, last_sum))] = target
                    seen[owner, 0], seen[owner, 1], seen[owner, 2] = count + 1, sums, target + 1
        for peer in range(len(rows)):
            counts[0][source, peer], counts[1][source, peer] = seen[peer, 0], seen[peer, 1]
            rows[peer, seen[peer, 0] :] = places[peer, seen[peer, 0] :] = PADDING
            targets[peer, seen[peer, 1] :] = PADDING


@host_kernel
def _number_entries_and_sums(
    owners: np.ndarray,
    bags: np.ndarray,
    places: np.ndarray,
    entries: np.ndarray,
    sum_places: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each entry's place, and that of its partial sum, among its owner's; and both counts."""
    # Counted apart from `entries` and `sums`, whose cache lines other threads write to.
    seen = np.zeros((len(entries), 3), np.int32)
    for at in range(len(owners)):
        owner = np.uintp(owners[at])
        count, num_sums = seen[owner, 0], seen[owner, 1] + (seen[owner, 2] != bags[at] + 1)
        places[at], sum_places[at] = count, num_sums - 1
        seen[owner, 0], seen[owner, 1], seen[owner, 2] = count + 1, num_sums, bags[at] + 1
    for peer in range(len(entries)):
        entries[peer], sums[peer] = seen[peer, 0], seen[peer, 1]


@host_kernel
def _number_distinct_rows(
    owners: np.ndarray, rows: np.ndarray, places: np.ndarray, counts: np.ndarray
) -> None:
    """Each entry's place among the distinct rows asked of its owner, and the count of those."""
    bits, found = 1, np.zeros(len(counts), np.int32)
    while 1 << bits <= 2 * len(owners):
        bits += 1
    first_seen = np.full(1 << bits, -1, np.int32)  # a hash table of entries
    for at in range(len(owners)):
        row, owner = rows[at], owners[at]
        key = np.uint64(np.int64(row) * len(counts) + owner)
        slot = np.int64((key * _GOLDEN_RATIO) >> np.uint64(64 - bits))
        while True:
            seen = first_seen[slot]
            if seen < 0 or (rows[seen] == row and owners[seen] == owner):
                break
            slot = (slot + 1) & (len(first_seen) - 1)
        if seen >= 0:
            places[at] = places[seen]
        else:
            first_seen[slot], places[at] = at, found[owner]
            found[owner] += 1
    for owner in range(len(counts)):
        counts[owner] = found[owner]
