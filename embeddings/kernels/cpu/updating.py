"""Sums the gradients of each touched row, and steps it in place."""

import functools
from collections.abc import Callable

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.grouping import Groups
from tpurec.embeddings.kernels.cpu.row_sums import sum_rows
from tpurec.embeddings.kernels.cpu.scalars import address_of, prefetch_bytes, vector_at
from tpurec.embeddings.kernels.rounding import GRIDS, round_randomly, storage_dtype
from tpurec.embeddings.optimizers import FORMULAS, ONE, ZERO, Settings, effective_gradient
from tpurec.planners.spec.tables import DTYPE_BYTES, OPTIMIZER_STATE

_NUM_SETTINGS = len(Settings._fields)
_BYTES_AHEAD = 8192
_GRADIENTS_AHEAD = 32
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal

OWN_SUMS, WRITE_SUMS, READ_SUMS = range(3)
"""The kernel sums the formula's terms over a row, and steps it. A column shard takes two passes:
one only writes its part of those sums, and the other reads the totals and steps."""

NO_SUMS = np.empty((0, 4), np.float32)


@scalars.inlined
def _copy_columns(gradients: np.ndarray, column: int, copy: np.ndarray, count: int) -> None:
    """Rows that lie a power of two apart compete for a few sets of the cache. A copy's do not."""
    width, source, stride = copy.shape[1], address_of(gradients) + 4 * column, gradients.strides[0]
    for bag in range(count):
        prefetch_bytes(source + (bag + _GRADIENTS_AHEAD // 2) * stride, 4 * width)
        row = vector_at(source + bag * stride, width, np.float32)
        for at in range(width):
            copy[bag, at] = row[at]


@scalars.inlined
def _flushed(value: np.float32) -> np.float32:
    """As in XLA. One that decays would stick among the subnormals, which are slow on Intel."""
    return ZERO if abs(value) < _SMALLEST_NORMAL else value


@functools.cache
def update_kernel(optimizer: str, dtype: str, fixed_width: int) -> Callable[..., None]:
    """Its arguments are these:

    - `addresses` [device, slot] are those of the weights and of both moments;
    - `segments` and `groups` are as `grouping` defines them;
    - bag b's gradient starts `b * stride` bytes into `gradients`;
    - `scratch` has a row for each copied gradient, and one more;
    - `row_sums` [group, 4] are what `mode` writes or reads.
    """
    ahead = scalars.rows_ahead(_BYTES_AHEAD, fixed_width)
    step, terms, num_terms = FORMULAS[optimizer]
    has_m = "momentum1" in OPTIMIZER_STATE[optimizer]
    v_per_element = OPTIMIZER_STATE[optimizer].get("momentum2") == "element"
    v_per_row = OPTIMIZER_STATE[optimizer].get("momentum2") == "row"
    load, store = scalars.CODECS[dtype]
    is_half, grid = dtype in GRIDS, GRIDS.get(dtype, (ZERO, ZERO))
    stored, itemsize = storage_dtype(dtype).type, DTYPE_BYTES[dtype]

    @scalars.specialised_kernel(optimizer, dtype, fixed_width)
    def update(
        addresses: np.ndarray,
        settings: np.ndarray,
        gradients: np.ndarray,
        stride: int,
        segments: np.ndarray,
        groups: Groups,
        scratch: np.ndarray,
        mode: int,
        row_sums: np.ndarray,
    ) -> None:
        touched, runs, bags, per_sample_weights = groups
        mode = mode if num_terms else OWN_SUMS  # so that LLVM drops the other branches
        # Not the fixed width: LLVM would unroll the loops below, and then not vectorise them.
        width, summed, copied = scratch.shape[1], scratch[-1], -1
        target, known = (address_of(summed), width), fixed_width or width
        w_bytes, m_bytes, v_bytes = itemsize * known, 4 * known, 4 if v_per_row else 4 * known
        given = address_of(gradients), stride, bags, per_sample_weights
        copy = address_of(scratch), 4 * known, bags, per_sample_weights
        for index in range(len(segments)):
            segment = segments[index]
            s = Settings(*to_fixed_tuple(settings[segment["piece"]], _NUM_SETTINGS))
            if not s.active:
                continue
            is_copied, shift, stop = segment["num_bags"] > 0, segment["shift"], segment["stop"]
            if is_copied and copied != segment["piece"]:
                _copy_columns(gradients, segment["column"], scratch, segment["num_bags"])
                copied = segment["piece"]
            w_address, m_address, v_address = to_fixed_tuple(addresses[segment["device"]], 3)
            is_plain = s.sign == ONE and s.l2 == ZERO and s.max_gradient == np.inf
            # Where a formula has one term, that is the squared gradient, which needs no row.
            prefetches = not (mode == WRITE_SUMS and is_plain and num_terms == 1)
            for at in range(segment["start"] - ahead, stop):
                if prefetches and at + ahead < stop:
                    row = touched[np.uintp(at + ahead)] + shift
                    prefetch_bytes(w_address + row * w_bytes, w_bytes)
                    if has_m:
                        prefetch_bytes(m_address + row * m_bytes, m_bytes)
                    if v_per_element or v_per_row:
                        prefetch_bytes(v_address + row * v_bytes, v_bytes)
                if at < segment["start"]:
                    continue

                run = np.intp(runs[np.uintp(at)]), np.intp(runs[np.uintp(at + 1)])
                if is_copied:
                    sum_rows(target, copy, run, "float32", fixed_width, 0)
                else:
                    sum_rows(target, given, run, "float32", fixed_width, _GRADIENTS_AHEAD)
                row = touched[np.uintp(at)] + shift
                weight = vector_at(w_address + row * w_bytes, width, stored)
                first = vector_at(m_address + row * m_bytes, width, np.float32)
                second = vector_at(v_address + row * v_bytes, width, np.float32)
                for column in range(0 if is_plain else width):
                    summed[column] = effective_gradient(load(weight[column]), summed[column], s)
                row_v = second[0] if v_per_row else ZERO
                sum0 = sum1 = sum2 = sum3 = next_v = ZERO
                if mode == READ_SUMS:
                    sum0, sum1, sum2, sum3 = to_fixed_tuple(row_sums[at], 4)
                for column in range(width if num_terms and mode != READ_SUMS else 0):
                    m = first[column] if has_m else ZERO
                    v = second[column] if v_per_element else row_v
                    term = terms(load(weight[column]), summed[column], m, v, s)
                    sum0, sum1 = sum0 + term[0], sum1 + term[1]
                    sum2, sum3 = sum2 + term[2], sum3 + term[3]
                if mode == WRITE_SUMS:
                    own = row_sums[at]
                    own[0], own[1], own[2], own[3] = sum0, sum1, sum2, sum3
                    continue
                for column in range(width):
                    w = load(weight[column])
                    m = first[column] if has_m else ZERO
                    v = second[column] if v_per_element else row_v
                    w, m, next_v = step(w, summed[column], m, v, (sum0, sum1, sum2, sum3), s)
                    if is_half:
                        w = round_randomly(w, grid, s.rounding_seed, np.uintp(row), column)
                    weight[column] = store(_flushed(w))
                    if has_m:
                        first[column] = _flushed(m)
                    if v_per_element:
                        second[column] = _flushed(next_v)
                if v_per_row:
                    second[0] = _flushed(next_v)

    return update
