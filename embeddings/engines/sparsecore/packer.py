"""Sizes SparseCore's limits from the data, and splits a batch that no limit could hold."""

import functools
from typing import Any, cast

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.sparsecore.calls import Call, Limits, aligned
from tpurec.embeddings.engines.sparsecore.preprocessor import Sorted, preprocess
from tpurec.embeddings.kernels.cpu.threads import run_on_ranges, thread_scratch
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.packing.flattening import Flat, Packer, host_kernel
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.sparsecore import ALIGNMENT, MAX_CALL_ROWS, distinct_ids_limit, passes_for

_GOLDEN_RATIO = np.uint64(0x9E3779B9)
_LOW_WORD, _WORD_BITS = np.uint64(0xFFFFFFFF), np.uint64(32)


class SparseCorePacker(Packer):
    """A packer whose buffers are the operands of SparseCore's calls."""

    def __init__(self, query: Query, stack: Stack) -> None:
        super().__init__(query, stack)
        self._partitions = stack.num_devices * stack.cores
        self._most_distinct = distinct_ids_limit(stack.kind.width, stack.num_devices, stack.cores)

    def pack(
        self, batch: IdBatch, samples: int, capacities: Capacities, with_positions: bool
    ) -> tuple[Call, np.ndarray | None]:
        cores = self.stack.cores
        bags_per_core = -(-samples // cores) * len(self.feature_shards)
        flat = self.flatten(batch, samples, with_positions)
        # The preprocessor takes no weights with ragged bags, and merges the ids that a bag
        # repeats. So each weighted id goes in as a bag of its own, and is traced back after.
        traced = flat.entries.per_sample_weights is not None or with_positions
        numbered = max(1, flat.entries.rows.shape[1]) if traced else bags_per_core
        if (rows := cores * max(numbered, bags_per_core)) > MAX_CALL_ROWS:
            raise ValueError(
                f"This batch has {rows:,} bags or weighted ids for one device's SparseCores, and "
                f"the limit is {MAX_CALL_ROWS:,}. Use a smaller batch or more devices."
            )

        passes = capacities.sizes.get("passes", 1)
        while True:
            result = self._sort(flat, passes, traced, numbered, capacities)
            if result.most_distinct <= self._most_distinct:
                break
            wanted = passes_for(passes * result.most_distinct, self._most_distinct)
            passes = max(wanted, 2 * capacities.sizes.get("passes", 0))  # rarely: it recompiles
        capacities.sizes["passes"] = passes

        ids = capacities.fit((passes, "ids"), result.most_ids)
        distinct = capacities.fit((passes, "distinct"), result.most_distinct, self._most_distinct)
        weights, id_positions = (
            _trace_back(flat, result, cores) if traced else (result.weights, None)
        )
        sizes = len(self.feature_shards), bags_per_core, max(ids, distinct), distinct
        entries = Entries(*cast(Any, (result.rows, result.bags, weights)))  # listed by pass
        return Call(entries, result.pointers, Limits(cores, self._partitions, *sizes)), id_positions

    def _sort(
        self, flat: Flat, passes: int, traced: bool, bags_per_core: int, capacities: Capacities
    ) -> Sorted:
        rows, bags, *_ = flat.entries
        counts = np.zeros((passes, len(rows), self._partitions), np.int32)
        run_on_ranges(functools.partial(_count, rows, flat.used, counts), len(rows), rows.size)
        needed = int(aligned(counts).sum(2).max()) + ALIGNMENT
        size = capacities.fit((passes, "buffer"), needed)

        ends = np.cumsum(counts.sum(2)).reshape(passes, -1)
        listed = [thread_scratch(ends[-1, -1], dtype, "listed") for dtype in (np.int32, np.int64)]
        sources = (rows, bags, flat.used, traced, bags_per_core, ends - counts.sum(2))
        run_on_ranges(functools.partial(_list, *sources, *listed), len(rows), rows.size)
        by_pass = list(zip(*(np.split(array, ends[:-1, -1]) for array in listed), strict=True))
        most_ids = int(counts.max())
        return preprocess(self.stack, self.own_devices, by_pass, bags_per_core, size, most_ids)


def _trace_back(flat: Flat, result: Sorted, cores: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Give the sorted entries their true bags, in place. Returns their weights and id positions."""
    devices, size = result.rows[0].shape
    shape = (devices, len(result.rows), size)
    weights = np.full(shape, flat.entries.per_sample_weights is None, np.float32)
    id_positions = None if flat.id_positions is None else np.full(shape, PADDING)
    for number, (places, pointers) in enumerate(zip(result.bags, result.pointers, strict=True)):
        wanted = [
            (flat.id_positions, id_positions),
            (flat.entries.per_sample_weights, weights),
        ]
        fields = [(values, out[:, number]) for values, out in wanted if values is not None]  # type: ignore[index]
        for values, out in (*fields, (flat.entries.bags, places)):
            work = functools.partial(_gather, values, places, pointers, out, cores)
            run_on_ranges(work, len(values), places.size)
    return weights, id_positions


@host_kernel
def _pass_of(row: int, passes: int) -> int:
    """Mixes the bits, so that ids with a common stride spread over the passes too."""
    mixed = np.uint64(row) * _GOLDEN_RATIO & _LOW_WORD
    mixed = (mixed ^ mixed >> np.uint64(16)) * _GOLDEN_RATIO & _LOW_WORD
    return np.uintp(mixed * np.uint64(passes) >> _WORD_BITS)  # type: ignore[return-value]


@host_kernel
def _count(rows: np.ndarray, used: np.ndarray, counts: np.ndarray, first: int, last: int) -> None:
    """The entries of some sources by pass, source and partition."""
    passes, _, partitions = counts.shape
    for source in range(first, last):
        for row in rows[source, : used[source]]:
            own = _pass_of(row, passes) if passes > 1 else np.uintp(0)
            counts[own, source, np.uintp(row & (partitions - 1))] += 1


@host_kernel
def _list(
    rows: np.ndarray,
    bags: np.ndarray,
    used: np.ndarray,
    traced: bool,
    bags_per_core: int,
    starts: np.ndarray,
    listed_rows: np.ndarray,
    listed_bags: np.ndarray,
    first: int,
    last: int,
) -> None:
    """List the entries of each pass and source from its start, with bags numbered globally."""
    for source in range(first, last):
        places, first_bag = starts[:, source].copy(), source * bags_per_core
        if len(places) == 1 and not traced:  # the usual case, in a loop that vectorises
            start = places[0]
            for at in range(used[source]):
                listed_rows[np.uintp(start + at)] = rows[source, at]
                listed_bags[np.uintp(start + at)] = first_bag + bags[source, at]
            continue
        for at in range(used[source]):
            own = _pass_of(rows[source, at], len(places))
            place = np.uintp(places[own])
            places[own] += 1
            listed_rows[place] = rows[source, at]
            listed_bags[place] = first_bag + (at if traced else bags[source, at])


@host_kernel
def _gather(
    values: np.ndarray,
    places: np.ndarray,
    pointers: np.ndarray,
    out: np.ndarray,
    cores: int,
    first: int,
    last: int,
) -> None:
    """Look up each sorted entry's place in its source's `values`."""
    for source in range(first, last):
        device, core = divmod(source, cores)
        start = base = core * places.shape[1] // cores
        for end in pointers[device].reshape(cores, -1)[core]:
            for at in range(np.uintp(start), np.uintp(base + end)):
                out[device, at] = values[source, np.uintp(places[device, at])]
            start = base + (end + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
