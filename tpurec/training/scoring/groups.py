"""AUC by group, such as by user: how well each group's own rows are ranked."""

import numpy as np

from tpurec.embeddings.runtime import processes

MAX_ROWS = 250_000_000
"""Unlike the other metrics, this one keeps every row."""


class GroupedScores:
    """The group, logit, label and weight of each row, for one task."""

    def __init__(self) -> None:
        empty = np.empty(0, np.float32)
        self._parts = [(empty.astype(np.int64), empty, empty > 0, empty)]

    def add(
        self, groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        self._parts.append((groups.copy(), logits.copy(), labels > 0, weights.copy()))

    def auc(self) -> float | None:
        """The mean over the groups that have both classes, by their weight, in all processes."""
        local = list(map(np.concatenate, zip(*self._parts, strict=True)))
        shares = processes.gather("collect groups", local)
        groups, logits, labels, weights = map(np.concatenate, zip(*shares, strict=True))
        order = np.lexsort((logits, groups))
        groups, logits, labels, weights = (own[order] for own in (groups, logits, labels, weights))
        is_first = np.r_[True, groups[1:] != groups[:-1]]
        ties = np.flatnonzero(is_first | np.r_[True, logits[1:] != logits[:-1]])
        clicks, others = (
            np.add.reduceat(weights * own, ties, dtype=np.float64) for own in (labels, ~labels)
        )
        starts, owners = np.flatnonzero(is_first[ties]), is_first[ties].cumsum() - 1
        before = others.cumsum() - others
        in_order = clicks * (before - before[starts][owners] + others / 2)
        in_order, clicks, others = (np.bincount(owners, own) for own in (in_order, clicks, others))
        if not (has_both := clicks * others > 0).any():
            return None
        each = in_order[has_both] / (clicks * others)[has_both]
        return float(np.average(each, weights=(clicks + others)[has_both]))
