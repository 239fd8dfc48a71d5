"""How good the predicted click probabilities are."""

import math
from typing import Any

import numpy as np
from scipy.special import expit

from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.columns.tallies import Tally

MAX_DISTINCT = 2**20
"""Past so many distinct logits, the AUC takes the nearest ones for ties."""

_MAGNITUDE = 2**31 - 1


class Scores:
    """The metrics of any number of rows, in bounded memory."""

    def __init__(self) -> None:
        self._tally = Tally(3, np.float64)  # by logit: weight, weight of clicks, expected clicks
        self._loss, self._dropped_bits = 0.0, 0

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
        in_order = np.where(bits < 0, -1 - (bits & _MAGNITUDE), bits)
        logits, weights = logits.astype(np.float64), weights.astype(np.float64)
        self._loss += float(weights @ np.logaddexp(0, np.where(labels > 0, -logits, logits)))
        self._add(in_order, 0, np.c_[weights, weights * labels, weights * expit(logits)])

    def _add(self, keys: np.ndarray, dropped_bits: int, amounts: np.ndarray) -> None:
        self._tally.add(keys >> (self._dropped_bits - dropped_bits), amounts)
        while self._tally.at_least > MAX_DISTINCT:
            keys, amounts = self._tally.totals()
            self._tally, self._dropped_bits = Tally(3, np.float64), self._dropped_bits + 1
            self._tally.add(keys >> 1, amounts)

    def of_all_processes(self) -> "Scores":
        local = (self._loss, self._dropped_bits, *self._tally.totals())
        shares, joined = processes.gather("add up metrics", local), Scores()
        joined._dropped_bits = max(share[1] for share in shares)
        for loss, dropped_bits, keys, amounts in shares:
            joined._loss += loss
            joined._add(keys, dropped_bits, amounts)
        return joined

    def summary(self) -> dict[str, Any]:
        """A metric that the labels leave undefined, by being all alike, is `None`.

        Normalized entropy is the log loss over that of always predicting these labels' mean.
        Calibration is the predicted clicks over the real ones.
        """
        weights, clicks, expected = self._tally.totals()[1].T
        others, total = weights - clicks, float(weights.sum())
        if not total > 0:
            raise ValueError("The held-out rows all have the weight 0, so they give no metrics.")
        logloss, rate = self._loss / total, float(clicks.sum()) / total
        auc = normalized = None
        if clicks.any() and others.any():
            auc = float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))
            normalized = logloss / (-rate * math.log(rate) - (1 - rate) * math.log1p(-rate))
        calibration = float(expected.sum() / clicks.sum()) if rate else None
        metrics = {"auc": auc, "logloss": logloss, "normalized_entropy": normalized}
        return metrics | {"calibration": calibration}

    def calibration_curve(self, groups: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """The predicted and the real click rate, in groups of equal weight by prediction."""
        amounts = self._tally.totals()[1]
        middles = (amounts[:, 0].cumsum() - amounts[:, 0] / 2) / amounts[:, 0].sum()
        group = np.minimum((middles * groups).astype(int), groups - 1)
        weights, clicks, expected = (np.bincount(group, column) for column in amounts.T)
        filled = weights > 0
        return expected[filled] / weights[filled], clicks[filled] / weights[filled]
