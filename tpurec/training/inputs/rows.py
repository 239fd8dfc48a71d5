"""Rows as arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Rows:
    """Rows of data as arrays.

    `labels` and `weights` are [rows], and `dense` and `ids` are [rows, columns]. `bags` has an
    Arrow list of ids for each column of lists.
    """

    labels: np.ndarray
    weights: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    bags: tuple[pa.LargeListArray, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        bags = tuple(bag[rows] if isinstance(rows, slice) else bag.take(rows) for bag in self.bags)
        return Rows(self.labels[rows], self.weights[rows], self.dense[rows], self.ids[rows], bags)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((p.labels, p.weights, p.dense, p.ids) for p in parts), strict=True)
        labels, weights, dense, ids = map(np.concatenate, arrays)
        bags = zip(*(part.bags for part in parts), strict=True)
        return cls(labels, weights, dense, ids, tuple(map(pa.concat_arrays, bags)))

    def values(self) -> list[np.ndarray]:
        """All ids of each sparse column."""
        return [*self.ids.T, *(bag.flatten().to_numpy() for bag in self.bags)]

    def lengths(self) -> np.ndarray:
        """How many ids each row has, column after column."""
        listed = (bag.value_lengths().to_numpy() for bag in self.bags)
        return np.concatenate([np.ones(self.ids.size, np.int32), *listed], dtype=np.int32)


def as_bags(lengths: np.ndarray, values: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(lengths, dtype=np.int64)], values)


class Cursor:
    """A place in a stream of rows, from which it hands them out in runs of any length."""

    def __init__(self, parts: Iterable[Rows]) -> None:
        self._parts = iter(parts)
        self._held: Rows | None = None

    def take(self, count: int) -> list[Rows]:
        taken = []
        while count:
            held = self._held or next(self._parts)
            taken.append(held[:count])
            self._held, count = held[count:], count - len(taken[-1])
        return taken

    def runs(self, total: int, size: int) -> Iterator[Rows]:
        for start in range(0, total, size):
            yield Rows.join(self.take(min(size, total - start)))
