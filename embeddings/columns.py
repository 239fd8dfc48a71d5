"""Rearranges the columns of a matrix, JAX's or NumPy's."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

_MAX_SLICES = 64
"""Beyond these, one gather compiles much faster."""


class Columns:
    """`matrix[:, columns]` as slices, which are free where the order is kept. -1 gives zeros."""

    def __init__(self, columns: np.ndarray) -> None:
        left, right = columns[:-1], columns[1:]
        continues = np.where(left < 0, right < 0, right == left + 1)
        runs = np.split(columns, np.flatnonzero(~continues) + 1)
        self._columns, self._runs = columns, [(int(run[0]), len(run)) for run in runs]

    def of(self, matrix: Any) -> Any:
        if len(self._runs) > _MAX_SLICES and not isinstance(matrix, np.ndarray):
            indices = np.where(self._columns < 0, matrix.shape[1], self._columns)
            return jnp.take(matrix, indices, axis=1, mode="fill", fill_value=0)
        zeros = matrix.__array_namespace__().zeros
        return side_by_side(
            [
                zeros((len(matrix), size), "float32")
                if first < 0
                else matrix[:, first : first + size]
                for first, size in self._runs
            ]
        )


def side_by_side(blocks: Sequence[Any]) -> Any:
    return blocks[0] if len(blocks) == 1 else blocks[0].__array_namespace__().concat(blocks, axis=1)
