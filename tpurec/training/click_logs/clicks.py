"""A click log in Criteo's layout, in memory."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import TableSource
from tpurec.training.inputs.names import CRITEO, CRITEO_SPARSE, NUM_DENSE, NUM_SPARSE

__all__ = ["FEATURES", "NUM_DENSE", "NUM_SPARSE", "ClickLog", "as_dataset", "split_off_test"]

FEATURES = CRITEO_SPARSE


@dataclass(frozen=True)
class ClickLog:
    """`labels` [rows], `dense` [rows, 13] with NaN where missing, and `sparse` [rows, 26]."""

    labels: np.ndarray
    dense: np.ndarray
    sparse: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "ClickLog":
        return ClickLog(self.labels[rows], self.dense[rows], self.sparse[rows])

    @classmethod
    def join(cls, parts: list["ClickLog"]) -> "ClickLog":
        columns = zip(*((part.labels, part.dense, part.sparse) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


def as_dataset(log: ClickLog) -> Dataset:
    table = pa.table([log.labels, *log.dense.T, *log.sparse.T], names=CRITEO)
    return Dataset.of(TableSource("the click log in memory", table))


def rows_kept(rows: int, fraction: float, purpose: str) -> int:
    """Those before the last `fraction`."""
    cut = int(rows * (1 - fraction) + 1e-9) if 0 < fraction < 1 else 0
    if not 0 < cut < rows:
        raise ValueError(
            f"A {purpose} fraction of {fraction} of {rows} row(s) leaves nothing to train or to "
            "test on. Choose one between 0 and 1, or give more rows."
        )
    return cut


def split_off_test(log: ClickLog, fraction: float) -> tuple[ClickLog, ClickLog]:
    """The test rows are the last ones."""
    cut = rows_kept(len(log), fraction, "test")
    return log[:cut], log[cut:]


def generate_clicks(rows: int = 50_000) -> ClickLog:
    """Clicks follow a hidden effect for each id, two counts, and one pair of features."""
    random = np.random.default_rng(0)
    sizes = np.geomspace(8, 20_000, NUM_SPARSE).astype(int)
    sparse = (random.zipf(1.2, (rows, NUM_SPARSE)) - 1) % sizes
    activity = random.normal(size=(rows, NUM_DENSE))
    effects = [random.normal(size=size)[ids] for size, ids in zip(sizes, sparse.T, strict=True)]
    score = 0.3 * np.sum(effects, axis=0) + 0.5 * effects[0] * effects[1]
    score += 0.6 * (activity[:, 0] - activity[:, 1])
    clicked = random.logistic(size=rows) < score - score.mean() - 1.5
    dense = np.floor(np.exp(2 + activity))
    return ClickLog(clicked.astype(np.float32), dense.astype(np.float32), sparse)
