"""Checks the raw columns of requests, and has the code that training uses encode them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tpurec.serving.requests import BadRequest, Float32s, Input, Request, TooLarge, Values
from tpurec.training.inputs.columns.categories import EXACT_BELOW, split_lists
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.numbers import as_lists, with_point
from tpurec.training.inputs.files.sources import BadCell, Cells, DataSource, Piece
from tpurec.training.inputs.names import spellings
from tpurec.training.inputs.rows import Rows

_NONE = type(None)
_TEXT, _NUMBERS, _LISTS = {str, _NONE}, {int, float, _NONE}, {list, _NONE}
_FLOATS, _PYTHON_LISTS = {float, _NONE}, {list, Float32s}
_PLAIN_NUMBERS = np.typecodes["AllInteger"] + "efd"
_joined = itertools.chain.from_iterable

_BYTES_AN_ID = 64
"""A shared value is repeated for each row, so a long one counts as several ids."""
_BYTES_A_NUMBER = 32
"""So much of each number in a shared list of numbers is not counted."""

_NARROW: dict[str, Any] = {
    **dict.fromkeys(["float32", "torch.float32", "float"], np.float32),
    **dict.fromkeys(["float16", "torch.float16", "halffloat"], np.float16),
}
"""The floats that have fewer digits than Python's, as NumPy, torch and Arrow name them."""
_EXACT_BELOW = {np.float32: 2**24, np.float16: 2**11}


class RefusedCell(BadRequest):
    """The error of a cell, which knows the place of its request in the batch."""

    index = 0


