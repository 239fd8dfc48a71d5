"""Turns rows of a file into a model's inputs."""

import base64
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns.keys import buckets_of
from tpurec.training.inputs.columns.parsing import parse
from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import Piece
from tpurec.training.inputs.rows import Rows, as_bags

CONSTANT = "constant"
"""The sparse feature of data that has none."""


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
        return self.apply(parse(piece(), self.columns))

    def apply(self, rows: Rows) -> Rows:
        dense = np.ones((len(rows), 1), np.float32)
        if self.columns.dense:
            scaled = (compress(rows.dense, self.columns) - self.means) / self.spreads
            dense = np.where(np.isnan(scaled), np.float32(0), scaled)
        found = [self._table_rows(index, keys) for index, keys in enumerate(rows.values())]
        singles = rows.ids.shape[1]
        ids = np.array(found[:singles]).T if singles else self.blank(len(rows)).ids
        bags = tuple(
            as_bags(bag.value_lengths().to_numpy(), values)
            for bag, values in zip(rows.bags, found[singles:], strict=True)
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

    def _table_rows(self, index: int, keys: np.ndarray) -> np.ndarray:
        if buckets := self.columns.sparse[index].buckets:
            return buckets_of(keys, buckets)
        vocabulary = self.vocabularies[index]
        after = np.searchsorted(vocabulary, keys, side="right")
        return after * (vocabulary[after - 1] == keys) if len(vocabulary) else after


def compress(dense: np.ndarray, columns: Columns) -> np.ndarray:
    """Counts are heavy-tailed. A missing one goes just below zero, to tell the two apart."""
    logged = np.where(np.isnan(dense), np.float32(-1), np.copysign(np.log1p(np.abs(dense)), dense))
    return np.where([column.transform == "log" for column in columns.dense], logged, dense)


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
