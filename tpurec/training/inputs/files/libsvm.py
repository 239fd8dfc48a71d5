"""A file of libsvm's and libfm's `label index:value` lines, or of libffm's `field:index:value`.

Such a line has no columns. A `Layout`, learned from the training files and kept with the run,
makes the same ones of every file.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.files.locations import Location
from tpurec.training.inputs.files.sources import BATCH_ROWS, Cells, DataSource, Piece
from tpurec.training.inputs.files.text import TextIndex, TextSource

MAX_COLUMNS = 2048

_MAX_PLACES = 128
"""Lines with more ids than this are a list, even if all have as many."""

_NO_FIELD, _QUERY = -1, -2
_PAIR = r"^(qid:\d{1,18}|(\d{1,9}:)?\d{1,18}:[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)$"


class Layout(NamedTuple):
    """The columns after the label.

    Args:
        dense: the field and index of each feature that has had a value other than 1.
        singles: the fields with at most one other index in a line, which is an id.
        lists: the fields with more.
        by_place: lines name no fields, but all have as many ids, so their places are the fields.
        ranges: each place's lowest and highest id, if these ranges rise and do not overlap.
    """

    dense: Sequence[Sequence[int]] = ()
    singles: Sequence[int] = ()
    lists: Sequence[int] = ()
    by_place: bool = False
    ranges: Sequence[Sequence[int]] = ()

    def columns(self) -> dict[str, str]:
        """Each column's name and type."""
        named = {_NO_FIELD: "features", _QUERY: "qid"}
        dense = (f"feature_{i}" if f == _NO_FIELD else f"field_{f}_{i}" for f, i in self.dense)
        return (
            dict.fromkeys(dense, "dense")
            | {named.get(field, f"field_{field}"): "sparse" for field in self.singles}
            | {named.get(field, f"field_{field}"): "sparse_list" for field in self.lists}
        )


class _Pairs(NamedTuple):
    """The labels and lines of some rows, and for each of their pairs its row and its parts."""

    labels: pa.Array
    lines: np.ndarray
    rows: np.ndarray
    fields: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    def dense_columns(self, dense: Sequence[Sequence[int]]) -> np.ndarray:
        """For each pair its place in `dense`, which is sorted, or -1."""
        found, keys = np.full(len(self.rows), -1), np.array(dense, np.int64).reshape(-1, 2)
        for field in np.unique(keys[:, 0]):
            own, at = np.flatnonzero(keys[:, 0] == field), np.flatnonzero(self.fields == field)
            near = own[np.searchsorted(keys[own, 1], self.indices[at]).clip(max=len(own) - 1)]
            found[at] = np.where(keys[near, 1] == self.indices[at], near, -1)
        return found