class RequestSource(DataSource):
    """A batch of requests, as the source of its cells."""

    names_first_error = False

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        raise NotImplementedError("Requests bring their cells with them.")

    def order_of(self, given: Sequence[str], unused: Set[str]) -> list[str | None]:
        """The request's name for each column. Of other names, it may have only those `unused`."""
        order: list[str | None] = [None] * len(self.titles)
        for name in given:
            if self.has(name):
                place = self.place(spellings(name)[0])  # it keeps each name that it gets
                if (other := order[place]) is not None:
                    raise BadRequest(f"The inputs {other!r} and {name!r} are one column; keep one.")
                order[place] = name
            elif unused.isdisjoint(spellings(name)):
                names = ", ".join(self.titles)[:400]
                raise BadRequest(f"The model has no input {name!r:.80}. It has {names}.")
        return order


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
            RequestSource("", columns.names),
        )
        self._sparse = {column.name: column for column in columns.sparse}
        lengths = {column.name: column.length for column in columns.dense}
        self._dense = lengths.keys()
        self._ids = self._sparse.keys() - self._dense if columns.refuses_floats else set()
        self._hexadecimal = {own.name for own in columns.sparse if own.spelling == "hexadecimal"}
        self._with_commas = set(self._dense if columns.decimal_commas else ())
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
        order = self._source.order_of(given, self._unused)
        for own, found in zip(self.inputs, order, strict=True):
            if found is None and own.name not in self._encoding.columns.optional:
                raise BadRequest(
                    f"The input {own.name!r} is missing. Give it, if only as empty text."
                )
        return order

    def admit(self, given: Mapping[str, Values]) -> Request:
        order = self._order(tuple(given))
        columns: list[Any] = [[None] if name is None else given[name] for name in order]
        are_lists = set(map(type, columns)) <= _PYTHON_LISTS
        for name, values in () if are_lists else zip(order, columns, strict=True):
            check_list(name, values)
        rows = max(lengths := list(map(len, columns)))
        if rows > self._max_rows:
            raise TooLarge(
                f"The input {order[lengths.index(rows)]!r} has {rows:,} rows, and the limit is "
                f"{self._max_rows:,}. Send several requests."
            )
        unchecked, ids = list(self._lists), 0
        # Most requests are plain, and checking them column by column would cost more than scoring.
        is_plain = are_lists and min(lengths) == rows > 0 and not self._with_commas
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
        if type(values) is np.ndarray and values.ndim == 1 and not own.length:
            if not sparse and values.dtype.char in _PLAIN_NUMBERS:
                return values.tolist()
            if values.dtype.kind in "iu" and own.name not in self._hexadecimal:
                return list(map(str, values.tolist()))
        narrow = _narrow(values) if sparse else None
        if not isinstance(values, list):
            self._check_items(own, len(values), math.prod(getattr(values, "shape", ())))
            values = as_list(values)
        if self._is_ready(own, values, not sparse and not own.length):
            return values
        if not (own.length or (sparse and sparse.separator)):
            return [self._text(own.name, cell, narrow) for cell in values]
        self._check_items(own, len(values), sum(map(_size, values)))
        return [self._list(own, cell, narrow) for cell in values]

    def _check_items(self, own: Input, rows: int, items: int) -> None:
        """Before each of them is converted, which would hold up other requests."""
        if items > (most := max(self._max_ids, rows * (own.length or 1))):
            raise TooLarge(
                f"The input {own.name!r} has {items:,} values, and the limit is {most:,}."
            )

    def _is_ready(self, own: Input, cells: Sequence[Any], takes_numbers: bool) -> bool:
        kinds = set(map(type, cells))
        is_text = kinds <= _TEXT and own.name not in self._with_commas
        return is_text or (takes_numbers and kinds <= _NUMBERS)

    def _list(self, own: Input, cell: Any, narrow: Any) -> list[Any] | str | None:
        if isinstance(cell, np.ndarray):
            cell, narrow = cell.tolist(), None if own.length else _narrow(cell)
        if not isinstance(cell, list | tuple):
            return self._text(own.name, cell, narrow)
        if self._is_ready(own, cell, bool(own.length)):
            return list(cell)
        return [self._text(own.name, item, narrow) for item in cell]

    def _text(self, name: str, cell: Any, narrow: Any) -> str | None:
        """As in a text file. A float that may have lost digits keeps the form that shows it.

        Args:
            narrow: the type that a number had, if that has fewer digits than Python's float.
        """
        if type(cell) is int and not narrow and name not in self._hexadecimal:
            return str(cell)
        if isinstance(cell, np.generic):
            cell, narrow = cell.item(), type(cell) if type(cell) in _EXACT_BELOW else None
        if isinstance(cell, int | float):
            return None if cell != cell else self._number(name, cell, narrow)
        if cell is None:
            return None
        if isinstance(cell, bytes):
            cell = cell.decode(errors="backslashreplace")
        if not isinstance(cell, str):
            raise BadRequest(f"The input {name!r} has {cell!r:.40} where a single value belongs.")
        if (text := with_point(cell) if name in self._with_commas else str(cell)) is None:
            raise BadRequest(
                f"The input {name!r} has {cell!r}, whose point may mark decimals or thousands. "
                "Send a number, or text with a decimal comma as in training."
            )
        return text

    def _number(self, name: str, cell: float, narrow: Any) -> str:
        if name in self._hexadecimal:
            raise BadRequest(
                f"The input {name!r} is hexadecimal, so the number {cell!r:.40} could mean two "
                "values. Send its digits as BYTES."
            )
        if narrow and name in self._ids and abs(cell) >= _EXACT_BELOW[narrow]:
            raise BadRequest(
                f"The input {name!r} has ids that have lost digits as floats. Send INT64 or BYTES."
            )
        if isinstance(cell, int):
            return str(cell).lower()
        if cell.is_integer():
            return str(int(cell) if abs(cell) < EXACT_BELOW else cell)
        is_widened = narrow and abs(cell) < _EXACT_BELOW[narrow] and float(narrow(cell)) == cell
        return str(float(str(narrow(cell))) if is_widened else cell)  # 0.1, not 0.10000000149

    def _count_ids(self, own: Input, cells: list[Any], rows: int) -> int:
        sparse = self._sparse.get(own.name)
        count = len(cells) * bool(sparse)
        if sparse and sparse.separator:
            count = sum(_most_items(cell, sparse.separator) for cell in cells)
        if len(cells) < rows:
            if own.length and type(cells[0]) is list and set(map(type, cells[0])) <= _FLOATS:
                size = _BYTES_A_NUMBER * len(cells[0])
            else:
                size = len(str(cells[0]))
            size = max(0, size - _BYTES_A_NUMBER * (own.length or 0))
            return rows * (count + size // _BYTES_AN_ID)
        return count

    def encode(self, requests: Sequence[Request]) -> Rows:
        """Raises `RefusedCell` for a request that has a bad one."""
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
        if not sparse and kinds <= (_LISTS if own.length else _NUMBERS):
            # It fails for text in a list, and for a whole number past 2**53.
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                return pa.array(cells, pa.list_(pa.float64()) if own.length else pa.float64())
        try:
            if list not in kinds:
                return pa.array(cells if sparse else _as_texts(cells), pa.string())
            text = pa.array([None if type(cell) is list else cell for cell in cells], pa.string())
            split = split_lists(text, sparse.separator) if sparse else as_lists(text)
            each = zip(cells, split.to_pylist(), strict=True)
            lists = [cell if type(cell) is list else items for cell, items in each]
            lists = lists if sparse else [items and _as_texts(items) for items in lists]
            return pa.array(lists, pa.list_(pa.string()))
        except UnicodeError:
            raise _not_unicode(place, cells) from None

    def examples(self) -> Iterator[Request]:
        """Requests that between them load every kernel which encoding can need."""
        for rows, cell in itertools.product((1, 3), (None, "1", " 1 ", "1e+05", "é")):
            example: dict[str, Values] = {}
            for own in self.inputs:
                is_number = cell != "é" and own.name in self._dense
                is_free = own.name not in self._hexadecimal and own.name not in self._dense
                fits = is_free or is_number or cell in (None, "1", " 1 ")
                example[own.name] = [None if own.length or not fits else cell] * rows
            yield self.admit(example)


def check_list(name: str | None, values: object) -> None:
    is_sized = getattr(values, "ndim", hasattr(values, "__len__"))
    if isinstance(values, str | bytes | Mapping | Set) or not is_sized:
        raise BadRequest(f"The input {name!r} must be a list, even of one value.")


def as_list(values: Any) -> list[Any]:
    """Of Python's own values, from a column of NumPy, torch, pandas or Arrow."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def exact_below(values: object) -> float:
    """From this size on, a column of narrow floats may have rounded a whole number."""
    return _EXACT_BELOW.get(_narrow(values), math.inf)


def _narrow(values: object) -> Any:
    """NumPy's type for the floats of a column, if they have fewer digits than Python's."""
    if isinstance(values, list):
        return np.float32 if type(values) is Float32s else None
    if isinstance(values, np.ndarray):
        return values.dtype.type if values.dtype.type in _EXACT_BELOW else None
    name = str(getattr(values, "dtype", getattr(values, "type", ""))).lower()
    return _NARROW.get(name.removesuffix("[pyarrow]"))  # as pandas names Arrow's types


def _size(cell: object) -> int:
    return len(cell) if type(cell) is list else cell.size if type(cell) is np.ndarray else 0


def _as_texts(numbers: list[Any]) -> list[str | None]:
    """Arrow reads numbers quickly only if no cell is empty text."""
    return [None if cell in ("", None) else str(cell) for cell in numbers]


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
