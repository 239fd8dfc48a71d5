"""Turns categorical values into 64-bit keys, the same in every process, run and file format.

Saved models depend on these functions, so a change to them is a new format of the run folder.
"""

from collections.abc import Sequence

import numba
import numpy as np
import pyarrow.compute as pc

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.columns.digits import EMPTY, OTHER, read_short
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.inputs.instructions import high_product

MISSING, NOT_HEXADECIMAL = EMPTY, OTHER
SPELLINGS = ("loose", "exact", "hexadecimal")

_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_SPACE, _QUOTE, _MINUS, _POINT, _ZERO, _NINE, _A, _UPPER_A, _UPPER_Z = b' "-.09aAZ'
_TO_LOWER = _A - _UPPER_A

_kernel = cached_njit()


def keys_of(text: Spans, spelling: str) -> np.ndarray:
    """The FNV-1a hash of each string, or with "hexadecimal" its value. An empty one is `MISSING`.

    "loose" passes over letter case, spaces and quotes around it, and a number's needless zeros.
    """
    if spelling == "hexadecimal":
        keys = read_short(*text, 16)
        return read_short(text.data, _trimmed(*text), 16) if keys.min(initial=0) == OTHER else keys
    if spelling == "loose" and text.hold(128, 255):
        lower = pc.utf8_lower(pc.utf8_trim_whitespace(text.to_arrow()))
        text = Spans.of(pc.utf8_normalize(lower, "NFKD"))
    return _hash(*text, spelling == "loose")


def table_rows(
    keys: np.ndarray, buckets: Sequence[int | None], vocabularies: Sequence[np.ndarray]
) -> np.ndarray:
    """The rows, as [sample, column], of keys that are [column, sample].

    A column with `buckets` is hashed into so many rows, and the others have vocabularies. In place
    of one, a hashed column may have a bit for each row that training has reached. Row 0 is then for
    the values that fall in no such row.
    """
    rows = np.empty(keys.shape[::-1], np.int64)
    _fill_buckets(keys, np.array([own or 0 for own in buckets], np.uint64), rows)
    for column, (own, vocabulary) in enumerate(zip(keys, vocabularies, strict=True)):
        if not buckets[column]:
            after = np.searchsorted(vocabulary, own, side="right")
            rows[:, column] = after * (vocabulary[after - 1] == own) if len(vocabulary) else 0
        elif len(vocabulary):
            _keep_reached(rows[:, column], vocabulary)
    return rows


def reached_rows(keys: np.ndarray, buckets: int) -> np.ndarray:
    """The rows whose bits `table_rows` needs to be set for these keys."""
    return np.maximum(table_rows(keys[None], [buckets], [np.empty(0)]).ravel(), 1)


@_kernel
def _keep_reached(rows: np.ndarray, bits: np.ndarray) -> None:
    for at in range(len(rows)):
        row = max(rows[at], 1)
        rows[at] = row * (bits[row >> 6] >> (row & 63) & 1)


@_kernel
def _fill_buckets(keys: np.ndarray, buckets: np.ndarray, rows: np.ndarray) -> None:
    """SplitMix64's finaliser comes first, so that keys in a pattern spread evenly."""
    for column, size in enumerate(buckets):
        if not size:
            continue
        inverse = ~np.uint64(0) // size
        for at in range(len(rows)):
            mixed = np.uint64(keys[column, at])
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            mixed ^= mixed >> np.uint64(31)
            rest = mixed - high_product(mixed, inverse) * size  # Barrett's modulo, with no division
            rows[at, column] = min(rest, rest - size)


@_kernel
def _hash(data: np.ndarray, bounds: np.ndarray, is_loose: bool) -> np.ndarray:
    keys = np.empty(len(bounds), np.int64)
    for row in range(len(keys)):
        start, stop = np.int64(bounds[row, 0]), np.int64(bounds[row, 1])
        key = _FNV_START
        if is_loose:
            start, stop = _trim(data, start, stop)
            if stop - start > 1 and data[start] == _MINUS:
                key, start = (key ^ np.uint64(_MINUS)) * _FNV_PRIME, start + 1
            start, stop = _trim_zeros(data, start, stop)
        for at in range(start, stop):
            is_upper = is_loose & (data[at] >= _UPPER_A) & (data[at] <= _UPPER_Z)
            key = (key ^ np.uint64(data[at] + _TO_LOWER * is_upper)) * _FNV_PRIME
        keys[row] = np.int64(key) if start < stop else MISSING
    return keys


@_kernel
def _trimmed(data: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    inner = np.empty_like(bounds)
    for n in range(len(bounds)):
        inner[n, 0], inner[n, 1] = _trim(data, np.int64(bounds[n, 0]), np.int64(bounds[n, 1]))
    return inner


@numba.njit
def _is_padding(byte: int) -> bool:
    return (byte <= _SPACE) | (byte == _QUOTE)


@numba.njit
def _trim(data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and _is_padding(data[np.uint64(start)]):
        start += 1
    while start < stop and _is_padding(data[np.uint64(stop - 1)]):
        stop -= 1
    return start, stop


@numba.njit
def _trim_zeros(data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """0260.50 is 260.5, and 260.0 is 260. What is no number stays as it is."""
    point = stop
    for at in range(start, stop):
        if data[at] == _POINT and point == stop and at > start:
            point = at
        elif not _ZERO <= data[at] <= _NINE:
            return start, stop
    while stop > point and (data[stop - 1] == _ZERO or stop - 1 == point):
        stop -= 1
    while start + 1 < point and data[start] == _ZERO:
        start += 1
    return start, stop
