"""Finds the features that give a label away, in a sample with equally many rows of each class."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.inputs.rows import Rows

ROWS_A_CLASS = 4000
LEAKING_AUC = 0.99

_ENOUGH = 20
"""Of rows of each class, below which a feature may sort them by chance."""

_BINS = 128
_MAX_NUMBERS = 2048
"""Of a row, the rest of which lie deep in long vectors."""


class BalancedSample:
    """For each label and class, the rows that drew the lowest lots."""

    def __init__(self, num_labels: int) -> None:
        self._random = np.random.default_rng(0)
        self._highest = np.ones((num_labels, 2))
        self._parts: list[tuple[Rows, np.ndarray]] = []
        self._pending = 0

    def add(self, rows: Rows) -> None:
        lots = self._random.random(len(rows))
        kept = np.flatnonzero(self._chosen(rows, lots).any(axis=1))
        self._parts.append((rows[kept], lots[kept]))
        self._pending += len(kept)
        if self._pending > ROWS_A_CLASS or len(self._parts) > 1000:
            self._settle()

    def of_label(self, index: int) -> tuple[Rows, np.ndarray]:
        """The rows in random order, and their labels."""
        rows, lots = self._settle()
        chosen = np.flatnonzero(self._chosen(rows, lots)[:, index])
        rows = rows[np.random.default_rng(0).permutation(chosen)]
        return rows, self._classes(rows)[:, index]

    def _classes(self, rows: Rows) -> np.ndarray:
        return rows.labels.reshape(len(rows), len(self._highest)).astype(np.intp)

    def _chosen(self, rows: Rows, lots: np.ndarray) -> np.ndarray:
        return lots[:, None] < self._highest[np.arange(len(self._highest)), self._classes(rows)]

    def _settle(self) -> tuple[Rows, np.ndarray]:
        rows = Rows.join([rows for rows, _ in self._parts])
        lots = np.concatenate([lots for _, lots in self._parts])
        for (label, own_class), highest in np.ndenumerate(self._highest):
            own = lots[(self._classes(rows)[:, label] == own_class) & (lots < highest)]
            if len(own) > ROWS_A_CLASS:
                self._highest[label, own_class] = np.partition(own, ROWS_A_CLASS)[ROWS_A_CLASS]
        kept = np.flatnonzero(self._chosen(rows, lots).any(axis=1))
        self._parts, self._pending = [(rows[kept], lots[kept])], 0
        return self._parts[0]


class _Feature(NamedTuple):
    """A feature's `values` in the sample, and the row that each is in."""

    name: str
    values: np.ndarray
    owners: np.ndarray
    is_ordered: bool = False


def find_leaks(sample: BalancedSample, columns: Columns) -> list[str]:
    """A warning for each."""
    warnings: dict[tuple[int, str], str] = {}
    for index, label in enumerate(columns.labels):
        rows, labels = sample.of_label(index)
        if np.bincount(labels, minlength=2).min() < _ENOUGH:
            continue
        for feature in _features(rows, columns):
            if evidence := _evidence(feature, labels):
                warnings.setdefault(
                    (index, feature.name),
                    f"{feature.name} gives the label {label} away: {evidence}. If it is not known "
                    f"before the label, it is a leak; leave it out with --ignore {feature.name}.",
                )
    return list(warnings.values())


def _features(rows: Rows, columns: Columns) -> Iterator[_Feature]:
    each = np.arange(len(rows))
    for number, values in zip(columns.dense_inputs[:_MAX_NUMBERS], rows.dense.T, strict=False):
        for missing in (-np.inf, 0)[: 1 + np.isnan(values).any()]:
            yield _Feature(number.name, np.nan_to_num(values, nan=missing), each, True)
    for column, values in zip(columns.sparse, rows.ids.T, strict=False):
        yield _Feature(column.name, values, each)
    for column, bag in zip(columns.sparse[rows.ids.shape[1] :], rows.bags, strict=True):
        lengths = bag.value_lengths().to_numpy()
        yield _Feature(column.name, lengths, each, True)
        yield _Feature(column.name, bag.flatten().to_numpy(), np.repeat(each, lengths))


def _evidence(feature: _Feature, labels: np.ndarray) -> str | None:
    values, owners = feature.values, feature.owners
    if len(values) == len(labels) and (owners == np.arange(len(labels))).all():
        # Such as the price paid, or a conversion: it need not be there for every click.
        negatives = values[labels == 0]
        usual = np.sort(negatives)[len(negatives) // 2]
        shares = [(values[labels == own] != usual).mean() for own in (0, 1)]
        if shares[1] * np.bincount(labels).min() >= _ENOUGH and shares[0] < shares[1] / 500:
            return "it has one value where the label is 0, and others only where it is 1"
    if feature.is_ordered:
        edges = np.sort(values)[:: max(1, len(values) // _BINS)]
        values = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    auc = _held_out_auc(np.unique(values, return_inverse=True)[1], owners, labels)
    return f"it alone scores an AUC of {auc:.3f}" if auc >= LEAKING_AUC else None


def _held_out_auc(codes: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> float:
    """Each half of the rows is scored by the rate of the label for its values in the other half."""
    if not len(codes):
        return 0.5
    codes = np.where(np.bincount(codes)[codes] > 1, codes + 1, 0)  # values that come once are one
    places, size = 2 * codes + owners % 2, 2 * codes.max() + 2
    counts, positives = np.bincount(places, None, size), np.bincount(places, labels[owners], size)
    effects = (positives - counts * labels.mean()) / (counts + 1)
    scores = np.bincount(owners, effects[places ^ 1], len(labels))
    ranked, own = np.sort(scores[labels == 0]), scores[labels == 1]
    below = np.searchsorted(ranked, own, "left") + np.searchsorted(ranked, own, "right")
    return float(below.mean() / (2 * len(ranked)))
