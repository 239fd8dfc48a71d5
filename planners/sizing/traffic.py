"""How many ids, distinct rows and partial sums a table's lookups are expected to have."""

import functools
import math

import numpy as np

from tpurec.planners.spec.tables import MAX_SKEW, Table

_BINS_PER_DOUBLING = 4


@functools.lru_cache(maxsize=4096)
def _popularity(rows: int, skew: float) -> tuple[np.ndarray, np.ndarray]:
    """Rows in bins of about equal popularity: their sizes, and the chance of one row in each."""
    edges = np.unique(np.geomspace(1, rows + 1, _BINS_PER_DOUBLING * rows.bit_length()).round())
    sizes, weights = np.diff(edges), np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -skew
    return sizes, weights / (sizes @ weights)


@functools.lru_cache(maxsize=65536)
def distinct_among(draws: float, rows: int, skew: float) -> float:
    if rows == 1:
        return min(draws, 1)
    if not skew:
        return min(draws, -rows * math.expm1(draws * math.log1p(-1 / rows)))
    sizes, chances = _popularity(rows, skew)
    return min(draws, float(-sizes @ np.expm1(draws * np.log1p(-chances))))


def fit_skew(counts: np.ndarray, rows: int) -> float:
    """The skew under which ids repeat as often as in a sample that has these counts of each.

    The two are matched on few enough draws that many of the sample's ids have yet to appear.
    """
    draws = min(int(counts.sum()), 2 * len(counts))
    distinct = (1 - (1 - draws / counts.sum()) ** counts).sum()
    distinct += math.sqrt(draws - min(draws, distinct)) + 0.5  # so that chance repeats are no skew
    low, high = 0.0, float(MAX_SKEW)
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (
            (middle, high) if distinct_among(draws, rows, middle) > distinct else (low, middle)
        )
    return round(low, 2)


def ids(table: Table, samples: float) -> float:
    return samples * table.num_poolings * sum(table.pooling_factors)


def distinct_ids(table: Table, samples: float) -> float:
    return distinct_among(ids(table, samples), table.num_embeddings, table.skew)


def bags(table: Table, samples: float) -> float:
    if not table.pooled:
        return ids(table, samples)
    return samples * table.num_poolings * len(table.pooling_factors)


def partial_sums(table: Table, samples: float, owners: int) -> float:
    """Each owner returns one for each bag in which it holds an id."""
    if not table.pooled:
        return ids(table, samples)
    factors, samples = table.pooling_factors, samples * table.num_poolings
    return samples * sum(min(n, owners * (1 - (1 - 1 / owners) ** n)) for n in factors)


def busiest_share(table: Table, owners: int) -> float:
    """The share of the ids that goes to the owner of the most popular one."""
    top = float(_popularity(table.num_embeddings, table.skew)[1][0]) if table.skew else 0
    top = max(top, 1 / table.num_embeddings)
    return top + (1 - top) / owners if top > 1e-3 / owners else 1 / owners
