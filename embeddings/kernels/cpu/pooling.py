"""Gathers rows and sums them into bags."""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.scalars import PREFETCH_DISTANCE, prefetch_row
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
def _clear_empty_bags(out: np.ndarray, bags: np.ndarray, part: int, parts: int) -> None:
    filled = np.zeros(len(out), np.bool_)
    for bag in bags:
        if bag != PADDING:
            filled[bag] = True
    for bag in range(len(out) * part // parts, len(out) * (part + 1) // parts):
        if not filled[bag]:
            out[bag] = 0


@functools.cache
def pooling_kernel(dtype: str) -> Callable[..., None]:
    load, _ = scalars.CODECS[dtype]
    sources = scalars.SOURCES

    @scalars.kernel
    def pool(
        out: np.ndarray,
        weight: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        gains: np.ndarray,
        part: int,
        parts: int,
    ) -> None:
        _ = sources
        _clear_empty_bags(out, bags, part, parts)
        width, previous = weight.shape[1], PADDING
        stop = _part_boundary(bags, part + 1, parts)
        for entry in range(_part_boundary(bags, part, parts), stop):
            if bags[entry] == PADDING:
                continue
            if entry + PREFETCH_DISTANCE < stop:
                prefetch_row(weight, rows[entry + PREFETCH_DISTANCE])
            row, bag = np.uintp(rows[entry]), np.uintp(bags[entry])
            gain = gains[entry] if len(gains) else np.float32(1)
            if bags[entry] == previous:
                for column in range(width):
                    out[bag, column] += gain * load(weight[row, column])
            else:
                for column in range(width):
                    out[bag, column] = gain * load(weight[row, column])
            previous = bags[entry]

    return pool