class LibsvmSource(DataSource):
    """A file of such lines, as the columns of a `Layout`. The first is `label`, or `column_1`."""

    def __init__(self, location: Location, index: TextIndex, layout: Layout) -> None:
        columns = layout.columns()
        super().__init__(location.name, ["label", *columns])
        self._places["column_1"] = {0}
        self._types |= dict(enumerate(columns.values(), 1))
        self._text, self._layout, self.separator = TextSource(location, index), layout, " "
        self.rows, self.fingerprint = index.rows, index.fingerprint

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        for text, lines in _batches(self._text, start, stop):
            yield functools.partial(self._parse, places, text, lines)

    def _parse(self, places: Sequence[int], text: pa.Array, lines: np.ndarray) -> Cells:
        layout, pairs = self._layout, _split(self.name, text, lines)
        dense = pairs.dense_columns(layout.dense)
        is_id = dense < 0
        unknown = is_id & (pairs.values != 1)
        self._refuse(pairs, unknown, "has a value other than 1, which it never had in training")
        fields = self._fields(pairs, is_id)
        order = np.array([*layout.singles, *layout.lists], np.int64)
        self._refuse(pairs, is_id & ~np.isin(fields, order), "is in no field of the training data")
        owners = 1 + dense
        by_field = np.argsort(order)
        own = by_field[np.searchsorted(order[by_field], fields[is_id])]
        owners[is_id] = 1 + len(layout.dense) + own

        by_owner = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[by_owner], np.arange(len(self.names) + 1))
        columns = {0: pairs.labels}
        for place in filter(None, places):
            columns[place] = self._column(place, pairs, by_owner[bounds[place] : bounds[place + 1]])
        return Cells(self, columns, lines)

    def _column(self, place: int, pairs: _Pairs, chosen: np.ndarray) -> pa.Array:
        kind, rows = self._types[place], pairs.rows[chosen]
        counts = np.bincount(rows, minlength=len(pairs.lines))
        if kind == "sparse_list":
            offsets = np.r_[0, np.cumsum(counts)].astype(np.int32)
            return pa.ListArray.from_arrays(offsets, pairs.indices[chosen])
        if counts.max() > 1:
            raise ValueError(
                f"{self.name}, line {pairs.lines[np.argmax(counts > 1)]} has several values for "
                f"{self.names[place]}, which takes one. Keep one of them."
            )
        given = pairs.values if kind == "dense" else pairs.indices
        cells = np.zeros(len(counts), given.dtype)
        cells[rows] = given[chosen]
        return pa.array(cells, mask=None if kind == "dense" else counts == 0)

    def _fields(self, pairs: _Pairs, is_id: np.ndarray) -> np.ndarray:
        """An id's range tells its field, so lines may lack some. Else its place does."""
        if not self._layout.by_place:
            return pairs.fields
        at = np.flatnonzero(is_id & (pairs.fields == _NO_FIELD))
        rows, ids, fields = pairs.rows[at], pairs.indices[at], pairs.fields.copy()
        count = sum(field > 0 for field in self._layout.singles)
        is_full = np.bincount(rows)[rows] == count
        own = np.where(is_full, 1 + np.arange(len(at)) - np.searchsorted(rows, rows), _NO_FIELD)
        if self._layout.ranges:
            lows, highs = np.array(self._layout.ranges).T
            after = np.searchsorted(lows, ids, "right")
            own = np.where((after > 0) & (ids <= highs[after - 1]), after, own)
        fields[at] = own
        problem = f"has no clear field, since the line lacks the {count} ids of the training lines"
        self._refuse(pairs, is_id & (fields == _NO_FIELD), problem)
        return fields

    def _refuse(self, pairs: _Pairs, is_bad: np.ndarray, problem: str) -> None:
        for at in np.flatnonzero(is_bad)[:1]:
            raise ValueError(
                f"{self.name}, line {pairs.lines[pairs.rows[at]]}: the index {pairs.indices[at]} "
                f"{problem}. Write all files alike, or train on this one too."
            )


