"""What a lookup asks for, and the ids of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numba.extending import register_jitable

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.planners.spec.tables import Table

OutOfRange = Literal["raise", "wrap", "skip"]

_STORE = 32


class FeatureSpec(NamedTuple):
    """One feature looked up in one table."""

    name: str
    table: str
    num_embeddings: int
    embedding_dim: int
    mean: bool = False


Read = FeatureSpec  # as the pickles of release 0.1 name it


@dataclass(frozen=True, eq=False)
class Query:
    """The part of a lookup that stays the same from batch to batch.

    Pooled, the result has a row for each sample with the features side by side. Otherwise it has a
    row for each id, feature after feature, and all features have one width.
    """

    features: tuple[FeatureSpec, ...]
    pooled: bool
    out_of_range: OutOfRange = "raise"

    def __setstate__(self, state: dict[str, Any]) -> None:
        features = state.get("features") or state["reads"]  # as release 0.1 has it
        Query.__init__(self, features, state["pooled"], state["out_of_range"])

    @cached_property
    def first_columns(self) -> np.ndarray:
        """Where each feature's columns start in the result."""
        widths = np.array([feature.embedding_dim for feature in self.features])
        return np.cumsum(widths) - widths if self.pooled else np.zeros_like(widths)

    @cached_property
    def limits(self) -> np.ndarray:
        return np.array([feature.num_embeddings for feature in self.features], np.int64)

    @property
    def width(self) -> int:
        return int(self.first_columns[-1]) + self.features[-1].embedding_dim

    @cached_property
    def features_by_table(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, feature in enumerate(self.features):
            indices.setdefault(feature.table, []).append(index)
        return indices


def query_of(tables: Sequence[Table]) -> Query:
    """One feature for each of the tables' pooling factors."""
    if len({table.pooled or -table.embedding_dim for table in tables}) > 1:
        raise ValueError(
            "A collection's tables are all pooled, or all sequences of one width. Give the others "
            "a collection of their own."
        )
    features = tuple(
        FeatureSpec(f"{table.name}/{number}", table.name, table.num_embeddings, table.embedding_dim)
        for table in tables
        for number in range(len(table.pooling_factors))
    )
    return Query(features, pooled=tables[0].pooled)


@dataclass(frozen=True)
class IdBatch:
    """The ids of one batch, for all features of a query.

    Bag b holds `ids[offsets[b]:offsets[b + 1]]`, and feature f owns bags `spans[f, 0]:spans[f, 1]`.
    `weights`, if given, has a float32 for each id. The rest is int64. With several processes, a
    batch is this one's share, unless `is_global` says that each has the same whole batch.
    """

    ids: np.ndarray
    offsets: np.ndarray
    spans: np.ndarray
    weights: np.ndarray | None = None
    is_global: bool = False

    def owning(self) -> "IdBatch":
        """With a copy of each array that is a view, and so may be on the caller's memory."""
        ids, offsets, weights = (
            own if own is None or own.base is None else own.copy()
            for own in (self.ids, self.offsets, self.weights)
        )
        return IdBatch(ids, offsets, self.spans, weights, self.is_global)  # type: ignore[arg-type]

    @property
    def id_spans(self) -> np.ndarray:
        return self.offsets[self.spans]

    @property
    def id_counts(self) -> np.ndarray:
        starts, stops = self.id_spans.T
        return stops - starts

    @property
    def num_samples(self) -> int:
        return int(self.spans[0, 1] - self.spans[0, 0])

    def num_results(self, query: Query) -> int:
        return self.num_samples if query.pooled else int(self.id_counts.sum())

    def first_rows(self, query: Query) -> np.ndarray:
        """Where each feature's rows start in the result."""
        return np.zeros_like(self.spans[:, 0]) if query.pooled else offsets_of(self.id_counts)[:-1]


@register_jitable(forceinline=True)
def rows_of_ids(ids: Any, num_embeddings: int, wrap: bool) -> tuple[Any, Any]:
    """The row of each id, and whether the id is kept: one out of range is wrapped, or skipped.

    This and `mean_weight` are plain arithmetic, so that they take NumPy arrays, torch tensors, and
    the scalars of a Numba kernel.
    """
    rows = ids % num_embeddings if wrap else ids
    return rows, (rows >= 0) & (rows < num_embeddings)


@register_jitable(forceinline=True)
def row_of_id(id_: int, num_embeddings: int, wrap: bool) -> tuple[int, bool]:
    """`rows_of_ids` for one id. A modulo is slow, so an id that is in range is spared it."""
    row, is_kept = rows_of_ids(id_, num_embeddings, False)
    return (row, True) if is_kept else rows_of_ids(id_, num_embeddings, wrap)


@register_jitable(forceinline=True)
def mean_weight(num_kept: Any) -> Any:
    """The weight of each id of a mean-pooled bag. Skipped ids do not count."""
    return 1 / (num_kept + (num_kept == 0))


@register_jitable(forceinline=True)
def list_bags(
    offsets: np.ndarray,
    start: int,
    stop: int,
    first_target: int,
    stride: int,
    targets: np.ndarray,
) -> None:
    """For each id of the bags `start:stop`, `first_target + bag * stride`.

    A store of fixed size needs no branch, and the next bag overwrites it.
    """
    for bag in range(start, stop):
        at = offsets[np.uintp(bag)] - offsets[start]
        end = offsets[np.uintp(bag + 1)] - offsets[start]
        target = first_target + bag * stride
        if at + _STORE <= len(targets):
            for step in range(_STORE):
                targets[np.uintp(at + step)] = target
            at += _STORE
        for rest in range(at, end):
            targets[np.uintp(rest)] = target


class Terms(NamedTuple):
    """A feature's result as a sum: the result row, table row and weight of each id that is kept."""

    results: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


def terms_of(query: Query, batch: IdBatch, index: int) -> Terms:
    feature, span = query.features[index], slice(*batch.id_spans[index])
    wrap = query.out_of_range == "wrap"
    rows, is_kept = rows_of_ids(batch.ids[span], feature.num_embeddings, wrap)
    if query.pooled:
        lengths = np.diff(batch.offsets[batch.spans[index, 0] : batch.spans[index, 1] + 1])
        results = np.repeat(np.arange(len(lengths)), lengths)
    else:
        results = batch.first_rows(query)[index] + np.arange(len(rows))
    results = results[is_kept]
    if batch.weights is None:
        weights = np.ones(len(results), np.float32)
    else:
        weights = batch.weights[span][is_kept]
    if feature.mean:
        weights = weights * mean_weight(np.bincount(results)).astype(np.float32)[results]
    return Terms(results, rows[is_kept], weights)


def sort_by_row(rows: np.ndarray, stable: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts some terms' `rows`, and the offsets of the distinct rows in it."""
    order = np.argsort(rows, stable=stable)
    return order, np.flatnonzero(np.diff(rows[order], prepend=-1, append=-2))


def check_ids(query: Query, batch: IdBatch) -> dict[FeatureSpec, int]:
    """Refuse an id out of range or, where the query allows those, count them by feature."""
    id_spans = batch.id_spans
    counts = _count_out_of_range(batch.ids, id_spans, query.limits)
    found = {}
    for index in counts.nonzero()[0]:
        feature = query.features[index]
        if query.out_of_range == "raise":
            ids = batch.ids[slice(*id_spans[index])]
            bad = ids[~rows_of_ids(ids, feature.num_embeddings, wrap=False)[1]][0]
            raise IndexError(
                f"Feature {feature.name!r} has id {bad}, but table {feature.table!r} has rows 0 to "
                f"{feature.num_embeddings - 1}. Hash the ids into that range, enlarge the table, "
                "or pass out_of_range='wrap' or 'skip'."
            )
        found[feature] = int(counts[index])
    return found


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.empty(len(lengths) + 1, np.int64)
    _accumulate(lengths, offsets)
    return offsets


@cached_njit()
def _accumulate(lengths: np.ndarray, offsets: np.ndarray) -> None:
    total = 0
    for bag in range(len(lengths)):
        offsets[bag], total = total, total + lengths[bag]
    offsets[-1] = total


@cached_njit()
def has_impossible_bag(offsets: np.ndarray, num_ids: int) -> bool:
    found, ends = False, offsets[1:]
    for bag in range(len(ends)):
        found |= bool(np.uint64(ends[bag] - offsets[bag]) > np.uint64(num_ids))
    return found


@cached_njit()
def _count_out_of_range(ids: np.ndarray, id_spans: np.ndarray, limits: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(limits), np.int64)
    for feature in range(len(limits)):
        span, limit, kept = ids[id_spans[feature, 0] : id_spans[feature, 1]], limits[feature], 0
        for at in range(len(span)):
            kept += rows_of_ids(span[at], limit, False)[1]
        counts[feature] = len(span) - kept
    return counts
