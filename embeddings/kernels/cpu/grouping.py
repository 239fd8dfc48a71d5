"""Groups one thread's share of the entries by row."""

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.operands import PADDING

_SAMPLE_SIZE = 251
_BLOCK = 512
_DIGIT_BITS = np.uint64(11)
_DIGIT_MASK = np.uint64(2**11 - 1)
_HALF = np.uint64(32)
_ONE = np.uint64(1)


def scratch_size(entries: int) -> int:
    """The uint64s that `group_by_row` works in."""
    return 3 * (entries + 2)


@scalars.kernel
def _part_rows(rows: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    """A range of rows that holds about an equal share of the entries, judged by a sample."""
    if parts == 1:
        return 0, int(PADDING)
    ordered = np.zeros(_SAMPLE_SIZE + 1, np.int64)
    count = 0
    for row in rows[:: len(rows) // _SAMPLE_SIZE + 1]:
        if row != PADDING:  # an insertion sort, as Numba takes seconds to compile np.sort
            at = count
            while at and ordered[at - 1] > row:
                ordered[at] = ordered[at - 1]
                at -= 1
            ordered[at] = row
            count += 1
    first = ordered[count * part // parts] if part else 0
    return first, ordered[count * (part + 1) // parts] if part + 1 < parts else int(PADDING)


@scalars.kernel
def _radix_pass(keys: np.ndarray, ordered: np.ndarray, shift: np.uint64) -> None:
    cursors = np.zeros(_DIGIT_MASK + _ONE, np.uint32)
    for at in range(len(keys)):
        cursors[keys[at] >> shift & _DIGIT_MASK] += 1
    total = 0
    for digit in range(len(cursors)):
        cursors[digit], total = total, total + cursors[digit]
    for at in range(len(keys)):
        key = keys[at]
        place = cursors[key >> shift & _DIGIT_MASK]
        cursors[key >> shift & _DIGIT_MASK] = place + 1
        ordered[place] = key


@scalars.kernel
def group_by_row(
    rows: np.ndarray,
    bags: np.ndarray,
    gains: np.ndarray,
    num_rows: int,
    scratch: np.ndarray,
    part: int,
    parts: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows, where each one's entries start, and the entries' bags and gains.

    The sort is stable, so sums do not depend on the number of threads.
    """
    size = len(rows) + 2
    keys, spare, results = scratch[:size], scratch[size : 2 * size], scratch[2 * size : 3 * size]
    bounds = _part_rows(rows, part, parts)
    first, stop = np.int32(bounds[0]), np.int32(bounds[1])
    count = np.uint64(0)
    for start in range(0, len(rows), _BLOCK):
        block, inside = rows[start : start + _BLOCK], 0
        for at in range(len(block)):  # vectorised, to pass quickly over other parts' tables
            inside |= (first <= block[at]) & (block[at] < stop)
        for entry in range(start, start + len(block) if inside else start):
            row, payload = rows[np.uintp(entry)], entry if len(gains) else bags[np.uintp(entry)]
            keys[count] = np.uint64(row) << _HALF | np.uint64(payload)
            count += np.uint64((first <= row) & (row < stop))
    shift = _HALF
    while shift < 64 and np.uint64(num_rows - 1) >> (shift - _HALF):
        _radix_pass(keys[:count], spare, shift)
        keys, spare = spare, keys
        shift += _DIGIT_BITS

    distinct, starts = results.view(np.int32)[:size], results.view(np.int32)[size:]
    sorted_bags = spare.view(np.int32)[:count]
    sorted_gains = spare.view(np.float32)[size : size + (np.int64(count) if len(gains) else 0)]
    found, previous = np.uint64(0), np.int32(-1)
    for at in range(count):
        row, payload = np.int32(keys[at] >> _HALF), np.int64(np.uint32(keys[at]))
        distinct[found], starts[found] = row, at
        found += np.uint64(row != previous)
        previous = row
        sorted_bags[at] = bags[payload] if len(gains) else np.int32(payload)
        if len(gains):
            sorted_gains[at] = gains[payload]
    starts[found] = count
    return distinct[:found], starts, sorted_bags, sorted_gains
