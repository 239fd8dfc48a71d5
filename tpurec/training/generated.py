"""The built-in click log: Criteo's layout, with a planted signal."""

import numpy as np

from tpurec.training.clicks import NUM_DENSE, NUM_SPARSE, ClickLog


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
