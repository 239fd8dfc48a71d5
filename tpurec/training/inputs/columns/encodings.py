"""Turns rows of a file into a model's inputs, by what was learned from the training rows."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns.keys import table_rows
from tpurec.training.inputs.columns.parsing import parse, pieces_of
from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.inputs.columns.vocabularies import pack, unpack
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import Piece
from tpurec.training.inputs.rows import Rows, as_bags
from tpurec.training.notes import say

CONSTANT = "constant"
"""The sparse feature of data that has none."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns, and what was learned about them from the training rows.

    TorchRec's models need a dense and a sparse input, so a constant stands in for a kind that the
    data lacks.

    Args:
        vocabularies: for each sparse column the keys of rows 1 and up, ascending; row 0 is for
            all other values. For a hashed column, nothing or the bits that `table_rows` takes.
        mean_weight: weights are divided by it, so that their scale does not matter.
    """

    columns: Columns
    means: np.ndarray
    spreads: np.ndarray
    vocabularies: list[np.ndarray]
    mean_weight: float = 1.0

    def to_json(self) -> dict[str, object]:
        return {
            "columns": asdict(self.columns),
            "means": self.means.tolist(),
            "spreads": self.spreads.tolist(),
            "mean_weight": self.mean_weight,
            "vocabularies": [pack(keys, "<i8") for keys in self.vocabularies],
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        return cls(
            Columns.from_json(saved["columns"]),
            np.array(saved["means"], np.float32),
            np.array(saved["spreads"], np.float32),
            [unpack(text, "<i8") for text in saved["vocabularies"]],
            saved["mean_weight"],
        )

    def without_labels(self) -> "Encoding":
        return replace(self, columns=replace(self.columns.with_labels([]), weight=None))

    @property
    def features(self) -> list[str]:
        """The sparse columns' names, as `feature_name` gives them but all distinct."""
        names: list[str] = []
        for column in self.columns.sparse:
            name = feature_name(column.name)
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
        return len(self.columns.dense_inputs) or 1

    def read(self, data: Dataset) -> Iterator[Rows]:
        """In order, parsed ahead on several threads."""
        return mapped(self.encode, pieces_of(data, self.columns))

    def encode(self, piece: Piece) -> Rows:
        rows = parse(piece(), self.columns)
        singles = rows.ids.shape[1]
        dense = np.ones((len(rows), 1), np.float32)
        if self.columns.dense:
            dense = _standardise(compress(rows.dense, self.columns), self.means, self.spreads)
        ids = self._table_rows(0, rows.ids.T) if singles else self.blank(len(rows)).ids
        bags = tuple(
            as_bags(
                bag.value_lengths().to_numpy(),
                self._table_rows(index, np.array([bag.flatten().to_numpy()])).ravel(),
            )
            for index, bag in enumerate(rows.bags, singles)
        )
        weights = rows.weights / np.float32(self.mean_weight)
        return Rows(rows.labels, weights, dense, ids, bags, rows.groups)

    def drop_out(self, rows: Rows, random: np.random.Generator) -> Rows:
        """Give some ids the rows of values never seen, so that the model learns what those mean.

        That is row 0, or any row in a hashed column without bits. `rows.ids` is changed in place.
        """
        values = [*rows.ids.T, *(bag.flatten().to_numpy().copy() for bag in rows.bags)]
        for column, known, own in zip(self.columns.sparse, self.vocabularies, values, strict=False):
            places = random.integers(len(own) or 1, size=random.binomial(len(own), column.dropout))
            own[places] = (
                0 if len(known) else random.integers(column.buckets or 1, size=len(places))
            )
        lengths = (bag.value_lengths().to_numpy() for bag in rows.bags)
        return replace(rows, bags=tuple(map(as_bags, lengths, values[rows.ids.shape[1] :])))

    def count_unseen(self, rows: Rows) -> np.ndarray:
        """For each sparse column, its values and those of them that have no row of their own."""
        listed = [bag.flatten().to_numpy() for bag in rows.bags]
        totals = [*[len(rows)] * rows.ids.shape[1], *map(len, listed)]
        zeros = [*(rows.ids == 0).sum(axis=0).tolist(), *((ids == 0).sum() for ids in listed)]
        each = zip(self.columns.sparse, self.vocabularies, totals, zeros, strict=False)
        counts = [
            (total, 0 if column.buckets and not len(known) else unseen)
            for column, known, total, unseen in each
        ]
        return np.array(counts, np.int64).reshape(-1, 2)

    def blank(self, count: int) -> Rows:
        """Rows of no weight, to fill up a batch."""
        lists = sum(bool(column.separator) for column in self.columns.sparse)
        zeros = np.zeros(count, np.float32)
        dense = np.ones((count, self.num_dense), np.float32)
        ids = np.zeros((count, len(self.table_sizes) - lists), np.int64)
        bags = tuple(as_bags(zeros, np.empty(0, np.int64)) for _ in range(lists))
        labels = np.tile(zeros[:, None], len(self.columns.labels))
        return Rows(labels if self.columns.other_labels else zeros, zeros, dense, ids, bags)

    def _table_rows(self, first: int, keys: np.ndarray) -> np.ndarray:
        """`keys` are those of the sparse columns from `first` on."""
        own = slice(first, first + len(keys))
        buckets = [column.buckets for column in self.columns.sparse[own]]
        return table_rows(keys, buckets, self.vocabularies[own])


def feature_name(column: str) -> str:
    """In a form that torch takes for a module's name."""
    return re.sub(r"\W", "_", column)


def compress(dense: np.ndarray, columns: Columns) -> np.ndarray:
    """Counts are heavy-tailed. A missing one goes just below zero, to tell the two apart."""
    is_logged = np.array([column.transform == "log" for column in columns.dense_inputs], bool)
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
            if name not in columns.optional or source.is_numbered or source.has(name):
                source.place(name)


def warn_of_absent(data: Dataset, columns: Columns) -> None:
    for name in columns.optional:
        if lacking := [source.name for source in data.sources if not source.has(name)]:
            say(
                f"Warning: the column {name} is missing from {len(lacking)} file(s), such as "
                f"{lacking[0]}, and counts as empty there."
            )


def parsed(data: Dataset, columns: Columns) -> Iterator[Rows]:
    check_sources(data, columns)
    return mapped(lambda piece: parse(piece(), columns), pieces_of(data, columns))
