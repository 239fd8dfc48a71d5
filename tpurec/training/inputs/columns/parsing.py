"""Turns the cells of a piece of a file into `Rows`, or says which is the first bad one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tpurec.training.inputs.columns import categories, numbers
from tpurec.training.inputs.columns.roles import Columns, Sparse
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import BadCell, Cells, Piece
from tpurec.training.inputs.rows import Rows


@dataclass(frozen=True)
class _Edited(Cells):
    """Cells that are not quite those of their file, by the columns' names."""

    named: dict[str, pa.Array]

    def __getitem__(self, name: str) -> pa.Array:
        return self.named[name]


def pieces_of(data: Dataset, columns: Columns) -> Iterator[Piece]:
    return data.pieces(columns.names, columns.optional)


def parse(cells: Cells, columns: Columns) -> Rows:
    """Dense values are NaN where missing, and ids are keys. Without a label, labels are 0."""
    absent = [name for name in columns.optional if not cells.source.has(name)]
    edits = dict.fromkeys(absent, pa.nulls(len(cells.numbers), pa.string()))
    if cells.source.separator == ";":
        compared = [label.name for label in columns.labels if label.comparison]
        numeric = [*(column.name for column in columns.dense), *compared, columns.weight]
        names = [name for name in numeric if name and name not in edits]
        may_have_commas = columns.decimal_commas or cells.spans(names).hold(*b",,")
        written = {name: cells[name] for name in names if may_have_commas}
        if changed := numbers.with_points(written, columns.decimal_commas):
            edits, columns = edits | changed, replace(columns, decimals=True)
    if edits:
        kept = {name: cells[name] for name in columns.names if name not in edits}
        cells = _Edited(cells.source, {}, cells.numbers, kept | edits)
    try:
        rows = _parse(cells, columns)
    except BadCell as error:
        if not cells.source.names_first_error:
            raise
        errors = [_first_error(cells, alone) for alone in _one_by_one(columns)]
        raise min(filter(None, [*errors, error]), key=lambda bad: (bad.row, bad.place)) from None
    if not columns.decimals:
        numbers.check_points(cells, columns.dense, rows.dense)
    return rows


def _parse(cells: Cells, columns: Columns) -> Rows:
    count = len(cells.numbers)
    each = [numbers.labels(cells, label) for label in columns.labels]
    labels = np.stack(each, 1) if len(each) > 1 else each[0] if each else np.zeros(count, "float32")
    weights = np.ones(count, np.float32)
    if columns.weight:
        weights = numbers.weights(cells, columns.weight)
    singles = [column for column in columns.sparse if not column.separator]
    ids = categories.single_keys(cells, singles, columns)
    bags = tuple(
        categories.bag_keys(cells, own, columns) for own in columns.sparse if own.separator
    )
    groups = None
    if columns.group:
        alike = (column for column in singles if column.name == columns.group)
        groups = categories.single_keys(cells, [next(alike, Sparse(columns.group))], columns)[0]
    return Rows(labels, weights, numbers.dense(cells, columns.dense).T, ids.T, bags, groups)


def _one_by_one(columns: Columns) -> Iterator[Columns]:
    blank = Columns(None, None, (), (), refuses_floats=columns.refuses_floats)
    yield from (replace(blank, weight=columns.weight), replace(blank, group=columns.group))
    yield from (replace(blank, label=label) for label in columns.labels)
    for name in columns.names:
        dense = tuple(column for column in columns.dense if column.name == name)
        sparse = tuple(column for column in columns.sparse if column.name == name)
        yield replace(blank, dense=dense, sparse=sparse)


def _first_error(cells: Cells, alone: Columns) -> BadCell | None:
    """A column has several checks, and a later one may find an earlier row."""
    first = None
    while len(cells.numbers):
        try:
            _parse(cells, alone)
            break
        except BadCell as error:
            first, before = error, {name: cells[name][: error.row] for name in alone.names}
            cells = _Edited(cells.source, {}, cells.numbers[: error.row], before)
    return first
