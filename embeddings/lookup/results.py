"""Keeps the memory of large eager results, since faulting in fresh pages slows a lookup."""

import math
import weakref

import numpy as np

from tpurec.embeddings.kernels.operands import aligned_array

LARGE_RESULT = 2**23
"""In float32s. From 32 MiB on, glibc maps each allocation anew."""


class ResultMemory:
    """Gives out the memory of a large result again, once no tensor or array is left on it.

    It keeps that of the last two, since a loop holds one result while it asks for the next.
    """

    def __init__(self) -> None:
        self._given: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def empty(self, shape: tuple[int, int]) -> np.ndarray:
        size = math.prod(shape)
        self._given = [own for own in self._given if size <= len(own[0]) <= 2 * size]
        if size < LARGE_RESULT:
            return aligned_array(shape, np.float32)
        free = [at for at, (_, user) in enumerate(self._given) if user() is None]
        memory = self._given.pop(free[0])[0] if free else aligned_array((size,), np.float32)
        # Through a memoryview, or NumPy would base views of the result on `memory` itself.
        result = np.frombuffer(memory.data, np.float32, size)
        self._given = [*self._given[-1:], (memory, weakref.ref(result))]
        return result.reshape(shape)
