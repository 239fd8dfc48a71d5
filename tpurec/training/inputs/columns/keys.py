"""Turns categorical values into 64-bit keys, the same in every process, run and file format.

Saved models depend on these functions, so a change to them is a new format of the run folder.
"""

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.files.records import bytes_of

MISSING = -1
NOT_HEXADECIMAL = -2
SPELLINGS = ("loose", "exact", "hexadecimal")

_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_SPACE, _QUOTE, _MINUS, _POINT, _ZERO, _NINE, _A, _UPPER_A, _UPPER_Z = b' "-.09aAZ'
_TO_LOWER = _A - _UPPER_A
_DIGITS = np.array(["0123456789abcdef".find(chr(byte).lower()) for byte in range(256)], np.int8)

_kernel = cached_njit()


def keys_of(text: pa.Array, spelling: str) -> np.ndarray:
    """The FNV-1a hash of each string, or with "hexadecimal" its value. An empty one is `MISSING`.

    "loose" passes over letter case, spaces and quotes around it, and a number's needless zeros.
    """
    if spelling == "loose" and bytes_of(text)[1].max(initial=0) > 127:
        text = pc.utf8_normalize(pc.utf8_lower(pc.utf8_trim_whitespace(text)), "NFKD")
    if spelling == "hexadecimal":
        keys = _read_hexadecimal(*bytes_of(text))
    else:
        keys = _hash(*bytes_of(text), spelling == "loose")
    return np.where(text.is_null().to_numpy(zero_copy_only=False), MISSING, keys)


@_kernel
def buckets_of(keys: np.ndarray, buckets: int) -> np.ndarray:
    """SplitMix64's finaliser comes first, so that keys in a pattern spread evenly."""
    rows = np.empty(len(keys), np.int64)
    for at, key in enumerate(keys):
        mixed = np.uint64(key)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        rows[at] = (mixed ^ (mixed >> np.uint64(31))) % np.uint64(buckets)
    return rows


@_kernel
def _hash(bounds: np.ndarray, data: np.ndarray, is_loose: bool) -> np.ndarray:
    keys = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(keys)):
        start, stop = np.int64(bounds[row]), np.int64(bounds[row + 1])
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
def _read_hexadecimal(bounds: np.ndarray, data: np.ndarray) -> np.ndarray:
    keys = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(keys)):
        start, stop = _trim(data, np.int64(bounds[row]), np.int64(bounds[row + 1]))
        key, is_valid = 0, stop - start <= 8
        for at in range(start, stop):
            digit = _DIGITS[data[np.uint64(at)]]
            key, is_valid = 16 * key + digit, is_valid & (digit >= 0)
        keys[row] = MISSING if start == stop else key if is_valid else NOT_HEXADECIMAL
    return keys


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
