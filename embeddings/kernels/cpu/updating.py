"""Sums the gradients of each touched row, and steps it in place."""

import functools
from collections.abc import Callable

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.row_sums import sum_rows
from tpurec.embeddings.kernels.cpu.scalars import prefetch_row
from tpurec.embeddings.kernels.rounding import GRIDS, round_randomly
from tpurec.embeddings.optimizers import FORMULAS, ONE, ZERO, Settings, effective_gradient
from tpurec.planners.spec.tables import OPTIMIZER_STATE

_NUM_SETTINGS = len(Settings._fields)
_BYTES_AHEAD = 8192
_GRADIENTS_AHEAD = 32


@functools.cache
def update_kernel(optimizer: str, dtype: str, fixed_width: int) -> Callable[..., None]:
    """`summed` is scratch for one row. `groups` are from `group_by_row`."""
    ahead = scalars.rows_ahead(_BYTES_AHEAD, fixed_width)
    step, terms, num_terms = FORMULAS[optimizer]
    has_m = "momentum1" in OPTIMIZER_STATE[optimizer]
    v_per_element = OPTIMIZER_STATE[optimizer].get("momentum2") == "element"
    v_per_row = OPTIMIZER_STATE[optimizer].get("momentum2") == "row"
    load, store = scalars.CODECS[dtype]
    is_half, grid = dtype in GRIDS, GRIDS.get(dtype, (ZERO, ZERO))

    @scalars.specialised_kernel(optimizer, dtype, fixed_width)
    def update(
        weight: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        gradients: np.ndarray,
        starts: np.ndarray,
        settings: np.ndarray,
        groups: tuple[np.ndarray, ...],
        summed: np.ndarray,
    ) -> None:
        touched, runs, bags, per_sample_weights = groups
        target, source = (summed, np.intp(0)), (gradients, bags, per_sample_weights)
        # Not the fixed width: LLVM would unroll the loops below, and then not vectorise them.
        width, piece = weight.shape[1], 0
        s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
        for at in range(len(touched)):
            if at + ahead < len(touched):
                prefetch_row(weight, touched[at + ahead], fixed_width)
                if has_m:
                    prefetch_row(first, touched[at + ahead], fixed_width)
                if v_per_element or v_per_row:
                    prefetch_row(second, touched[at + ahead], 1 if v_per_row else fixed_width)
            while piece + 1 < len(starts) and starts[piece + 1] <= touched[at]:
                piece += 1
                s = Settings(*to_fixed_tuple(settings[piece], _NUM_SETTINGS))
            if not s.active:
                continue

            run = np.intp(runs[at]), np.intp(runs[at + 1])
            sum_rows(target, source, run, "float32", fixed_width, _GRADIENTS_AHEAD)
            row = np.uintp(touched[at])
            if s.sign != ONE or s.l2 != ZERO or s.max_gradient < np.inf:
                for column in range(width):
                    summed[0, column] = effective_gradient(
                        load(weight[row, column]), summed[0, column], s
                    )
            row_v = second[row, 0] if v_per_row else ZERO
            sum0 = sum1 = sum2 = sum3 = next_v = ZERO
            for column in range(width if num_terms else 0):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                term = terms(w, summed[0, column], m, v, s)
                sum0, sum1 = sum0 + term[0], sum1 + term[1]
                sum2, sum3 = sum2 + term[2], sum3 + term[3]
            for column in range(width):
                w = load(weight[row, column])
                m = first[row, column] if has_m else ZERO
                v = second[row, column] if v_per_element else row_v
                w, m, next_v = step(w, summed[0, column], m, v, (sum0, sum1, sum2, sum3), s)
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
