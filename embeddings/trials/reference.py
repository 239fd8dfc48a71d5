"""Lookups and three optimizers in plain float64 numpy, which share no code with the engines."""

from collections.abc import Iterator, Sequence

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query, Read
from tpurec.embeddings.formulas import Settings
from tpurec.planners.tables import Table


class ReferenceTables:
    def __init__(self, tables: Sequence[Table], generator: np.random.Generator) -> None:
        self._tables = tables
        shapes = {table.name: (table.num_embeddings, table.embedding_dim) for table in tables}
        # Multiples of 1/64, which every float format holds exactly.
        self.weights = {name: generator.integers(-64, 64, own) / 64 for name, own in shapes.items()}
        self._first = {name: np.zeros(shape) for name, shape in shapes.items()}
        self._second = {name: np.zeros(shape) for name, shape in shapes.items()}

    def lookup(self, query: Query, batch: IdBatch) -> np.ndarray:
        result = np.zeros((batch.num_results(query), query.width))
        for read, columns, ids, samples, gains in _entries(query, batch):
            np.add.at(result[:, columns], samples, self.weights[read.table][ids] * gains)
        return result

    def update(
        self,
        query: Query,
        lookups: Sequence[tuple[IdBatch, np.ndarray]],
        settings: dict[str, Settings],
    ) -> None:
        sums = {name: np.zeros_like(weights) for name, weights in self.weights.items()}
        touched = {name: np.zeros(len(weights), bool) for name, weights in self.weights.items()}
        for batch, gradient in lookups:
            for read, columns, ids, samples, gains in _entries(query, batch):
                np.add.at(sums[read.table], ids, gradient[samples, columns] * gains)
                touched[read.table][ids] = True
        for table in self._tables:
            name, own, rows = table.name, settings[table.name], touched[table.name]
            step, first, second = sums[name][rows], self._first[name], self._second[name]
            if table.optimizer == "rowwise_adagrad":
                second[rows] += (step**2).mean(axis=1, keepdims=True)
                step = step / (np.sqrt(second[rows]) + own.eps)
            elif table.optimizer == "adam":
                first[rows] = own.m_keep * first[rows] + own.m_gain * step
                second[rows] = own.v_keep * second[rows] + own.v_gain * step**2
                step = first[rows] / (np.sqrt(second[rows]) + own.eps)
            self.weights[name][rows] -= own.lr * step


def _entries(
    query: Query, batch: IdBatch
) -> Iterator[tuple[Read, slice, np.ndarray, np.ndarray, np.ndarray]]:
    """For each read of a pooled query: its columns, and its ids with their samples and gains."""
    for read, first, bags, span in zip(
        query.reads, query.first_columns, batch.spans, batch.id_spans, strict=True
    ):
        lengths = np.diff(batch.offsets[bags[0] : bags[1] + 1])
        samples = np.repeat(np.arange(len(lengths)), lengths)
        gains = np.ones(len(samples)) if batch.weights is None else batch.weights[slice(*span)]
        columns = slice(first, first + read.embedding_dim)
        yield read, columns, batch.ids[slice(*span)], samples, gains[:, None]
