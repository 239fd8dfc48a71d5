"""Sums the gradients of each touched row, and steps it in place."""

import functools
from collections.abc import Callable

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tpurec.embeddings.formulas import FORMULAS, ZERO, Settings, effective_gradient
from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.scalars import PREFETCH_DISTANCE, prefetch_row
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.precision import GRIDS, round_randomly
from tpurec.planners.tables import OPTIMIZER_STATE

_NUM_SETTINGS = len(Settings._fields)
_DIGIT_BITS = 11
_DIGIT_MASK = 2**_DIGIT_BITS - 1
_ENTRY_MASK = 2**32 - 1


@scalars.kernel
def _part_rows(rows: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    """A range of rows that holds about an equal share of the entries, judged by a sample."""
    sample = rows[:: len(rows) // 509 + 1]
    used = np.zeros(len(sample) + 1, np.int64)
    count = 0
    for row in sample:
        if row != PADDING:
            at = count
            while at and used[at - 1] > row:
                used[at] = used[at - 1]
                at -= 1
            used[at] = row
            count += 1
    first = used[count * part // parts] if part else 0
    return first, used[count * (part + 1) // parts] if part + 1 < parts else np.int64(PADDING)


@scalars.kernel
def _sorted_keys(rows: np.ndarray, num_rows: int, part: int, parts: int) -> np.ndarray:
    """This part's `row << 32 | entry`, radix-sorted, so sums do not depend on the thread count."""
    first, stop = _part_rows(rows, part, parts)
    keys = np.empty(len(rows) + 1, np.int64)
    count = 0
    for entry in range(len(rows)):
        row = np.int64(rows[entry])
        keys[count] = row << 32 | entry
        count += (first <= row) & (row < stop)
    keys, spare = keys[:count], np.empty(count, np.int64)
    shift = 32
    while (num_rows - 1) >> (shift - 32):
        cursors = np.zeros(_DIGIT_MASK + 2, np.int64)
        for key in keys:
            cursors[(key >> shift & _DIGIT_MASK) + 1] += 1
        for digit in range(_DIGIT_MASK):
            cursors[digit + 1] += cursors[digit]
        for key in keys:
            digit = key >> shift & _DIGIT_MASK
            spare[cursors[digit]] = key
            cursors[digit] += 1
        keys, spare = spare, keys
        shift += _DIGIT_BITS
    return keys


@functools.cache
def update_kernel(optimizer: str, dtype: str) -> Callable[..., None]:
    step, terms, num_terms = FORMULAS[optimizer]
    has_m = "first" in OPTIMIZER_STATE[optimizer]
    v_per_element = OPTIMIZER_STATE[optimizer].get("second") == "element"
    v_per_row = OPTIMIZER_STATE[optimizer].get("second") == "row"
    load, store = scalars.CODECS[dtype]
    is_half, grid = dtype in GRIDS, GRIDS.get(dtype, (ZERO, ZERO))
    sources = scalars.SOURCES

    @scalars.kernel
    def update(
        weight: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        rows: np.ndarray,
        bags: np.ndarray,
        gains: np.ndarray,
        gradients: np.ndarray,
        starts: np.ndarray,
        settings: np.ndarray,
        part: int,
        parts: int,
    ) -> None:
        _ = sources
        keys = _sorted_keys(rows, len(weight), part, parts)
        width = weight.shape[1]
        summed = np.zeros(width, np.float32)
        piece = 0
        s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
        for at in range(len(keys)):
            if at + PREFETCH_DISTANCE < len(keys):
                ahead = keys[at + PREFETCH_DISTANCE]
                prefetch_row(gradients, bags[ahead & _ENTRY_MASK])
                if ahead >> 32 != keys[at + PREFETCH_DISTANCE - 1] >> 32:
                    prefetch_row(weight, ahead >> 32)
                    prefetch_row(first, ahead >> 32)
                    prefetch_row(second, ahead >> 32)

            entry = keys[at] & _ENTRY_MASK
            bag, gain = np.uintp(bags[entry]), gains[entry] if len(gains) else np.float32(1)
            for column in range(width):
                summed[column] += gain * gradients[bag, column]
            if at + 1 < len(keys) and keys[at + 1] >> 32 == keys[at] >> 32:
                continue

            while piece + 1 < len(starts) and starts[piece + 1] <= keys[at] >> 32:
                piece += 1
                s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
            if not s.active:
                summed[:] = 0
                continue

            row = np.uintp(keys[at] >> 32)
            row_v = second[row, 0] if v_per_row else ZERO
            sum0 = sum1 = sum2 = sum3 = next_v = ZERO
            for column in range(width if num_terms else 0):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                term = terms(w, effective_gradient(w, summed[column], s), m, v, s)
                sum0, sum1 = sum0 + term[0], sum1 + term[1]
                sum2, sum3 = sum2 + term[2], sum3 + term[3]
            for column in range(width):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                g = effective_gradient(w, summed[column], s)
                w, m, next_v = step(w, g, m, v, (sum0, sum1, sum2, sum3), s)
                if is_half:
                    w = round_randomly(w, grid, s.rounding_seed, row, column)
                weight[row, column] = store(w)
                summed[column] = 0
                if has_m:
                    first[row, column] = m
                if v_per_element:
                    second[row, column] = next_v
            if v_per_row:
                second[row, 0] = next_v

    return update
