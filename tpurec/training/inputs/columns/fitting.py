"""Learns an `Encoding` in one pass over the training rows, of which each process takes a part."""

import functools
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns.encodings import Encoding, check_sources, compress, parsed
from tpurec.training.inputs.columns.keys import reached_rows
from tpurec.training.inputs.columns.leaks import BalancedSample, find_leaks
from tpurec.training.inputs.columns.parsing import parse, pieces_of
from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.inputs.columns.tallies import Tally
from tpurec.training.inputs.columns.vocabularies import (
    MAX_MARKED,
    MIN_MARKED,
    Vocabulary,
    learn_buckets,
    learn_vocabulary,
    most_distinct,
)
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import Piece
from tpurec.training.inputs.rows import Rows


class Fitted(NamedTuple):
    """An encoding, its vocabularies with their history, and warnings about the training rows."""

    encoding: Encoding
    vocabularies: list[Vocabulary]
    warnings: list[str]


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


def check_cells(data: Dataset, columns: Columns) -> None:
    """So that a bad cell among held-out rows is found before training, not after it."""
    with processes.together("check the held-out rows"):
        deque(parsed(data.local_rows(), columns), maxlen=0)


def fit(
    data: Dataset, columns: Columns, earlier: Fitted | None = None, evict_after: int | None = None
) -> Fitted:
    """After an `earlier` run its vocabularies grow, and numbers keep the scale that it learned."""
    width, sample = len(columns.dense_inputs), BalancedSample(len(columns.labels))
    moments = _Moments.of(np.empty((0, width + 1 + len(columns.labels))))
    before = earlier.vocabularies if earlier else [None] * len(columns.sparse)
    tallies = {
        n: Tally(1, np.int64) for n, sparse in enumerate(columns.sparse) if not sparse.buckets
    }
    marks = {
        n: np.zeros(sparse.buckets, bool)
        for n, sparse in enumerate(columns.sparse)
        if sparse.buckets and MIN_MARKED <= sparse.buckets <= MAX_MARKED
    }

    def summarise(piece: Piece) -> tuple[Rows, _Moments, dict[int, tuple[np.ndarray, np.ndarray]]]:
        rows = parse(piece(), columns)
        counted = {}
        for index, keys in enumerate(rows.values()):
            if index in tallies:
                counted[index] = np.unique(keys, return_counts=True)
            elif index in marks:
                marks[index][reached_rows(keys, len(marks[index]))] = True
        numbers = np.c_[compress(rows.dense, columns), rows.weights, rows.labels]
        return rows, _Moments.of(numbers), counted

    with processes.before_exchange():
        check_sources(data, columns)
        leaks = []
        for rows, own, counted in mapped(summarise, pieces_of(data.local_rows(), columns)):
            moments = moments.merge(own)
            sample.add(rows)
            for index, (distinct, counts) in counted.items():
                if index in tallies:
                    tallies[index].add(distinct, counts[:, None])
                    if tallies[index].at_least > most_distinct(before[index]):
                        del tallies[index]
        if len(data.local_rows()):
            leaks = find_leaks(sample, columns)
    moments = functools.reduce(_Moments.merge, processes.gather("add up statistics", moments))
    means, (mean_weight, *rates) = np.split(moments.mean, [width])
    if not mean_weight > 0:
        raise ValueError(f"All training rows have the weight 0 in {columns.weight!r}.")
    spreads = np.sqrt(moments.squares / np.maximum(moments.counts, 1))[:width]
    is_scaled = np.array([column.transform != "none" for column in columns.dense_inputs], bool)
    learned = [
        (column, learn_buckets(marks.pop(n, None), before[n]))
        if column.buckets
        else learn_vocabulary(column, tallies.pop(n, None), before[n], evict_after)
        for n, column in enumerate(columns.sparse)
    ]
    encoding = Encoding(
        replace(columns, sparse=tuple(column for column, _ in learned)),
        np.where(is_scaled, means, 0).astype(np.float32),
        np.where(is_scaled & (spreads > 1e-6), spreads, 1).astype(np.float32),
        [vocabulary.keys for _, vocabulary in learned],
        float(np.float32(mean_weight)),
    )
    if earlier:
        encoding = replace(encoding, means=earlier.encoding.means, spreads=earlier.encoding.spreads)
    warnings = [
        f"The label {label} is {rate:.0f} in all training rows, so the model cannot learn it. "
        "Check --label, and whether the file is sorted by it."
        for label, rate in zip(columns.labels, rates, strict=True)
        if rate in (0, 1)
    ]
    leaks = max(processes.gather("look for leaks", leaks), key=len)
    return Fitted(encoding, [vocabulary for _, vocabulary in learned], warnings + leaks)
