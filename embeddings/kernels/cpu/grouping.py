"""Groups one thread's share of the entries by row."""

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.operands import PADDING

Groups = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The distinct rows, where the entries of each start, and those entries' bags and weights."""

SEGMENT = np.dtype(
    [
        (field, np.int64)
        for field in ("start", "stop", "shift", "device", "piece", "column", "num_bags")
    ]
)
"""The groups `start:stop`, whose rows plus `shift` are those of one piece on one device.

With `num_bags`, their bags are rows of a copy of so many gradients, from element `column` on.
"""

_SAMPLE_SIZE = 251
_BLOCK = 512
_DIGIT_BITS = (5, 11)
_SLACK = 32
_HALF = np.uint64(32)
_ONE = np.uint64(1)


def scratch_size(entries: int) -> int:
    """The uint64s that `split_scratch` divides."""
    return 5 * (entries + _SLACK)


@scalars.inlined
def split_scratch(
    scratch: np.ndarray, is_weighted: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Groups]:
    """Room for keys, for as many again, for the entries' bags and weights, and for no groups."""
    size = len(scratch) // 5
    words, floats = scratch[2 * size :].view(np.int32), scratch[2 * size :].view(np.float32)
    weights = floats[4 * size : 4 * size + size * is_weighted]
    groups = words[:size], words[size : 2 * size], words[2 * size : 3 * size], weights
    groups[1][0] = 0
    keys, spare = scratch[:size], scratch[size : 2 * size]
    return keys, spare, words[3 * size : 4 * size], floats[5 * size :], groups


@scalars.inlined
def used_groups(groups: Groups, count: int) -> Groups:
    rows, starts, bags, weights = groups
    return rows[:count], starts[: count + 1], bags[: starts[count]], weights


@scalars.inlined
def first_group_from(row: int, groups: Groups, start: int, stop: int) -> int:
    """The first of the groups `start:stop` whose row is not below `row`."""
    while start < stop:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if groups[0][middle] < row else (start, middle)
    return start


@scalars.inlined
def key_of(row: int, payload: int) -> np.uint64:
    """The payload is the entry's bag or, where entries have weights, its number."""
    return np.uint64(row) << _HALF | np.uint64(np.uint32(payload))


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
def _count_digits(keys: np.ndarray, shift: np.uint64, bits: np.uint64) -> np.ndarray:
    """Of two digits at once, which takes little longer than one."""
    counts, mask = np.zeros((2, 1 << np.int64(bits)), np.uint32), (_ONE << bits) - _ONE
    low, high = counts[0], counts[1]
    for at in range(len(keys)):
        digits = keys[at] >> shift
        low[digits & mask] += 1
        high[digits >> bits & mask] += 1
    return counts


@scalars.inlined
def _radix_pass(
    keys: np.ndarray, ordered: np.ndarray, shift: np.uint64, cursors: np.ndarray
) -> None:
    mask, total = np.uint64(len(cursors) - 1), 0
    for digit in range(len(cursors)):
        cursors[digit], total = total, total + cursors[digit]
    for at in range(len(keys)):
        key = keys[at]
        place = cursors[key >> shift & mask]
        cursors[key >> shift & mask] = place + 1
        ordered[place] = key


@scalars.inlined
def _bit_length(number: int) -> int:
    bits = 1
    while number >> bits > 0:
        bits += 1
    return bits


@scalars.kernel
def group_keys(entries: tuple[np.ndarray, ...], num_rows: int, groups: Groups, found: int) -> int:
    """Add to the `found` groups those of some keys, and return the new number.

    `entries` are the keys, room for as many, and the bags and weights that payloads may number.
    The sort is stable, so sums do not depend on the number of threads.
    """
    keys, spare, bags, weights = entries
    count, bits = len(keys), _bit_length(num_rows - 1)
    passes = -(-bits // min(max(_bit_length(count), _DIGIT_BITS[0]), _DIGIT_BITS[1]))
    digit_bits = np.uint64(-(-bits // passes))
    for digit in range(passes):
        shift = _HALF + np.uint64(digit) * digit_bits
        if digit % 2 == 0:
            counts = _count_digits(keys[:count], shift, digit_bits)
        _radix_pass(keys[:count], spare, shift, counts[digit % 2])
        keys, spare = spare, keys

    distinct, starts, first = groups[0], groups[1], groups[1][found]
    sorted_bags, sorted_weights = groups[2][first:], groups[3][first:]
    place, previous = np.uintp(found), np.int32(-1)
    for at in range(count):
        row = np.int32(keys[at] >> _HALF)
        distinct[place], starts[place] = row, first + at
        place += np.uintp(row != previous)
        previous, sorted_bags[at] = row, np.int32(keys[at])
    starts[place] = first + count
    for at in range(count if len(groups[3]) else 0):
        origin = np.uint32(sorted_bags[at])
        sorted_bags[at], sorted_weights[at] = bags[origin], weights[origin]
    return int(np.int64(place))


@scalars.kernel
def group_by_row(
    rows: np.ndarray,
    bags: np.ndarray,
    weights: np.ndarray,
    piece_starts: np.ndarray,
    first: int,
    stop: int,
    scratch: np.ndarray,
) -> tuple[np.ndarray, Groups]:
    """The segments and groups of one device's entries whose rows are in `first:stop`."""
    low, span, count = np.int32(first), np.uint32(stop - first), np.uint64(0)
    keys, spare, _, _, groups = split_scratch(scratch, len(weights) > 0)
    for start in range(0, len(rows), _BLOCK):
        block, inside = rows[start : start + _BLOCK], np.int32(0)
        for at in range(len(block)):  # vectorised, to pass quickly over other parts' tables
            inside = np.int32(inside + (np.uint32(block[at] - low) < span))
        if inside == len(block) and not len(weights):  # vectorised too
            own_keys, own_bags = keys[count:], bags[start:]
            for at in range(len(block)):
                own_keys[at] = key_of(block[at] - low, own_bags[at])
            count += np.uint64(inside)
            continue
        for entry in range(start, start + len(block) if inside else start):
            within = np.uint32(rows[np.uintp(entry)] - low)
            keys[count] = key_of(within, entry if len(weights) else bags[np.uintp(entry)])
            count += np.uint64(within < span)
    found = group_keys((keys[:count], spare, bags, weights), stop - first, groups, 0)
    return _by_piece(groups, found, piece_starts, first)


@scalars.kernel
def group_untouched(
    is_touched: np.ndarray, piece_starts: np.ndarray, first: int, stop: int, scratch: np.ndarray
) -> tuple[np.ndarray, Groups]:
    """As `group_by_row`, with a group of no entries for each of the other rows."""
    groups, found = split_scratch(scratch, False)[-1], 0
    for row in range(first, stop):
        groups[0][found], groups[1][found + 1] = row - first, 0
        found += not is_touched[row]
    return _by_piece(groups, found, piece_starts, first)


@scalars.inlined
def _by_piece(
    groups: Groups, found: int, piece_starts: np.ndarray, first: int
) -> tuple[np.ndarray, Groups]:
    segments, end = np.zeros(len(piece_starts), SEGMENT), found
    for piece in range(len(segments) - 1, -1, -1):
        segment = segments[piece]
        segment["start"] = first_group_from(piece_starts[piece] - first, groups, 0, end)
        segment["stop"], segment["piece"], segment["shift"] = end, piece, first
        end = segment["start"]
    return segments, used_groups(groups, found)
