"""Strings that stay where they lie in a file's bytes, for kernels to read without a copy."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.kernel_cache import cached_njit


class Spans(NamedTuple):
    """String n is `data[bounds[n, 0] : bounds[n, 1]]`. An empty one stands for a null too."""

    data: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, text: pa.Array) -> "Spans":
        offsets, data = bytes_of(text.fill_null("") if text.null_count else text)
        return cls(data, np.stack([offsets[:-1], offsets[1:]], axis=1))

    def to_arrow(self) -> pa.Array:
        offsets, data = _join(*self)
        is_valid = np.packbits(offsets[1:] > offsets[:-1], bitorder="little")
        buffers = list(map(pa.py_buffer, (is_valid, offsets, data)))
        return pa.Array.from_buffers(pa.string(), len(self.bounds), buffers)

    def hold(self, lowest: int, highest: int) -> bool:
        """Whether any string has a byte in this range."""
        return _hold(*self, lowest, highest)


def bytes_of(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of an array of strings, and the bytes that they point into."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    return bounds, np.frombuffer(data or b"", np.uint8)


@cached_njit()
def _join(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.zeros(len(bounds) + 1, np.int32)
    for n in range(len(bounds)):
        offsets[n + 1] = offsets[n] + bounds[n, 1] - bounds[n, 0]
    joined, end = np.empty(offsets[-1], np.uint8), 0
    for n in range(len(bounds)):
        for at in range(np.uintp(bounds[n, 0]), np.uintp(bounds[n, 1])):
            joined[np.uintp(end)], end = data[at], end + 1
    return offsets, joined


@cached_njit()
def _hold(data: np.ndarray, bounds: np.ndarray, lowest: int, highest: int) -> bool:
    low, high, anywhere = np.uint8(lowest), np.uint8(highest), False
    for at in range(len(data)):  # far quicker than string by string, and mostly enough
        anywhere |= (data[at] >= low) & (data[at] <= high)
    for n in range(len(bounds) * anywhere):
        for at in range(bounds[n, 0], bounds[n, 1]):
            if low <= data[at] <= high:
                return True
    return False
