"""Gathers rows and sums them into bags."""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.row_sums import ROW_SUMMERS
from tpurec.embeddings.kernels.operands import PADDING


@scalars.inlined
def _part_boundary(bags: np.ndarray, part: int, parts: int) -> int:
    """Parts get equal numbers of entries, but never share a bag."""
    end = len(bags)
    while end and bags[end - 1] == PADDING:
        end -= 1
    at = end * part // parts
    while 0 < at < end and bags[at] == bags[at - 1]:
        at += 1
    return at


@scalars.inlined
def _clear_empty_bags(
    out: np.ndarray, bags: np.ndarray, scratch: np.ndarray, part: int, parts: int
) -> None:
    filled = scratch.view(np.uint8)[: len(out)]
    filled[:] = 0
    for entry in range(len(bags)):
        if bags[entry] != PADDING:
            filled[np.uint32(bags[entry])] = 1
    for bag in range(len(out) * part // parts, len(out) * (part + 1) // parts):
        if not filled[bag]:
            out[bag] = 0


@functools.cache
def pooling_kernel(dtype: str) -> Callable[..., None]:
    sum_rows = ROW_SUMMERS[dtype]
    sources = scalars.SOURCES

    @scalars.kernel
    def pool(
        out: np.ndarray,
        weight: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        gains: np.ndarray,
        scratch: np.ndarray,
        part: int,
        parts: int,
    ) -> None:
        _ = sources
        _clear_empty_bags(out, bags, scratch, part, parts)
        start, end = _part_boundary(bags, part, parts), _part_boundary(bags, part + 1, parts)
        while start < end:
            bag, stop = bags[start], start + 1
            while stop < end and bags[stop] == bag:
                stop += 1
            if bag != PADDING:
                sum_rows(out[bag], weight, rows, gains, start, stop)
            start = stop

    return pool
