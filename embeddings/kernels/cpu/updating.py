"""Sums the gradients of each touched row, and steps it in place."""

import functools
from collections.abc import Callable

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tpurec.embeddings.formulas import FORMULAS, ONE, ZERO, Settings, effective_gradient
from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.grouping import group_by_row
from tpurec.embeddings.kernels.cpu.row_sums import sum_gradients
from tpurec.embeddings.kernels.cpu.scalars import prefetch_pages, prefetch_row
from tpurec.embeddings.precision import GRIDS, round_randomly
from tpurec.planners.tables import OPTIMIZER_STATE

_NUM_SETTINGS = len(Settings._fields)
_PREFETCH_ROWS = 4
_PREFETCH_PAGES = 16


@functools.cache
def update_kernel(optimizer: str, dtype: str) -> Callable[..., None]:
    step, terms, num_terms = FORMULAS[optimizer]
    has_m = "first" in OPTIMIZER_STATE[optimizer]
    v_per_element = OPTIMIZER_STATE[optimizer].get("second") == "element"
    v_per_row = OPTIMIZER_STATE[optimizer].get("second") == "row"
    load, store = scalars.CODECS[dtype]
    is_half, grid = dtype in GRIDS, GRIDS.get(dtype, (ZERO, ZERO))

    @scalars.specialised_kernel(optimizer, dtype)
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
        scratch: np.ndarray,
        part: int,
        parts: int,
    ) -> None:
        touched, runs, sorted_bags, sorted_gains = group_by_row(
            rows, bags, gains, len(weight), scratch, part, parts
        )
        width = weight.shape[1]
        summed = np.empty(width, np.float32)
        piece = 0
        s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
        for at in range(len(touched)):
            if at % _PREFETCH_PAGES == 0:
                prefetch_pages(weight, touched, at + _PREFETCH_PAGES, at + 2 * _PREFETCH_PAGES)
            if at + _PREFETCH_ROWS < len(touched):
                prefetch_row(weight, touched[at + _PREFETCH_ROWS])
                if has_m:
                    prefetch_row(first, touched[at + _PREFETCH_ROWS])
                if v_per_element or v_per_row:
                    prefetch_row(second, touched[at + _PREFETCH_ROWS])
            while piece + 1 < len(starts) and starts[piece + 1] <= touched[at]:
                piece += 1
                s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
            if not s.active:
                continue

            sum_gradients(summed, gradients, sorted_bags, sorted_gains, runs[at], runs[at + 1])
            row = np.uintp(touched[at])
            if s.sign != ONE or s.l2 != ZERO or s.max_gradient < np.inf:
                for column in range(width):
                    summed[column] = effective_gradient(
                        load(weight[row, column]), summed[column], s
                    )
            row_v = second[row, 0] if v_per_row else ZERO
            sum0 = sum1 = sum2 = sum3 = next_v = ZERO
            for column in range(width if num_terms else 0):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                term = terms(w, summed[column], m, v, s)
                sum0, sum1 = sum0 + term[0], sum1 + term[1]
                sum2, sum3 = sum2 + term[2], sum3 + term[3]
            for column in range(width):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                w, m, next_v = step(w, summed[column], m, v, (sum0, sum1, sum2, sum3), s)
                if is_half:
                    w = round_randomly(w, grid, s.rounding_seed, row, column)
                weight[row, column] = store(w)
                if has_m:
                    first[row, column] = m
                if v_per_element:
                    second[row, column] = next_v
            if v_per_row:
                second[row, 0] = next_v

    return update
