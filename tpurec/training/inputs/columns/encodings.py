"""Turns rows of a file into a model's inputs, and learns how in one pass over the training rows.

In that pass each process takes a part of the rows, for vocabularies and statistics.
"""

import base64
import functools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns.keys import table_rows
from tpurec.training.inputs.columns.parsing import parse
from tpurec.training.inputs.columns.roles import Columns, Sparse
from tpurec.training.inputs.columns.tallies import Tally
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import Piece
from tpurec.training.inputs.rows import Rows, as_bags
from tpurec.training.notes import say

CONSTANT = "constant"
"""The sparse feature of data that has none."""

MAX_DISTINCT = 2_000_000
"""A column with more values is hashed into so many rows, which bounds the memory for counting."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns, and what was learned about them from the training rows.

    TorchRec's models need a dense and a sparse input, so a constant stands in for a kind that the
    data lacks.

    Args:
        vocabularies: for each sparse column the keys of rows 1 and up, ascending; row 0 is for
            all other values. Empty for a hashed column.
        mean_weight: weights are divided by it, so that their scale does not matter.
    """

    columns: Columns
    means: np.ndarray
    spreads: np.ndarray
    vocabularies: list[np.ndarray]
    mean_weight: float = 1.0

    def to_json(self) -> dict[str, object]:
        packed = (base64.b64encode(keys.astype("<i8").tobytes()) for keys in self.vocabularies)
        return {
            "columns": asdict(self.columns),
            "means": self.means.tolist(),
            "spreads": self.spreads.tolist(),
            "mean_weight": self.mean_weight,
            "vocabularies": [text.decode() for text in packed],
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        return cls(
            Columns.from_json(saved["columns"]),
            np.array(saved["means"], np.float32),
            np.array(saved["spreads"], np.float32),
            [np.frombuffer(base64.b64decode(text), "<i8") for text in saved["vocabularies"]],
            saved["mean_weight"],
        )

    def without_labels(self) -> "Encoding":
        return replace(self, columns=replace(self.columns, label=None, weight=None))

    @property
    def features(self) -> list[str]:
        """The sparse columns' names, in a form that torch takes for a module's."""
        names: list[str] = []
        for column in self.columns.sparse:
            name = re.sub(r"\W", "_", column.name)
            while name in names:
                name += "_"
            names.append(name)
        return names or [CONSTANT]

    @property
    def table_sizes(self) -> list[int]:
        pairs = zip(self.columns.sparse, self.vocabularies, strict=True)
        return [column.buckets or len(vocabulary) + 1 for column, vocabulary in pairs] or [1]

    @property
    def num_dense(self) -> int:
        return len(self.columns.dense) or 1

    def read(self, data: Dataset) -> Iterator[Rows]:
        """In order, parsed ahead on several threads."""
        return mapped(self.encode, data.pieces(self.columns.names))

    def encode(self, piece: Piece) -> Rows:
        rows = parse(piece(), self.columns)
        singles = rows.ids.shape[1]
        dense = np.ones((len(rows), 1), np.float32)
        if self.columns.dense:
            dense = _standardise(_compress(rows.dense, self.columns), self.means, self.spreads)
        ids = self._table_rows(0, rows.ids.T) if singles else self.blank(len(rows)).ids
        bags = tuple(
            as_bags(
                bag.value_lengths().to_numpy(),
                self._table_rows(index, np.array([bag.flatten().to_numpy()])).ravel(),
            )
            for index, bag in enumerate(rows.bags, singles)
        )
        return Rows(rows.labels, rows.weights / np.float32(self.mean_weight), dense, ids, bags)

    def blank(self, count: int) -> Rows:
        """Rows of no weight, to fill up a batch."""
        lists = sum(bool(column.separator) for column in self.columns.sparse)
        zeros = np.zeros(count, np.float32)
        dense = np.ones((count, self.num_dense), np.float32)
        ids = np.zeros((count, len(self.table_sizes) - lists), np.int64)
        bags = tuple(as_bags(zeros, np.empty(0, np.int64)) for _ in range(lists))
        return Rows(zeros, zeros, dense, ids, bags)

    def _table_rows(self, first: int, keys: np.ndarray) -> np.ndarray:
        """`keys` are those of the sparse columns from `first` on."""
        own = slice(first, first + len(keys))
        buckets = [column.buckets for column in self.columns.sparse[own]]
        return table_rows(keys, buckets, self.vocabularies[own])


def _compress(dense: np.ndarray, columns: Columns) -> np.ndarray:
    """Counts are heavy-tailed. A missing one goes just below zero, to tell the two apart."""
    is_logged = np.array([column.transform == "log" for column in columns.dense], bool)
    # Saved runs depend on the rounding of NumPy's logarithm, which is slow for NaN.
    logs = np.log1p(np.fmax(np.abs(dense.T), 0))
    return _choose(dense.T, logs, is_logged).T


@cached_njit()
def _choose(dense: np.ndarray, logs: np.ndarray, is_logged: np.ndarray) -> np.ndarray:
    for column in range(len(dense)):
        for row in range(dense.shape[1]):
            value = dense[column, row]
            logged = np.float32(-1) if np.isnan(value) else np.copysign(logs[column, row], value)
            logs[column, row] = logged if is_logged[column] else value
    return logs


@cached_njit(error_model="numpy")
def _standardise(dense: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """A missing value becomes 0. Each row of the result is contiguous, for shuffling."""
    scaled = np.empty(dense.shape, np.float32)
    for column in range(dense.shape[1]):
        for row in range(len(dense)):
            value = (dense[row, column] - means[column]) / spreads[column]
            scaled[row, column] = np.float32(0) if np.isnan(value) else value
    return scaled


def check_sources(data: Dataset, columns: Columns) -> None:
    """Raise now if any file lacks a column."""
    for source in data.sources:
        if source.is_numbered and columns.width not in (None, len(source.names)):
            raise ValueError(
                f"{source.name} has no header and {len(source.names)} columns, but the model's "
                f"columns are counted among {columns.width}. Keep every column in its place."
            )
        for name in columns.names:
            source.place(name)


@sendable
class _Moments(NamedTuple):
    """Each column's count and mean. `squares` sums the squared distances from `mean`."""

    counts: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Moments":
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0, dtype=np.float64) / np.maximum(count, 1)
        return cls(count, mean, np.nansum((values - mean) ** 2, axis=0))

    def merge(self, other: "_Moments") -> "_Moments":
        count, gap = self.counts + other.counts, other.mean - self.mean
        part = other.counts / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.counts * part
        return _Moments(count, self.mean + gap * part, squares)


def parsed(data: Dataset, columns: Columns) -> Iterator[Rows]:
    check_sources(data, columns)
    return mapped(lambda piece: parse(piece(), columns), data.pieces(columns.names))


def check_cells(data: Dataset, columns: Columns) -> None:
    """So that a bad cell among held-out rows is found before training, not after it."""
    with processes.together("check the held-out rows"):
        deque(parsed(data.local_rows(), columns), maxlen=0)


def fit_encoding(data: Dataset, columns: Columns) -> Encoding:
    moments = _Moments.of(np.empty((0, len(columns.dense) + 1)))
    tallies = {
        n: Tally(1, np.int64) for n, sparse in enumerate(columns.sparse) if not sparse.buckets
    }

    def summarise(piece: Piece) -> tuple[_Moments, dict[int, tuple[np.ndarray, np.ndarray]]]:
        rows = parse(piece(), columns)
        counted = {
            index: np.unique(keys, return_counts=True)
            for index, keys in enumerate(rows.values())
            if index in tallies
        }
        return _Moments.of(np.c_[_compress(rows.dense, columns), rows.weights]), counted

    with processes.before_exchange():
        check_sources(data, columns)
        for own, counted in mapped(summarise, data.local_rows().pieces(columns.names)):
            moments = moments.merge(own)
            for index, (distinct, counts) in counted.items():
                if index in tallies:
                    tallies[index].add(distinct, counts[:, None])
                    if tallies[index].at_least > MAX_DISTINCT:
                        del tallies[index]
    moments = functools.reduce(_Moments.merge, processes.gather("add up statistics", moments))
    if not moments.mean[-1] > 0:
        raise ValueError(f"All training rows have the weight 0 in {columns.weight!r}.")
    spreads = np.sqrt(moments.squares / np.maximum(moments.counts, 1))[:-1]
    is_scaled = np.array([column.transform != "none" for column in columns.dense], bool)
    fitted = [_vocabulary(sparse, tallies.pop(n, None)) for n, sparse in enumerate(columns.sparse)]
    return Encoding(
        replace(columns, sparse=tuple(column for column, _ in fitted)),
        np.where(is_scaled, moments.mean[:-1], 0).astype(np.float32),
        np.where(is_scaled & (spreads > 1e-6), spreads, 1).astype(np.float32),
        [vocabulary for _, vocabulary in fitted],
        float(np.float32(moments.mean[-1])),
    )


def _vocabulary(column: Sparse, local: Tally | None) -> tuple[Sparse, np.ndarray]:
    if column.buckets:
        return column, np.empty(0, np.int64)
    shares = processes.gather("count values", local.totals() if local else None)
    tally = Tally(1, np.int64)
    for share in filter(None, shares):
        tally.add(*share)
    keys, counts = tally.totals()
    if all(shares) and len(keys) <= MAX_DISTINCT:
        return column, keys[counts[:, 0] >= column.min_count]
    say(f"{column.name} has over {MAX_DISTINCT:,} values, so it is hashed into that many rows.")
    return replace(column, buckets=MAX_DISTINCT), np.empty(0, np.int64)
