"""Rows as arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Rows:
    """Rows of data as arrays.

    `weights` are [rows], and so are `labels` unless there are several. Then they are [rows,
    columns], like `dense` and `ids`. `bags` has an Arrow list of ids for each column of lists.
    `groups` are the keys of the column by which metrics are grouped, if there is one.
    """

    labels: np.ndarray
    weights: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    bags: tuple[pa.LargeListArray, ...]
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        arrays = self.labels, self.weights, self.dense, self.ids
        groups = None if self.groups is None else self.groups[rows]
        if isinstance(rows, slice):
            labels, weights, dense, ids = (array[rows] for array in arrays)
            return Rows(labels, weights, dense, ids, tuple(bag[rows] for bag in self.bags), groups)
        # `take` is the quicker, but would first copy an array that lies column by column.
        labels, weights, dense, ids = (
            array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]
            for array in arrays
        )
        return Rows(labels, weights, dense, ids, tuple(bag.take(rows) for bag in self.bags), groups)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((p.labels, p.weights, p.dense, p.ids) for p in parts), strict=True)
        labels, weights, dense, ids = map(np.concatenate, arrays)
        bags = zip(*(part.bags for part in parts), strict=True)
        listed = [part.groups for part in parts if part.groups is not None]
        groups = np.concatenate(listed) if len(listed) == len(parts) else None
        return cls(labels, weights, dense, ids, tuple(map(pa.concat_arrays, bags)), groups)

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
        self._passed = 0

    def take(self, count: int) -> list[Rows]:
        taken = []
        while count:
            if self._held is None or self._passed == len(self._held):
                self._held, self._passed = next(self._parts), 0
            taken.append(self._held[self._passed : self._passed + count])
            self._passed, count = self._passed + len(taken[-1]), count - len(taken[-1])
        return taken

    def runs(self, total: int, size: int) -> Iterator[Rows]:
        for start in range(0, total, size):
            yield Rows.join(self.take(min(size, total - start)))
