"""Gathers rows and sums them into bags."""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.row_sums import ROW_SUMMERS
from tpurec.embeddings.kernels.operands import PADDING

_PREFETCH_ENTRIES = 30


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
def pooling_kernel(dtype: str) -> Callable[..., None]:
    sum_rows = ROW_SUMMERS[dtype]

    @scalars.specialised_kernel(dtype)
    def pool(
        out: np.ndarray,
        weight: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        gains: np.ndarray,
        part: int,
        parts: int,
    ) -> None:
        start, end = _part_boundary(bags, part, parts), _part_boundary(bags, part + 1, parts)
        while start < end:
            bag, stop = bags[start], start + 1
            while stop < end and bags[stop] == bag:
                stop += 1
            if bag != PADDING:
                scalars.prefetch_row(out, bags[min(stop + _PREFETCH_ENTRIES, end - 1)])
                sum_rows(out[bag], weight, rows, gains, start, stop)
            start = stop

    return pool
