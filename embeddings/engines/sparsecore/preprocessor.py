"""Sorts a batch's entries into the format of `calls`, as jax-tpu-embedding's preprocessor does.

That one takes no weights with ragged bags, and must be told its limits beforehand. Here one sort
gives the counts that size the buffers, for any number of passes. A test compares the two.
"""

import functools
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.kernels.cpu.threads import run_on_ranges, thread_scratch
from tpurec.embeddings.kernels.operands import PADDING, aligned_array
from tpurec.embeddings.packing.flattening import Flat, host_kernel
from tpurec.planners.spec.sparsecore import ALIGNMENT

_GOLDEN_RATIO = np.uint64(0x9E3779B9)
_LOW_WORD, _WORD_BITS = np.uint64(0xFFFFFFFF), np.uint64(32)
_ID_BITS = 31


class Counts(NamedTuple):
    """By [source, partition, pass]: the entries, those left once repeats merge, and their ids."""

    entries: np.ndarray
    merged: np.ndarray
    distinct: np.ndarray


class Operands(NamedTuple):
    """Arrays [pass, device, position]."""

    pointers: np.ndarray
    rows: np.ndarray
    bags: np.ndarray
    weights: np.ndarray
    id_positions: np.ndarray | None


class SortedEntries:
    """Each source's entries in a call's order. They are scratch, like the `flat` that they sort.

    A key holds an entry's partition, its row there and its bag. Equal keys merge into one entry,
    whose weight is their number. An entry with a weight or an id position of its own is *traced*:
    its key holds its place in `flat` instead of its bag, so it merges with no other.
    """

    def __init__(self, flat: Flat, partitions: int) -> None:
        self._flat, self._partitions = flat, partitions
        self._row_bits = _ID_BITS - (partitions.bit_length() - 1)
        rows, bags, weights, _ = flat.entries
        self.is_traced = weights is not None or flat.id_positions is not None
        self._keys = thread_scratch(rows.size, np.int64, "keys").reshape(rows.shape)

        def sort(first: int, last: int) -> None:
            for source in range(first, last):
                keys = self._keys[source, : flat.used[source]]
                _make_keys(rows[source], bags[source], self.is_traced, self._row_bits, keys)
                keys.sort()

        run_on_ranges(sort, len(rows), rows.size)

    def count(self, passes: int) -> Counts:
        keys = self._keys
        counts = Counts(*np.zeros((3, len(keys), self._partitions, passes), np.int32))
        work = functools.partial(_count, keys, self._flat.used, self._row_bits, *counts)
        run_on_ranges(work, len(keys), keys.size)
        return counts

    def write(self, counts: Counts, cores: int, size: int) -> Operands:
        """`size` is that of one core's buffer in one pass."""
        flat, (sources, partitions, passes) = self._flat, counts.entries.shape
        devices, given = sources // cores, flat.entries.per_sample_weights

        def buffer(dtype: type, by_device: bool = False) -> np.ndarray:
            if by_device:
                return aligned_array((devices, passes, cores * size), dtype).swapaxes(0, 1)
            return aligned_array((passes, devices, cores * size), dtype)

        lengths = np.pad(counts.merged, ((0, 0), (0, max(0, ALIGNMENT - partitions)), (0, 0)))
        padded = -(-lengths // ALIGNMENT) * ALIGNMENT
        starts = np.cumsum(padded, axis=1, dtype=np.int32) - padded
        if (starts + padded).max() > size:
            raise RuntimeError("SparseCore's buffer is too small. This is a bug in tpurec.")
        pointers = np.moveaxis(starts + lengths, 2, 0).reshape(passes, devices, -1)
        rows, bags, weights = buffer(np.int32), buffer(np.int32), buffer(np.float32, self.is_traced)
        id_positions = None if flat.id_positions is None else buffer(np.int32, by_device=True)

        def write(first: int, last: int) -> None:
            for source in range(first, last):
                device, core = divmod(source, cores)
                own = np.s_[:, device, core * size : (core + 1) * size]
                keys = self._keys[source, : flat.used[source]]
                spans = starts[source], lengths[source]
                _write(keys, self._row_bits, *spans, rows[own], bags[own], weights[own])
                if flat.id_positions is not None and id_positions is not None:
                    _trace(flat.id_positions[source], PADDING, *spans, bags[own], id_positions[own])
                if self.is_traced:
                    if given is None:
                        weights[own] = 1
                    else:
                        _trace(given[source], 0, *spans, bags[own], weights[own])
                    _trace(flat.entries.bags[source], PADDING, *spans, bags[own], bags[own])

        run_on_ranges(write, sources, self._keys.size)
        return Operands(np.ascontiguousarray(pointers), rows, bags, weights, id_positions)


@host_kernel
def _make_keys(
    ids: np.ndarray, bags: np.ndarray, is_traced: bool, row_bits: int, keys: np.ndarray
) -> None:
    for at in range(len(keys)):
        row = np.int64(ids[at]) >> (_ID_BITS - row_bits)
        partition = ids[at] - (row << (_ID_BITS - row_bits))
        keys[at] = (partition << row_bits | row) << 32 | (at if is_traced else bags[at])


@host_kernel
def _place_of(key: int, row_bits: int, passes: int) -> tuple[int, int, int]:
    """The partition, row and pass. Bits are mixed, so that ids with a stride spread too."""
    partition, row = key >> (32 + row_bits), key >> 32 & ((1 << row_bits) - 1)
    mixed = np.uint64(row << (_ID_BITS - row_bits) | partition) * _GOLDEN_RATIO & _LOW_WORD
    mixed = (mixed ^ mixed >> np.uint64(16)) * _GOLDEN_RATIO & _LOW_WORD
    own = mixed * np.uint64(passes) >> _WORD_BITS
    return np.uintp(partition), row, np.uintp(own)  # type: ignore[return-value]


@host_kernel
def _count(
    keys: np.ndarray,
    used: np.ndarray,
    row_bits: int,
    entries: np.ndarray,
    merged: np.ndarray,
    distinct: np.ndarray,
    first: int,
    last: int,
) -> None:
    for source in range(first, last):
        before = -1
        for at in range(used[source]):
            key = keys[source, at]
            partition, _, own = _place_of(key, row_bits, entries.shape[2])
            entries[source, partition, own] += 1
            merged[source, partition, own] += key != before
            distinct[source, partition, own] += key >> 32 != before >> 32
            before = key


@host_kernel
def _write(
    keys: np.ndarray,
    row_bits: int,
    starts: np.ndarray,
    lengths: np.ndarray,
    rows: np.ndarray,
    bags: np.ndarray,
    weights: np.ndarray,
) -> None:
    """One source's entries, and the gaps behind its partitions."""
    ends, before, repeats = starts.copy(), -1, 0
    for key in keys:
        partition, row, own = _place_of(key, row_bits, len(rows))
        ends[partition, own] += key != before
        at, repeats, before = np.uintp(ends[partition, own] - 1), repeats * (key == before) + 1, key
        rows[own, at], bags[own, at], weights[own, at] = row, key & 0xFFFFFFFF, repeats
    for (_, own), end in np.ndenumerate(ends):
        for gap in range(end, end + -end % ALIGNMENT):
            rows[own, gap], bags[own, gap], weights[own, gap] = PADDING, PADDING, np.nan


@host_kernel
def _trace(
    values: np.ndarray,
    elsewhere: int,
    starts: np.ndarray,
    lengths: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
) -> None:
    """Look up each entry's place in its source's `values`."""
    for own in range(len(places)):
        end = 0
        for partition in range(len(starts)):
            start = starts[partition, own]
            out[own, end:start] = elsewhere
            end = start + lengths[partition, own]
            for at in range(np.uintp(start), np.uintp(end)):
                out[own, at] = values[np.uintp(places[own, at])]
        out[own, end:] = elsewhere
