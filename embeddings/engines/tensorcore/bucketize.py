"""Sorts each device's entries into buckets, by the device that owns their rows."""

import functools
from typing import Any

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.tensorcore.strategies import (
    DistinctRows,
    DistStrategy,
    OwnRows,
    PartialSums,
)
from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries, aligned_array
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.packing.flattening import Flat, Packer, host_kernel
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.buffers import EXCHANGE_UNIT, MAX_BUFFER_ENTRIES, power_of_two, round_up

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Bucketizer(Packer):
    """A packer that takes, at the first batch of each size, the strategy that moves fewer rows."""

    def __init__(self, query: Query, stack: Stack) -> None:
        super().__init__(query, stack)
        self._most_per_peer = MAX_BUFFER_ENTRIES // power_of_two(stack.num_devices)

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
        size = capacities.fit("ids", int(id_counts.max()), self._most_per_peer)
        most_sums = min(
            self._most_per_peer, round_up(samples * len(self.feature_shards), EXCHANGE_UNIT)
        )
        sums = capacities.fit("sums", int(sum_counts.max()), most_sums)
        fields = (*flat.entries._replace(bags=sum_places), flat.id_positions)
        *entries, id_positions = (self._spread(flat, values, places, size) for values in fields)
        targets = self._spread(flat, flat.entries.bags, sum_places, sums)
        return PartialSums(Entries(*entries), targets, id_counts, sum_counts), id_positions

    def _distinct(self, flat: Flat) -> tuple[np.ndarray, np.ndarray]:
        bits, peers = (2 * flat.owners.shape[1] + 1).bit_length(), self.stack.peers
        return _number_distinct_rows(flat.entries.rows, flat.owners, flat.used, peers, bits)

    def _sums(self, flat: Flat) -> tuple[np.ndarray, ...]:
        return _number_entries_and_sums(flat.entries.bags, flat.owners, flat.used, self.stack.peers)

    def _spread(self, flat: Flat, values: Buffer | None, places: np.ndarray, size: int) -> Any:
        """A value for each entry, laid out [source, owner, place]."""
        if values is None:
            return None
        spread = aligned_array((len(values), self.stack.peers, size), values.dtype)
        spread.fill(PADDING if values.dtype == np.int32 else 0)
        _scatter(values, flat.owners, places, flat.used, spread)
        return spread


@host_kernel
def _scatter(
    values: np.ndarray, owners: np.ndarray, places: np.ndarray, used: np.ndarray, out: np.ndarray
) -> None:
    for source in range(len(used)):
        for at in range(used[source]):
            owner, place = np.uintp(owners[source, at]), np.uintp(places[source, at])
            out[source, owner, place] = values[source, at]


@host_kernel
def _number_entries_and_sums(
    bags: np.ndarray, owners: np.ndarray, used: np.ndarray, peers: int
) -> tuple[np.ndarray, ...]:
    """Each entry's place, and that of its partial sum, among its owner's; and both counts."""
    places, sum_places = np.empty_like(bags), np.empty_like(bags)
    entries, sums = np.zeros((2, len(used), peers), np.int32)
    for source in range(len(used)):
        last_bag = np.full(peers, -1)
        for at in range(used[source]):
            owner = np.uintp(owners[source, at])
            sums[source, owner] += last_bag[owner] != bags[source, at]
            last_bag[owner] = bags[source, at]
            places[source, at] = entries[source, owner]
            sum_places[source, at] = sums[source, owner] - 1
            entries[source, owner] += 1
    return places, entries, sum_places, sums


@host_kernel
def _number_distinct_rows(
    rows: np.ndarray, owners: np.ndarray, used: np.ndarray, peers: int, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's place among the distinct rows asked of its owner, and the count of those."""
    places, counts = np.empty_like(rows), np.zeros((len(used), peers), np.int32)
    first_seen = np.empty(1 << bits, np.int32)  # a hash table of entries
    for source in range(len(used)):
        first_seen[:] = -1
        for at in range(used[source]):
            row, owner = rows[source, at], owners[source, at]
            key = np.uint64(np.int64(row) * peers + owner)
            slot = np.int64((key * _GOLDEN_RATIO) >> np.uint64(64 - bits))
            while True:
                seen = first_seen[slot]
                if seen < 0 or (rows[source, seen] == row and owners[source, seen] == owner):
                    break
                slot = (slot + 1) & (len(first_seen) - 1)
            if seen >= 0:
                places[source, at] = places[source, seen]
            else:
                first_seen[slot], places[source, at] = at, counts[source, owner]
                counts[source, owner] += 1
    return places, counts
