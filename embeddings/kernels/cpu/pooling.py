"""Gathers rows and sums them into bags."""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.row_sums import sum_rows
from tpurec.embeddings.kernels.cpu.scalars import address_of, prefetch_bytes
from tpurec.embeddings.kernels.operands import PADDING

BYTES_AHEAD = 24_576  # more than in an update, as most of these rows are repeats


@scalars.kernel
def clear_empty_bags(out: np.ndarray, bags: np.ndarray) -> None:
    filled = np.zeros(len(out) + 1, np.bool_)  # the last stands for padding
    for entry in range(len(bags)):
        filled[min(np.uint32(bags[entry]), np.uint32(len(out)))] = True
    for bag in range(len(out)):
        if not filled[bag]:
            out[bag] = 0


@scalars.inlined
def _part_boundary(bags: np.ndarray, part: int, parts: int) -> int:
    """Parts get equal numbers of entries, but never share a bag."""
    at = len(bags) * part // parts
    while 0 < at < len(bags) and bags[at] == bags[at - 1] != PADDING:
        at += 1
    return at


@functools.cache
def pooling_kernel(dtype: str, fixed_width: int) -> Callable[..., None]:
    ahead = scalars.rows_ahead(BYTES_AHEAD, fixed_width)

    @scalars.specialised_kernel(dtype, fixed_width)
    def pool(
        out: np.ndarray,
        weight: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        per_sample_weights: np.ndarray,
        parts: int,
        part: int,
    ) -> None:
        start, end = _part_boundary(bags, part, parts), _part_boundary(bags, part + 1, parts)
        width, target = fixed_width or out.shape[1], address_of(out)
        source = address_of(weight), weight.strides[0], rows, per_sample_weights
        while start < end:
            bag, stop = bags[np.uintp(start)], start + 1
            while stop < end and bags[np.uintp(stop)] == bag:
                stop += 1
            if bag != PADDING:
                upcoming = bags[np.uintp(min(stop + ahead, end - 1))]
                prefetch_bytes(target + 4 * width * upcoming, 4 * width)
                own = target + 4 * width * bag, width
                sum_rows(own, source, (start, stop), dtype, fixed_width, ahead)
            start = stop

    return pool
