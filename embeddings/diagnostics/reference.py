"""Random batches, and results for them in float64 numpy, which shares no code with the engines."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tpurec.embeddings.batches import FeatureSpec, IdBatch, Query
from tpurec.embeddings.optimizers import Settings
from tpurec.planners.spec.tables import Table

TOLERANCE = 3e-4
"""Rounding reaches 1e-4 in a sum of 8,192 rows, and one lost id there gives about 1e-2."""

MOMENTS = {"m_keep": 0.9, "m_gain": 0.1, "v_keep": 0.99, "v_gain": 0.01}


def largest_error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of results against the expected ones, relative to the largest of those. NaN stays NaN."""
    errors = [np.abs(own - right).max() / max(np.abs(right).max(), 1e-30) for own, right in pairs]
    return float(np.max(errors))


def random_batch(tables: Sequence[Table], size: int, generator: np.random.Generator) -> IdBatch:
    """For `query_of(tables)`: uniform ids, in bags whose mean length is the pooling factor.

    It is the global batch, so every process must draw the same.
    """
    features = [(table, factor) for table in tables for factor in table.pooling_factors]
    lengths = [generator.poisson(factor, size) for _, factor in features]
    limits = np.repeat([table.num_embeddings for table, _ in features], np.sum(lengths, axis=1))
    first_bags = size * np.arange(len(features))
    spans = np.stack([first_bags, first_bags + size], axis=1)
    offsets = np.append(0, np.cumsum(lengths))
    return IdBatch(generator.integers(limits), offsets, spans, is_global=True)


class ReferenceTables:
    """Tables with random weights, which NumPy looks up and updates."""

    def __init__(self, tables: Sequence[Table], generator: np.random.Generator) -> None:
        self._tables = tables
        shapes = {table.name: (table.num_embeddings, table.embedding_dim) for table in tables}
        # Multiples of 1/64, which every float format holds exactly.
        self.weights = {name: generator.integers(-64, 64, own) / 64 for name, own in shapes.items()}
        self._momentum1 = {name: np.zeros(shape) for name, shape in shapes.items()}
        self._momentum2 = {name: np.zeros(shape) for name, shape in shapes.items()}

    def lookup(self, query: Query, batch: IdBatch) -> np.ndarray:
        result = np.zeros((batch.num_results(query), query.width))
        for feature, columns, ids, samples, weights in _entries(query, batch):
            np.add.at(result[:, columns], samples, self.weights[feature.table][ids] * weights)
        return result

    def weight_gradients(self, query: Query, batch: IdBatch, gradient: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                (self.weights[feature.table][ids] * gradient[samples, columns]).sum(axis=1)
                for feature, columns, ids, samples, _ in _entries(query, batch)
            ]
        )

    def update(
        self,
        query: Query,
        lookups: Sequence[tuple[IdBatch, np.ndarray]],
        settings: dict[str, Settings],
    ) -> None:
        sums = {name: np.zeros_like(weights) for name, weights in self.weights.items()}
        touched = {name: np.zeros(len(weights), bool) for name, weights in self.weights.items()}
        for batch, gradient in lookups:
            for feature, columns, ids, samples, weights in _entries(query, batch):
                np.add.at(sums[feature.table], ids, gradient[samples, columns] * weights)
                touched[feature.table][ids] = True
        for table in self._tables:
            name, own, rows = table.name, settings[table.name], touched[table.name]
            step, m, v = sums[name][rows], self._momentum1[name], self._momentum2[name]
            if table.optimizer in ("adagrad", "rowwise_adagrad"):
                is_row_wise = table.optimizer == "rowwise_adagrad"
                v[rows] += (step**2).mean(axis=1, keepdims=True) if is_row_wise else step**2
                step = step / (np.sqrt(v[rows]) + own.eps)
            elif table.optimizer == "adam":
                m[rows] = own.m_keep * m[rows] + own.m_gain * step
                v[rows] = own.v_keep * v[rows] + own.v_gain * step**2
                step = m[rows] / (np.sqrt(v[rows]) + own.eps)
            self.weights[name][rows] -= own.lr * step


def _entries(
    query: Query, batch: IdBatch
) -> Iterator[tuple[FeatureSpec, slice, np.ndarray, np.ndarray, np.ndarray]]:
    """For each pooled feature: its columns, and its ids with their samples and weights."""
    for feature, first, bags, span in zip(
        query.features, query.first_columns, batch.spans, batch.id_spans, strict=True
    ):
        lengths = np.diff(batch.offsets[bags[0] : bags[1] + 1])
        samples = np.repeat(np.arange(len(lengths)), lengths)
        weights = np.ones(len(samples)) if batch.weights is None else batch.weights[slice(*span)]
        columns = slice(first, first + feature.embedding_dim)
        yield feature, columns, batch.ids[slice(*span)], samples, weights[:, None]
