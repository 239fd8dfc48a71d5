"""A click log in memory."""

from dataclasses import dataclass

import numpy as np

NUM_DENSE, NUM_SPARSE = 13, 26
FEATURES = [f"cat_{column}" for column in range(NUM_SPARSE)]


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


def split_off_test(log: ClickLog, fraction: float) -> tuple[ClickLog, ClickLog]:
    """The test rows are the last ones."""
    cut = int(len(log) * (1 - fraction) + 1e-9) if 0 < fraction < 1 else 0
    if not 0 < cut < len(log):
        raise ValueError(
            f"A test fraction of {fraction} of {len(log)} row(s) leaves nothing to train or to "
            "test on. Choose one between 0 and 1, or give more rows."
        )
    return log[:cut], log[cut:]
