"""The least time that a step could take on this machine, measured without any of its work."""

import numba
import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from workload import Workload

from tpurec.embeddings.kernels.cpu.scalars import address_of, prefetch_bytes
from tpurec.embeddings.kernels.cpu.threads import openmp_team, run_in_parts
from tpurec.embeddings.kernels.operands import aligned_array

_BYTES_AHEAD = 8192


@numba.njit(nogil=True, fastmath=True)
def _visit(matrix: np.ndarray, rows: np.ndarray, row_sum: np.ndarray, rewrites: bool) -> None:
    row_bytes = matrix.strides[0]
    ahead = _BYTES_AHEAD // max(row_bytes, 128)
    for at in range(len(rows)):
        upcoming = rows[min(at + ahead, len(rows) - 1)]
        prefetch_bytes(address_of(matrix) + upcoming * row_bytes, row_bytes)
        row = np.uintp(rows[at])
        for column in range(matrix.shape[1] if rewrites else 0):
            matrix[row, column] = -matrix[row, column]
        for column in range(0 if rewrites else matrix.shape[1]):
            row_sum[column] += matrix[row, column]


class ScatteredRows:
    """A contender that knows the batch's distinct rows, and visits them in order on all cores.

    It reads each once, and streams the ids and the result. With an `optimizer`, it then streams
    the gradient, and rewrites those rows and their state.
    """

    def __init__(self, workload: Workload, optimizer: str | None) -> None:
        self._first_rows = np.cumsum([0, *workload.rows])
        state = {"Adagrad": [workload.width], "row-wise Adagrad": [1]}.get(optimizer, [])
        widths = [workload.width, *state]
        self._arrays = [aligned_array((sum(workload.rows), n), np.float32) for n in widths]
        for array in self._arrays:
            array.fill(1)
        self._trains, self._width = optimizer is not None, len(workload.rows) * workload.width

    def prepare(self, features: KeyedJaggedTensor) -> tuple[object, ...]:
        """What `__call__` takes, which is not timed."""
        by_table = zip(features.to_dict().values(), self._first_rows, strict=False)
        rows = np.concatenate([np.unique(ids.values()) + first for ids, first in by_table])
        return (
            features.values(),
            np.array_split(rows, 8),
            torch.empty(features.stride(), self._width),
        )

    def __call__(self, prepared: tuple[object, ...]) -> None:
        (ids, parts, result), team = prepared, openmp_team()

        def visit(array: np.ndarray, rewrites: bool) -> None:
            sums = np.zeros((len(parts), array.shape[1] + 32), np.float32)
            run_in_parts(lambda n: _visit(array, parts[n], sums[n], rewrites), len(parts), team)

        ids.sum()
        visit(self._arrays[0], rewrites=False)
        result.zero_()
        if self._trains:
            result.sum()
            for array in self._arrays:
                visit(array, rewrites=True)
