"""The tables and batches that the speed benchmarks share."""

import argparse
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
"""MLPerf's ids for each sample, by feature."""

MLPERF_TOWER = ([512, 256, 128], [1024, 1024, 512, 256, 1], 3, 512)
NUM_DENSE = 13


@dataclass(frozen=True)
class Workload:
    """Each table has one feature. `ragged` bags hold from none to twice their figure in `bags`."""

    rows: tuple[int, ...] = (300_000,) * 8
    bags: tuple[int, ...] = (20,) * 8
    width: int = 128
    batch_size: int = 2048
    zipf: float = 1.05
    ragged: bool = False

    @property
    def keys(self) -> list[str]:
        return [f"f{index}" for index in range(len(self.rows))]

    def configs(self) -> list[EmbeddingBagConfig]:
        return [
            EmbeddingBagConfig(rows, self.width, name=f"t_{key}", feature_names=[key])
            for rows, key in zip(self.rows, self.keys, strict=True)
        ]

    def features(self, seed: int) -> KeyedJaggedTensor:
        """Popular rows are scattered, as hashing would leave them. A `zipf` of 0 is uniform."""
        random, ids = np.random.default_rng(seed), []
        lengths = np.repeat(self.bags, self.batch_size)
        if self.ragged:
            lengths = random.integers(2 * lengths + 1)
        for rows, count in zip(self.rows, lengths.reshape(len(self.rows), -1).sum(1), strict=True):
            shares, by_rank = _popularity(rows, self.zipf)
            ids.append(by_rank[np.searchsorted(shares, random.random(count))])
        values, lengths = torch.from_numpy(np.concatenate(ids)), torch.from_numpy(lengths).int()
        return KeyedJaggedTensor(self.keys, values, lengths=lengths)

    def gradient(self) -> torch.Tensor:
        return torch.randn(self.batch_size, len(self.rows) * self.width) / self.batch_size


@functools.cache
def _popularity(rows: int, zipf: float) -> tuple[np.ndarray, np.ndarray]:
    shares = np.cumsum(np.arange(1.0, rows + 1) ** -zipf)
    return shares / shares[-1], np.random.default_rng(0).permutation(rows)


def parse_workload(description: str) -> tuple[Workload, int]:
    """The command line's workload, and its number of steps."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", type=int, default=len(Workload.rows))
    parser.add_argument("--rows", type=int, default=Workload.rows[0])
    parser.add_argument("--width", type=int, default=Workload.width)
    parser.add_argument("--batch-size", type=int, default=Workload.batch_size)
    parser.add_argument("--ids-per-bag", type=int, default=Workload.bags[0])
    parser.add_argument("--zipf", type=float, default=Workload.zipf)
    parser.add_argument("--steps", type=int, default=21)
    given = parser.parse_args()
    rows, bags = (given.rows,) * given.tables, (given.ids_per_bag,) * given.tables
    return Workload(rows, bags, given.width, given.batch_size, given.zipf), given.steps
