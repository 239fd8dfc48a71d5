"""Groups one thread's share of the entries by row."""

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.operands import PADDING

_SAMPLE_SIZE = 251
_BLOCK = 512
_MOST_DIGIT_BITS = 11
_HALF = np.uint64(32)
_ONE = np.uint64(1)


def scratch_size(entries: int) -> int:
    """The uint64s that `group_by_row` works in."""
    return 3 * (entries + 2)


def cut_rows(rows: np.ndarray, starts: np.ndarray, num_rows: int, parts: int) -> list[int]:
    """The bounds of ranges that hold about equal shares of the entries, judged by a sample.

    A bound that is near a table's start moves there, so that one part alone reads its entries.
    """
    sample = np.sort(rows[:: len(rows) // _SAMPLE_SIZE + 1]) if parts > 1 else rows[:0]
    return _bounds(sample, starts, num_rows, parts).tolist()


@scalars.kernel
def _bounds(sample: np.ndarray, starts: np.ndarray, num_rows: int, parts: int) -> np.ndarray:
    count = len(sample)
    while count and sample[count - 1] == PADDING:
        count -= 1
    bounds, slack = np.full(parts + 1, num_rows), count // (3 * parts)
    bounds[0] = 0
    for part in range(1, parts if count else 0):
        at = count * part // parts
        low, high = sample[max(0, at - slack)], sample[min(count - 1, at + slack)]
        bound = sample[at]
        for start in starts:
            bound = start if low <= start <= high else bound
        bounds[part] = max(bound, bounds[part - 1])
    return bounds


@scalars.inlined
def _radix_pass(keys: np.ndarray, ordered: np.ndarray, shift: np.uint64, bits: np.uint64) -> None:
    cursors, mask = np.zeros(_ONE << bits, np.uint32), (_ONE << bits) - _ONE
    for at in range(len(keys)):
        cursors[keys[at] >> shift & mask] += 1
    total = 0
    for digit in range(len(cursors)):
        cursors[digit], total = total, total + cursors[digit]
    for at in range(len(keys)):
        key = keys[at]
        place = cursors[key >> shift & mask]
        cursors[key >> shift & mask] = place + 1
        ordered[place] = key


@scalars.kernel
def group_by_row(
    rows: np.ndarray,
    bags: np.ndarray,
    weights: np.ndarray,
    first: int,
    stop: int,
    scratch: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows in `first:stop`, where their entries start, and their bags and weights.

    The sort is stable, so sums do not depend on the number of threads.
    """
    size, low, span = len(rows) + 2, np.int32(first), np.uint32(stop - first)
    keys, spare, results = scratch[:size], scratch[size : 2 * size], scratch[2 * size : 3 * size]
    count = np.uint64(0)
    for start in range(0, len(rows), _BLOCK):
        block, inside = rows[start : start + _BLOCK], np.int32(0)
        for at in range(len(block)):  # vectorised, to pass quickly over other parts' tables
            inside = np.int32(inside + (np.uint32(block[at] - low) < span))
        if inside == len(block) and not len(weights):  # vectorised too
            own_keys, own_bags = keys[count:], bags[start:]
            for at in range(len(block)):
                own_keys[at] = np.uint64(block[at] - low) << _HALF | np.uint64(own_bags[at])
            count += np.uint64(inside)
            continue
        for entry in range(start, start + len(block) if inside else start):
            within = np.uint32(rows[np.uintp(entry)] - low)
            payload = entry if len(weights) else bags[np.uintp(entry)]
            keys[count] = np.uint64(within) << _HALF | np.uint64(payload)
            count += np.uint64(within < span)
    bits = 1
    while (stop - first - 1) >> bits > 0:
        bits += 1
    passes = -(-bits // _MOST_DIGIT_BITS)
    digit_bits = np.uint64(-(-bits // passes))
    for digit in range(passes):
        _radix_pass(keys[:count], spare, _HALF + np.uint64(digit) * digit_bits, digit_bits)
        keys, spare = spare, keys

    distinct, starts = results.view(np.int32)[:size], results.view(np.int32)[size:]
    sorted_bags = spare.view(np.int32)[:count]
    sorted_weights = spare.view(np.float32)[size : size + (np.int64(count) if len(weights) else 0)]
    found, previous = np.uint64(0), np.int32(-1)
    for at in range(count):
        row = np.int32(np.int32(keys[at] >> _HALF) + low)
        distinct[found], starts[found] = row, at
        found += np.uint64(row != previous)
        previous, sorted_bags[at] = row, np.int32(keys[at])
    starts[found] = count
    for at in range(len(sorted_weights)):
        origin = np.uint32(sorted_bags[at])
        sorted_bags[at], sorted_weights[at] = bags[origin], weights[origin]
    return distinct[:found], starts, sorted_bags, sorted_weights
