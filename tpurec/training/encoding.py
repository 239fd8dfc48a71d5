"""Turns rows of a click log into batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

from tpurec.training.clicks import FEATURES, ClickLog


class Encoder:
    """Turns rows into model inputs. It learns from the training rows alone."""

    MIN_COUNT = 5
    """Rarer values share row 0 of their table, where unseen ones also go."""

    def __init__(self, train: ClickLog) -> None:
        self._vocabularies = []
        for column in train.sparse.T:
            values, counts = np.unique(column, return_counts=True)
            self._vocabularies.append(values[counts >= self.MIN_COUNT])
        moments = [(x.mean(), x.std()) for x in map(_compress, train.dense.T)]
        self._mean, spread = np.array(moments, np.float32).T
        self._spread = np.where(spread > 1e-6, spread, np.float32(1))

    @property
    def table_sizes(self) -> list[int]:
        return [len(vocabulary) + 1 for vocabulary in self._vocabularies]

    def batches(self, log: ClickLog, order: np.ndarray, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(order), batch_size):
            rows = log[order[start : start + batch_size]]
            ids = np.concatenate(list(map(_row_numbers, self._vocabularies, rows.sparse.T)))
            lengths = torch.ones(len(ids), dtype=torch.int32)
            yield Batch(
                torch.from_numpy((_compress(rows.dense) - self._mean) / self._spread),
                KeyedJaggedTensor(FEATURES, torch.from_numpy(ids), lengths=lengths),
                torch.from_numpy(rows.labels),
            )


def _compress(counts: np.ndarray) -> np.ndarray:
    """Counts are heavy-tailed. A missing one goes just below zero, to tell the two apart."""
    return np.nan_to_num(np.sign(counts) * np.log1p(np.abs(counts)), nan=-1.0)


def _row_numbers(vocabulary: np.ndarray, values: np.ndarray) -> np.ndarray:
    after = np.searchsorted(vocabulary, values, side="right")
    return np.where(after > np.searchsorted(vocabulary, values), after, 0)
