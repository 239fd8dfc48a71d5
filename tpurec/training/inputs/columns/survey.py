"""One pass over the training rows, for vocabularies and statistics. Each process takes a share."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns.encodings import Encoding, check_sources, compress
from tpurec.training.inputs.columns.parsing import parse
from tpurec.training.inputs.columns.roles import Columns, Sparse
from tpurec.training.inputs.columns.tallies import Tally
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.rows import Rows
from tpurec.training.notes import say

MAX_DISTINCT = 2_000_000
"""A column with more values is hashed into so many rows, which bounds the memory for counting."""


@sendable
class _Moments(NamedTuple):
    """Each column's count and mean. `squares` sums the squared distances from `mean`."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Moments":
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0, dtype=np.float64) / np.maximum(count, 1)
        return cls(count, mean, np.nansum((values - mean) ** 2, axis=0))

    def merge(self, other: "_Moments") -> "_Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        part = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * part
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
    with processes.before_exchange():
        for rows in parsed(data.local_rows(), columns):
            moments = moments.merge(_Moments.of(np.c_[compress(rows.dense, columns), rows.weights]))
            for index, keys in enumerate(rows.values()):
                if index in tallies:
                    distinct, counts = np.unique(keys, return_counts=True)
                    tallies[index].add(distinct, counts[:, None])
                    if tallies[index].at_least > MAX_DISTINCT:
                        del tallies[index]
    moments = functools.reduce(_Moments.merge, processes.gather("add up statistics", moments))
    if not moments.mean[-1] > 0:
        raise ValueError(f"All training rows have the weight 0 in {columns.weight!r}.")
    spreads = np.sqrt(moments.squares / np.maximum(moments.count, 1))[:-1]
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
