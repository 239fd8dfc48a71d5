"""A small log of ad impressions, and a small model of a user's own."""

import csv

import numpy as np
from torch import nn

GENRES = ["drama", "comedy", "war", "sci-fi"]


def impressions(rows=200, seed=0):
    """Columns by name. `None` is a missing value."""
    random = np.random.default_rng(seed)
    users, prices = random.integers(6, size=rows), random.uniform(0, 40, rows).round(2)
    chances = 1 / (1 + np.exp(2.5 - users + (prices - 20) / 20))
    return {
        "request_id": (1000 + 7 * np.arange(rows)).tolist(),
        "user_id": (260 * users).tolist(),
        "country": [[None, "Peru", "Côte d'Ivoire"][n] for n in random.integers(3, size=rows)],
        "genres": [random.permutation(GENRES)[:n].tolist() for n in random.integers(3, size=rows)],
        "price": [None if row % 9 == 4 else price for row, price in enumerate(prices.tolist())],
        "sample_weight": random.choice([0.5, 1, 3], rows).tolist(),
        "clicked": (random.random(rows) < chances).astype(int).tolist(),
    }


def write_csv(path, columns, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, **{"lineterminator": "\n"} | dialect)
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow("|".join(cell) if isinstance(cell, list) else cell for cell in row)
    return path


class WithDropout(nn.Module):
    def __init__(self, tables, num_dense):
        super().__init__()
        width = sum(config.embedding_dim for config in tables.embedding_bag_configs())
        self.tables, self.dense = tables, nn.Linear(num_dense, 1)
        self.sparse = nn.Sequential(nn.Dropout(0.3), nn.Linear(width, 1))

    def forward(self, dense, sparse):
        return self.dense(dense) + self.sparse(self.tables(sparse).values())
