"""Sources of rows, and the `Cells` that they give.

A source is a Parquet file or a table in memory, or in text.py and libsvm.py a file of text.
"""

import abc
import contextlib
import functools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tpurec.embeddings.runtime.messages import sendable
from tpurec.planners.files.dialects import is_numbering, typed_name
from tpurec.training.inputs.files.locations import Location, reading
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.inputs.names import column_name, criteo_by_place, spellings

BATCH_ROWS = 4096

_TYPES = {
    "token": "sparse",
    "token_seq": "sparse_list",
    "float": "dense",
    "float_seq": "dense_list",
}


class BadCell(ValueError):
    """The error of a cell, which knows where among its `Cells` it lies."""

    row = place = 0
    problem = ""


@dataclass(frozen=True)
class Cells:
    """Some rows of some columns, by the columns' places. `numbers` are the rows' in messages."""

    source: "DataSource"
    columns: dict[int, pa.Array]
    numbers: np.ndarray

    def __getitem__(self, name: str) -> pa.Array:
        return self.columns[self.source.place(name)]

    def where(self, row: int) -> str:
        unit = "line" if self.source.separator else "row"
        return f"{self.source.name}, {unit} {self.numbers[row]}"

    def flat(self, name: str, expected: str) -> pa.Array:
        """A column that must not hold lists."""
        if pa.types.is_nested(self[name].type):
            raise self.error(name, 0, expected)
        return self[name]

    def spans(self, names: Sequence[str]) -> Spans:
        """The text of some columns of single values, one column after the other."""
        columns = [as_text(self.flat(name, "a single value")) for name in names]
        return Spans.of(pa.concat_arrays(columns))

    def error(self, name: str, row: int, expected: str, advice: str = "") -> BadCell:
        value, place = self[name][row].as_py(), self.source.place(name)
        found = "nothing" if value is None else repr(str(value)[:40])
        advice = f"{advice} {self.source.doubt(str(value or ''), self.numbers[row])}".strip()
        error = BadCell(
            f"{self.where(row)}, column {place + 1}: expected {expected}, but found {found} "
            f"under {self.source.titles[place] or name}. {advice}".rstrip()
        )
        error.row, error.place = row, place
        error.problem = f"expected {expected}, but found {found}"
        return error


def is_list(kind: pa.DataType) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def as_text(column: pa.Array) -> pa.Array:
    """What the values would be in a text file."""
    if pa.types.is_string(column.type):
        return column
    if pa.types.is_floating(column.type):
        wide = column.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        whole = pc.if_else(is_whole, wide, None).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.coalesce(whole, pc.if_else(pc.is_nan(wide), None, column.cast(pa.string())))
    if not isinstance(column.type, pa.BaseExtensionType):  # such as UUIDs
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.string())
    return pa.array(list(map(_spelled, column.to_pylist())), pa.string())


def _spelled(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return None if cell is None else str(cell)


def plain(text: pa.Array) -> pa.Array:
    """The text in lower case, without quotes or spaces around it."""
    return pc.utf8_lower(pc.utf8_trim(text.fill_null(""), '" \t'))


Piece = Callable[[], Cells]
"""Calling it parses the rows, which any thread may do."""


class DataSource(abc.ABC):
    """One file or table, whose rows can be read from any place.

    `fingerprint` changes with the content. `by_place` names columns that `titles` do not.
    `separator` is that of a text file, and a space for runs of them.
    """

    is_text = False
    names_first_error = True
    """Of several bad cells. Finding the first costs far more than reading the rows."""
    separator: str | None = None
    rows: int
    fingerprint: int

    def __init__(self, name: str, titles: Sequence[str], by_place: Sequence[str] = ()) -> None:
        self.name, self.titles = name, list(titles)
        self.is_numbered = not any(titles) and not by_place
        numbered = [f"column_{place + 1}" for place in range(len(titles))]
        written = numbered if self.is_numbered else list(map(column_name, titles))
        self.written_names = [*by_place, *written[len(by_place) :]]
        typed = list(map(typed_name, self.written_names))
        bare = Counter(name for name, _ in typed)
        self.names = [
            name if bare[name] == 1 else whole
            for (name, _), whole in zip(typed, self.written_names, strict=True)
        ]
        kinds = (typed_name(title)[1] for title in titles)
        self._types = {place: _TYPES[kind] for place, kind in enumerate(kinds) if kind}
        self._places: dict[str, set[int]] = {}
        for place, column in [*enumerate(self.names), *enumerate(written)]:
            self._places.setdefault(column, set()).add(place)
        self._found: dict[str, int] = {}

    def has(self, name: str) -> bool:
        return bool(name) and any(spelling in self._places for spelling in spellings(name))

    def place(self, name: str) -> int:
        if name not in self._found:
            if not self.has(name):
                is_by_place = (
                    self.is_text and any(self.titles) and re.fullmatch(r"column_\d+", name)
                )
                advice = " If that line is no header, give --no-header." * bool(is_by_place)
                raise ValueError(f"{self.name} has no column {name!r}. {self.describe()}{advice}")
            places = next(self._places[form] for form in spellings(name) if form in self._places)
            if len(places) > 1:
                raise ValueError(f"{self.name} has the column {name!r} twice; keep one.")
            self._found[name] = min(places)
        return self._found[name]

    def declared(self, name: str) -> str | None:
        """`sparse`, `sparse_list`, `dense` or `dense_list`, if the header or the format says which.

        The cells of a list are joined by spaces, or are Arrow's lists.
        """
        return self._types.get(self.place(name)) if self.has(name) else None

    def describe(self) -> str:
        shown = [title or name for title, name in zip(self.titles, self.names, strict=True)]
        text = f"Its columns are {', '.join(filter(None, shown))[:400]}."
        if self.is_numbered:
            text = f"It has no header, so its columns are column_1 to column_{len(self.names)}."
            text += " If its first line is one, give --header." * self.is_text
        if self.is_text and len(self.names) == 1:
            text += " No separator was found in it; give --separator."
        return text

    def doubt(self, cell: str, line: int) -> str:
        """What to say of a bad cell that a wrong guess at the dialect would explain."""
        return ""

    @abc.abstractmethod
    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]: ...


