"""Gathers rows and sums them into bags, or multiplies them by their bags' gradients."""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.row_sums import sum_rows
from tpurec.embeddings.kernels.cpu.scalars import address_of, prefetch_bytes, vector_at
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.kernels.rounding import storage_dtype

BYTES_AHEAD = 12_288  # more than in an update, as most of these rows are repeats
_BAGS_AHEAD = 8


@scalars.kernel
def clear_empty_bags(out: np.ndarray, bags: np.ndarray) -> None:
    filled = np.zeros(len(out) + 1, np.bool_)  # the last stands for padding
    for entry in range(len(bags)):
        filled[min(np.uint32(bags[entry]), np.uint32(len(out)))] = True
    for bag in range(len(out)):
        if not filled[bag]:
            out[bag] = 0


@scalars.kernel
def add_rows(out: np.ndarray, is_filled: np.ndarray, bags: np.ndarray, rows: np.ndarray) -> None:
    """Add each row to its bag, or overwrite a bag that is not filled yet."""
    for at in range(len(bags)):
        if bags[at] == PADDING:
            continue
        upcoming = bags[min(at + _BAGS_AHEAD, len(bags) - 1)]
        prefetch_bytes(address_of(out) + upcoming * out.strides[0], out.strides[0])
        total, row, adds = out[bags[at]], rows[at], is_filled[bags[at]]
        for column in range(len(row) if adds else 0):
            total[column] += row[column]
        for column in range(0 if adds else len(row)):
            total[column] = row[column]
        is_filled[bags[at]] = True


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


@functools.cache
def weight_gradient_kernel(dtype: str) -> Callable[..., None]:
    """For the entries `start:stop`, the gradient of each one's weight."""
    load, ahead = scalars.CODECS[dtype][0], scalars.rows_ahead(BYTES_AHEAD, 0)
    stored = storage_dtype(dtype).type

    @scalars.specialised_kernel(dtype)
    def weight_gradients(
        out: np.ndarray,
        weight: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        gradients: np.ndarray,
        start: int,
        stop: int,
    ) -> None:
        address, stride, width = address_of(weight), weight.strides[0], gradients.shape[1]
        for at in range(start, stop):
            prefetch_bytes(address + rows[min(at + ahead, stop - 1)] * stride, stride)
            total = np.float32(0)
            if bags[at] != PADDING:
                row = vector_at(address + rows[at] * stride, width, stored)
                gradient = gradients[bags[at]]
                for column in range(width):
                    total += load(row[column]) * gradient[column]
            out[at] = total

    return weight_gradients
