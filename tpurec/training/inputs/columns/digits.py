"""Reads decimal and hexadecimal integers, eight digits at a time where they are plain."""

import numba
import numpy as np

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.instructions import word_at

EMPTY, OTHER = -1, -2

_MINUS, _ZERO = b"-0"
_EACH_BYTE = 0x0101010101010101
_MAX_DIGITS = 15
"""Of an integer that is exact in float64, so that it is rounded only once."""


@cached_njit()
def read_short(data: np.ndarray, bounds: np.ndarray, base: int) -> np.ndarray:
    """The value of each string that is 1 to 8 digits and nothing else, or `EMPTY` or `OTHER`."""
    words = np.empty(len(bounds), np.int64)
    for n in range(len(bounds)):
        start, stop = bounds[n, 0], bounds[n, 1]
        if stop >= 8:
            words[n] = word_at(data, stop - 8)
        else:
            words[n] = 0
            for at in range(start, stop):
                words[n] |= np.int64(data[at]) << 8 * (at + 8 - stop)
    ends = bounds.reshape(-1)
    for n in range(len(words)):  # without a branch, so that it is vectorised
        size = np.int64(ends[2 * n + 1] - ends[2 * n])
        own = -1 << (8 * (8 - size) & 63)
        word = words[n] & own | _ZERO * _EACH_BYTE & ~own
        letters = _within(word | 0x20 * _EACH_BYTE, ord("a"), ord("a") + base - 11)
        is_valid = (_within(word, _ZERO, _ZERO + 9) | letters == _EACH_BYTE) & (size <= 8)
        value = (word & 15 * _EACH_BYTE) + 9 * letters
        value = (value * base + (value >> 8)) & 0x00FF00FF00FF00FF
        value = (value * base**2 + (value >> 16)) & 0x0000FFFF0000FFFF
        value = (value * base**4 + (value >> 32)) & 0xFFFFFFFF
        words[n] = EMPTY if size == 0 else value if is_valid else OTHER
    return words


@numba.njit(inline="always")
def _within(word: int, lowest: int, highest: int) -> int:
    """1 in each byte that is in this range of ASCII, and 0 in the others."""
    low = np.uint64(word & 127 * _EACH_BYTE)
    reaches = low + np.uint64((128 - lowest) * _EACH_BYTE)
    passes = low + np.uint64((127 - highest) * _EACH_BYTE)
    return (np.int64(reaches & ~passes) & ~word) >> 7 & _EACH_BYTE  # type: ignore[return-value]


@cached_njit()
def read_integers(data: np.ndarray, bounds: np.ndarray) -> np.ndarray | None:
    """As float32, with NaN for an empty string. `None` if any string is something else."""
    short, numbers = read_short(data, bounds, 10), np.empty(len(bounds), np.float32)
    for n in range(len(short)):
        numbers[n] = np.nan if short[n] == EMPTY else short[n]
    for n in range(len(short)):
        if short[n] == OTHER:
            start, stop = bounds[n, 0], bounds[n, 1]
            is_negative = stop - start > 1 and data[start] == _MINUS
            number, is_valid = 0, stop - start - is_negative <= _MAX_DIGITS
            for at in range(start + is_negative, stop):
                digit = data[at] - _ZERO
                number, is_valid = 10 * number + digit, is_valid & (0 <= digit <= 9)
            if not is_valid:
                return None
            numbers[n] = -np.float32(number) if is_negative else np.float32(number)
    return numbers