class TableSource(DataSource):
    """An Arrow table in memory."""

    def __init__(self, name: str, table: pa.Table) -> None:
        super().__init__(name, table.column_names)
        self._batch, self.rows = table.combine_chunks().to_batches()[0], len(table)
        self.fingerprint = zlib.crc32(self._batch.serialize())

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        for first in range(start, stop, BATCH_ROWS):
            batch = self._batch.slice(first, min(BATCH_ROWS, stop - first))
            yield _piece(self, {place: batch.column(place) for place in places}, first, len(batch))


@sendable
class ParquetIndex(NamedTuple):
    """What opening a file finds. `bounds` are the rows at which its row groups begin and end."""

    fields: list[str]
    by_place: list[str]
    bounds: np.ndarray
    fingerprint: int

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])


class ParquetSource(DataSource):
    """A Parquet file, which is read from the row group that holds a row."""

    MAGIC = b"PAR1"

    def __init__(self, location: Location, index: ParquetIndex) -> None:
        super().__init__(location.name, index.fields, index.by_place)
        self._location, self._fields, self._bounds = location, index.fields, index.bounds
        self.rows, self.fingerprint = index.rows, index.fingerprint

    @staticmethod
    def scan(location: Location) -> ParquetIndex:
        with location.filesystem.open_input_file(location.path) as stream:
            file = pq.ParquetFile(stream)
            fields, metadata = file.schema_arrow.names, file.metadata
            sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
            # The footer has each column's size and range, and what precedes it some of the rows.
            tail = min(stream.size(), metadata.serialized_size + 2**16)
            fingerprint = zlib.crc32(stream.read_at(tail, stream.size() - tail))
            names, by_place = list(map(column_name, fields)), []
            if metadata.num_rows and is_numbering(names):
                head = next(file.iter_batches(100)).to_pylist()
                rows = [[str(cell or "").lower() for cell in row.values()] for row in head]
                by_place = criteo_by_place([""] * len(names), rows)
        return ParquetIndex(fields, by_place, np.cumsum([0, *sizes]), fingerprint)

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        low = int(np.searchsorted(self._bounds, start, "right")) - 1
        groups = range(low, int(np.searchsorted(self._bounds, stop)))
        fields = {place: self._fields[place] for place in places}
        filesystem, path, name, _ = self._location
        with reading(name), filesystem.open_input_file(path) as stream:
            # In a bucket each request waits long, so a row group comes in few and large ones.
            is_remote = self._location.is_remote
            file = pq.ParquetFile(
                stream, buffer_size=2**18, pre_buffer=is_remote, page_checksum_verification=True
            )
            # A reader holds on to the row groups that it has passed.
            for group in groups:
                at = int(self._bounds[group])
                for batch in file.iter_batches(BATCH_ROWS, [group], list(fields.values()), False):
                    first, last = max(start, at), min(stop, at + len(batch))
                    if first < last:
                        wanted = batch.slice(first - at, last - first)
                        columns = {place: wanted.column(field) for place, field in fields.items()}
                        yield _piece(self, columns, first, last - first)
                    at += len(batch)
                    if at >= stop:
                        return


def _piece(source: DataSource, columns: dict[int, pa.Array], first: int, rows: int) -> Piece:
    decoded = {
        place: column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        for place, column in columns.items()
    }
    return functools.partial(Cells, source, decoded, np.arange(first + 1, first + rows + 1))