def _batches(source: TextSource, start: int, stop: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
    for text, lines, _ in source.read_rows(start, stop):
        for at in range(0, len(lines), BATCH_ROWS):
            yield text[at : at + BATCH_ROWS], lines[at : at + BATCH_ROWS]


def _split(name: str, text: pa.Array, lines: np.ndarray) -> _Pairs:
    halves = pc.split_pattern(text.cast(pa.string()), "#", max_splits=1)
    if len(halves.values) > len(text):  # quotes in comments join lines as they do in CSV
        is_joined = pc.match_substring_regex(text, r"[\r\n][^\r\n]")
        if (bad := pc.index(is_joined, True).as_py()) >= 0:
            raise ValueError(f"{name}, line {lines[bad]}: a quote is not closed; remove it.")
    text = pc.list_element(halves, 0)
    lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
    words, rows = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    is_pair = np.ones(len(words), bool)
    labels = pc.list_element(lists, 0)
    has_none = pc.match_substring(labels, ":")  # as in a file to predict for
    is_pair[lists.offsets.to_numpy()[:-1]] = has_none.to_numpy(zero_copy_only=False)
    words, rows = words.filter(is_pair), rows[is_pair]
    is_comment = pc.equal(labels, "")
    if (bad := pc.index(is_comment, True).as_py()) >= 0:
        raise ValueError(f"{name}, line {lines[bad]} is a comment among the rows; remove it.")
    if (bad := pc.index(pc.match_substring_regex(words, _PAIR), False).as_py()) >= 0:
        raise ValueError(
            f"{name}, line {lines[rows[bad]]}: expected libsvm's index:value or libffm's "
            f"field:index:value, but found {words[bad].as_py()[:40]!r}. An index has up to 18 "
            "digits. If the file is in neither format, give --separator."
        )
    is_query = pc.starts_with(words, "qid").to_numpy(zero_copy_only=False)
    parts = pc.split_pattern(words, ":")
    flat, ends = parts.flatten(), parts.offsets.to_numpy()[1:]
    indices = flat.take(ends - 2 + is_query).cast(pa.int64()).to_numpy()
    values = pc.ascii_ltrim(flat.take(ends - 1), "+").cast(pa.float64()).to_numpy()
    fields, has_field = np.where(is_query, _QUERY, _NO_FIELD), np.diff(ends, prepend=0) == 3
    fields[has_field] = flat.take(ends[has_field] - 3).cast(pa.int64()).to_numpy()
    labels = pc.if_else(has_none, None, pc.ascii_ltrim(labels, "+"))
    return _Pairs(labels, lines, rows, fields, indices, np.where(is_query, 1, values))


@sendable
class _Census(NamedTuple):
    """What some lines hold.

    Args:
        dense: the field and index of each feature with a value other than 1.
        most: for each field, the most ids in a line.
        ranges: the lowest and highest id in each place, if all lines have as many without a field.
        is_sorted: those ids rise in every line.
    """

    dense: list[tuple[int, int]]
    most: dict[int, int]
    ranges: np.ndarray | None
    is_sorted: bool

    @classmethod
    def of(cls, pairs: _Pairs, dense: Sequence[Sequence[int]]) -> "_Census":
        """Features in `dense` are no ids."""
        valued = pairs.values != 1
        keys = zip(pairs.fields[valued].tolist(), pairs.indices[valued].tolist(), strict=True)
        is_id, size = pairs.dense_columns(dense) < 0, len(pairs.lines)
        cells, counts = np.unique((pairs.fields * size + pairs.rows)[is_id], return_counts=True)
        fields, firsts = np.unique(cells // size, return_index=True)
        most = zip(fields.tolist(), np.maximum.reduceat(counts, firsts).tolist(), strict=True)
        is_id &= pairs.fields == _NO_FIELD
        ranges, is_sorted = None, False
        if not np.ptp(np.bincount(pairs.rows[is_id], minlength=size)):
            ids = pairs.indices[is_id].reshape(size, -1)
            ranges = np.c_[ids.min(axis=0), ids.max(axis=0)]
            is_sorted = bool((ids[:, 1:] > ids[:, :-1]).all())
        return cls(sorted(set(keys)), dict(most), ranges, is_sorted)

    def merge(self, other: "_Census") -> "_Census":
        most = self.most | {
            field: max(n, self.most.get(field, 0)) for field, n in other.most.items()
        }
        ranges, first, second = None, self.ranges, other.ranges
        if first is not None and second is not None and len(first) == len(second):
            ranges = np.c_[np.minimum(first, second)[:, 0], np.maximum(first, second)[:, 1]]
        dense = sorted({*self.dense, *other.dense})
        return _Census(dense, most, ranges, self.is_sorted and other.is_sorted).checked()

    def checked(self) -> "_Census":
        if len(self.dense) + len(self.most) > MAX_COLUMNS:
            raise ValueError(
                f"The libsvm or libffm lines would make over {MAX_COLUMNS:,} columns, the limit: "
                "one for each field, and one for each index with a value other than 1. Ids have no "
                "weights here, so write their values as 1."
            )
        return self


def learn_layout(sources: Sequence[TextSource]) -> Layout:
    """From all rows. Each process takes some of the files."""
    census = _count(sources, ())
    if census.dense:
        census = _count(sources, census.dense)
    singles = sorted(field for field, count in census.most.items() if count == 1)
    lists = sorted(census.most.keys() - singles)
    ranges = census.ranges
    if ranges is None or not 0 < len(ranges) <= _MAX_PLACES or max(census.most) > _NO_FIELD:
        return Layout(census.dense, singles, lists)
    rise = bool((ranges[1:, 0] > ranges[:-1, 1]).all())
    if census.is_sorted and not rise:  # as with hashed ids, whose places then mean nothing
        return Layout(census.dense, singles, lists)
    singles = [*range(1, len(ranges) + 1), *[_QUERY] * (_QUERY in singles)]
    return Layout(census.dense, singles, (), True, ranges.tolist() * rise)


def _count(sources: Sequence[TextSource], dense: Sequence[Sequence[int]]) -> _Census:
    own = sources[processes.rank() :: processes.count()]
    parts = ((file.name, *rows) for file in own for rows in _batches(file, 0, file.rows))
    with processes.before_exchange():
        counted = mapped(lambda part: _Census.of(_split(*part), dense).checked(), parts)
        local = functools.reduce(_Census.merge, counted) if own else None
    return functools.reduce(_Census.merge, filter(None, processes.gather("count fields", local)))
