"""Sums by key over a stream."""

import numpy as np

_MIN_PENDING = 2**16


class Tally:
    """A sum of `width` amounts for each key. Memory follows the number of distinct keys."""

    def __init__(self, width: int, dtype: type) -> None:
        none: tuple[np.ndarray, np.ndarray] = np.empty(0, np.int64), np.empty((0, width), dtype)
        self._parts = [none]
        self._pending = 0

    def add(self, keys: np.ndarray, amounts: np.ndarray) -> None:
        self._parts.append((keys, amounts))
        self._pending += len(keys)
        if self._pending > max(_MIN_PENDING, self.at_least // 2):
            self.totals()

    @property
    def at_least(self) -> int:
        """So many distinct keys have been added up so far."""
        return len(self._parts[0][0])

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys in ascending order, and their sums."""
        if self._pending:
            keys, amounts = map(np.concatenate, zip(*self._parts, strict=True))
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
            self._parts = [(keys[firsts], np.add.reduceat(amounts[order], firsts))]
            self._pending = 0
        return self._parts[0]
