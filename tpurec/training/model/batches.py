"""Turns rows into the tensors that a model takes."""

from collections.abc import Iterator

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

from tpurec.training.click_logs.clicks import ClickLog, as_dataset
from tpurec.training.inputs.columns import roles
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.columns.survey import fit_encoding
from tpurec.training.inputs.rows import Rows

Tensors = tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor, torch.Tensor]
"""Dense features, sparse features, labels and weights."""


def as_tensors(rows: Rows, features: list[str]) -> Tensors:
    values, lengths = map(torch.from_numpy, (np.concatenate(rows.values()), rows.lengths()))
    sparse = KeyedJaggedTensor(features, values, lengths=lengths, stride=len(rows))
    dense = torch.from_numpy(rows.dense.copy())
    return dense, sparse, torch.tensor(rows.labels), torch.tensor(rows.weights)


class BatchEncoder:
    """A job's encoding, for click logs in memory. It learns from the training rows alone."""

    MIN_COUNT = roles.MIN_COUNT

    def __init__(self, train: ClickLog) -> None:
        data = as_dataset(train)
        self._encoding = fit_encoding(data, infer_columns(data, Choices(min_count=self.MIN_COUNT)))

    @property
    def table_sizes(self) -> list[int]:
        return self._encoding.table_sizes

    def batches(self, log: ClickLog, order: np.ndarray, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(order), batch_size):
            data = as_dataset(log[order[start : start + batch_size]])
            rows = Rows.join(list(self._encoding.read(data)))
            yield Batch(*as_tensors(rows, self._encoding.features)[:3])
