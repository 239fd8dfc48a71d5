"""Checks the raw columns of requests, and has the code that training uses encode them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tpurec.serving.requests import BadRequest, Input, Request, TooLarge, Values
from tpurec.training.inputs.columns.categories import EXACT_BELOW, rounded, split_lists
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.files.sources import BadCell, Cells, DataSource, Piece, as_text
from tpurec.training.inputs.names import spellings
from tpurec.training.inputs.rows import Rows

_NONE = type(None)
_TEXT, _NUMBERS, _LISTS = {str, _NONE}, {int, float, _NONE}, {list, _NONE}
_joined = itertools.chain.from_iterable

_BYTES_AN_ID = 64
"""A shared value is repeated for each row, so a long one counts as several ids."""


class RefusedCell(BadRequest):
    """The error of a cell, which knows the place of its request in the batch."""

    index = 0


class _Requests(DataSource):
    """A batch of requests, as the source of its cells."""

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        raise NotImplementedError("Requests bring their cells with them.")


class RawColumns:
    """The inputs of a model. Each is a raw column, however many features are made of it."""

    def __init__(self, encoding: Encoding, max_rows: int, max_ids: int) -> None:
        self._max_rows, self._max_ids = max_rows, max_ids
        trained = encoding.columns
        self._unused = {*trained.ignored, *trained.names}
        # A number must not depend on its neighbours in a batch to show what its point means.
        columns = replace(encoding.without_labels().columns, decimals=True)
        self._encoding, self._source = (
            replace(encoding, columns=columns),
            _Requests("", columns.names),
        )
        self._sparse = {column.name: column for column in columns.sparse}
        lengths = {column.name: column.length for column in columns.dense}
        self.inputs = [
            Input(name, "BYTES" if name in self._sparse else "FP32", lengths.get(name))
            for name in columns.names
        ]
        self._texts = [
            n
            for n, own in enumerate(self.inputs)
            if own.name in self._sparse and not self._sparse[own.name].separator
        ]
        self._numbers = [
            n
            for n, own in enumerate(self.inputs)
            if own.name not in self._sparse and not own.length
        ]
        self._lists = sorted(set(range(len(self.inputs))) - {*self._texts, *self._numbers})
        self._order = functools.lru_cache(64)(self._find_order)

    def _find_order(self, given: tuple[str, ...]) -> list[str | None]:
        """The request's name for each input."""
        order: list[str | None] = [None] * len(self.inputs)
        for name in given:
            if self._source.has(name):
                if (other := order[place := self._source.place(name)]) is not None:
                    raise BadRequest(f"The inputs {other!r} and {name!r} are one column; keep one.")
                order[place] = name
            elif self._unused.isdisjoint(spellings(name)):
                names = ", ".join(own.name for own in self.inputs)[:400]
                raise BadRequest(f"The model has no input {name!r:.80}. It has {names}.")
        for own, found in zip(self.inputs, order, strict=True):
            if found is None and own.name not in self._encoding.columns.optional:
                raise BadRequest(
                    f"The input {own.name!r} is missing. Give it, if only as empty text."
                )
        return order

    def admit(self, given: Mapping[str, Values]) -> Request:
        order = self._order(tuple(given))
        columns: list[Any] = [[None] if name is None else given[name] for name in order]
        are_lists = set(map(type, columns)) == {list}
        for name, values in () if are_lists else zip(order, columns, strict=True):
            is_sized = getattr(values, "ndim", hasattr(values, "__len__"))
            if isinstance(values, str | bytes | Mapping) or not is_sized:
                raise BadRequest(f"The input {name!r} must be a list, even of one value.")
        rows = max(lengths := list(map(len, columns)))
        if rows > self._max_rows:
            raise TooLarge(
                f"The input {order[lengths.index(rows)]!r} has {rows:,} rows, and the limit is "
                f"{self._max_rows:,}. Send several requests."
            )
        unchecked, ids = list(self._lists), 0
        # Most requests are plain, and checking them column by column would cost more than scoring.
        is_plain = are_lists and min(lengths) == rows > 0
        for places, kinds in ((self._texts, _TEXT), (self._numbers, _TEXT | _NUMBERS)):
            if is_plain and set(map(type, _joined(map(columns.__getitem__, places)))) <= kinds:
                ids += rows * len(places) * (places is self._texts)
            else:
                unchecked += places
        for place in unchecked:
            if lengths[place] not in (1, rows) or not rows:
                raise BadRequest(
                    f"The input {order[place]!r} has {lengths[place]} rows. Give {rows or 'some'}, "
                    "or one value for all."
                )
            cells = self._cells(self.inputs[place], columns[place])
            ids += self._count_ids(self.inputs[place], cells, rows)
            columns[place] = cells if len(cells) == rows else cells * rows
        if ids > self._max_ids:
            longest = max(range(len(order)), key=lambda n: len(str(columns[n][0])))
            raise TooLarge(
                f"The request has {ids:,} ids, and the limit is {self._max_ids:,}. Send fewer "
                f"rows, or less in {order[longest]!r}."
            )
        return Request(columns, rows, ids)

    def _cells(self, own: Input, values: Any) -> list[Any]:
        """Text or `None`, or in a dense column numbers, or in a column of lists a list of those."""
        sparse = self._sparse.get(own.name)
        if type(values) is not list:
            if sparse and getattr(values, "dtype", None) in (np.float32, np.float16):
                values = self._narrow_floats(own.name, np.asarray(values))
            values = values.tolist() if hasattr(values, "tolist") else values
            values = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
        kinds = set(map(type, values))
        if kinds <= _TEXT or (not sparse and not own.length and kinds <= _NUMBERS):
            return values
        if not (own.length or (sparse and sparse.separator)):
            return [_text(own.name, cell) for cell in values]
        lists = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in values)
        return [
            _items(own, cell) if isinstance(cell, list | tuple) else _text(own.name, cell)
            for cell in lists
        ]

    def _narrow_floats(self, name: str, values: np.ndarray) -> np.ndarray:
        """As Python's floats they would no longer show that they are rounded."""
        flat, columns = pa.array(values.astype(np.float32).ravel()), self._encoding.columns
        is_id = columns.refuses_floats and all(own.name != name for own in columns.dense)
        if is_id and rounded(pa.array(values.ravel())).any():
            raise BadRequest(
                f"The input {name!r} has ids that have lost digits as floats. Send INT64 or BYTES."
            )
        return as_text(flat).to_numpy(zero_copy_only=False).reshape(values.shape)

    def _count_ids(self, own: Input, cells: list[Any], rows: int) -> int:
        sparse = self._sparse.get(own.name)
        count = len(cells) * bool(sparse)
        if sparse and sparse.separator:
            count = sum(_most_items(cell, sparse.separator) for cell in cells)
        if len(cells) < rows:
            is_vector = own.length and type(cells[0]) is list and len(cells[0]) == own.length
            return rows * (count + (0 if is_vector else len(str(cells[0])) // _BYTES_AN_ID))
        return count

    def encode(self, requests: Sequence[Request]) -> Rows:
        """Raises `RefusedCell` for the first request that has a bad one."""
        starts = [0, *itertools.accumulate(request.rows for request in requests)]
        try:
            parts = list(zip(*(request.columns for request in requests), strict=True))
            arrays: dict[int, pa.Array] = {}
            for places, kind in ((self._texts, pa.string()), (self._numbers, pa.float64())):
                cells = list(_joined(_joined(map(parts.__getitem__, places))))
                with contextlib.suppress(pa.ArrowException, ValueError, OverflowError):
                    whole = pa.array(cells, kind)  # one call for all, if they are clean and alike
                    arrays |= {
                        at: whole.slice(n * starts[-1], starts[-1]) for n, at in enumerate(places)
                    }
            for place, own in enumerate(self.inputs):
                if place not in arrays:
                    arrays[place] = self._array(own, place, list(_joined(parts[place])))
            return self._encoding.encode(lambda: Cells(self._source, arrays, np.arange(starts[-1])))
        except BadCell as bad:
            index = int(np.searchsorted(starts, bad.row, "right")) - 1
            name, row = self.inputs[bad.place].name, bad.row - starts[index]
            error = RefusedCell(f"The input {name!r}, at index {row}: {bad.problem}.")
            error.index = index
            raise error from None

    def _array(self, own: Input, place: int, cells: list[Any]) -> pa.Array:
        sparse, kinds = self._sparse.get(own.name), set(map(type, cells))
        try:
            if sparse and list in kinds:
                text = pa.array(
                    [None if type(cell) is list else cell for cell in cells], pa.string()
                )
                each = zip(cells, split_lists(text, sparse.separator).to_pylist(), strict=True)
                lists = [cell if type(cell) is list else items for cell, items in each]
                return pa.array(lists, pa.list_(pa.string()))
            if sparse:
                return pa.array(cells, pa.string())
            if own.length and kinds <= _LISTS:
                return pa.array(cells, pa.list_(pa.float64()))
            if kinds <= _NUMBERS:
                return pa.array(cells, pa.float64())
        except UnicodeError:
            raise _not_unicode(place, cells) from None
        except (pa.ArrowException, OverflowError):  # such as a whole number past 2**53
            pass
        try:  # Arrow reads numbers quickly only if no cell is empty text
            return pa.array(
                [None if cell in ("", None) else str(cell) for cell in cells], pa.string()
            )
        except UnicodeError:
            raise _not_unicode(place, cells) from None

    def examples(self) -> Iterator[Request]:
        """Requests that between them load every kernel which encoding can need."""
        for rows, cell in itertools.product((1, 3), (None, "1", " 1 ", "1e+05", "é")):
            example: dict[str, Values] = {}
            for own in self.inputs:
                sparse = self._sparse.get(own.name)
                is_free = sparse and sparse.spelling != "hexadecimal" and not self._is_dense(own)
                fits = (
                    is_free or cell in (None, "1", " 1 ") or (cell != "é" and self._is_dense(own))
                )
                example[own.name] = [None if own.length or not fits else cell] * rows
            yield self.admit(example)

    def _is_dense(self, own: Input) -> bool:
        return any(column.name == own.name for column in self._encoding.columns.dense)


def _text(name: str, cell: object) -> str | None:
    """As in a text file. A float that may have lost digits keeps the form by which that is seen."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if cell is None or isinstance(cell, str):
        return None if cell is None else str(cell)
    if isinstance(cell, float):
        is_whole = cell.is_integer() and abs(cell) < EXACT_BELOW
        return None if math.isnan(cell) else str(int(cell) if is_whole else cell)
    if isinstance(cell, int):
        return str(cell).lower()
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    raise BadRequest(f"The input {name!r} has {cell!r:.40} where a single value belongs.")


def _items(own: Input, items: Sequence[Any]) -> list[Any]:
    if set(map(type, items)) <= (_NUMBERS if own.length else _TEXT):
        return list(items)
    return [_text(own.name, item) for item in items]


def _most_items(cell: Any, separator: str) -> int:
    if not isinstance(cell, str):
        return len(cell or ())
    marks = {separator, "\x1f", *(", \t\r\n\f" if "[" in cell else "")}
    return 1 + sum(map(cell.count, marks))


def _not_unicode(place: int, cells: list[Any]) -> BadCell:
    texts = ("".join(map(str, cell)) if type(cell) is list else str(cell) for cell in cells)
    error = BadCell()
    error.row = next(
        n for n, text in enumerate(texts) if text.encode(errors="ignore").decode() != text
    )
    error.place, error.problem = place, "its text is not valid Unicode"
    return error
