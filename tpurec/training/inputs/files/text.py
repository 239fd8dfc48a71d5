"""A file of delimited text, plain or compressed."""

import contextlib
import functools
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.planners.files.dialects import Dialect, Hints, decode_line, read_dialect, spelled
from tpurec.planners.files.rows import BLANKS
from tpurec.training.inputs.files.checksums import join_checksums
from tpurec.training.inputs.files.locations import Location, reading
from tpurec.training.inputs.files.records import (
    BAD_QUOTE,
    CHUNK_BYTES,
    OTHER_HEADER,
    UNCLEAR_QUOTE,
    Grid,
    Records,
    divide,
    read_records,
)
from tpurec.training.inputs.files.sources import Cells, DataSource, Piece
from tpurec.training.inputs.files.spans import Spans, bytes_of
from tpurec.training.inputs.names import CRITEO, LABELS, column_name, criteo_by_place

_TOTAL = re.compile(rb'[\s",;|]*(grand )?totals?:?"?[\t,;|]', re.IGNORECASE)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

TO_TRUST_QUOTES = "If it opens a cell of several lines, put quotes around each name of the header."

_LOOK_BACK_BYTES = 2**16
_PROBLEMS = {
    BAD_QUOTE: 'a quote is not closed. Inside quotes, write a quote as "".',
    UNCLEAR_QUOTE: (
        "a quote opens a cell that would swallow what looks like other cells or rows. If it is "
        f'part of the text, write """Live" for "Live. {TO_TRUST_QUOTES}'
    ),
    OTHER_HEADER: "the header comes again, in another order. Give the files apart, not joined.",
}

sendable(Dialect)


def _compression(location: Location) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(location.path).suffix.lower())


def open_bytes(location: Location, start: int = 0) -> pa.NativeFile:
    """The unpacked bytes from `start` on. A compressed file is unpacked up to there."""
    compression = _compression(location)
    if compression is None and start:
        stream = location.filesystem.open_input_file(location.path)
        stream.seek(start)
        return stream
    stream = location.filesystem.open_input_stream(location.path, compression)
    for passed in range(0, start, CHUNK_BYTES):
        stream.read_buffer(min(CHUNK_BYTES, start - passed))
    return stream


@sendable
class Oddities(NamedTuple):
    """How many rows have only empty cells, repeat the header, or have a stray quote."""

    hollow: int = 0
    headers: int = 0
    strays: int = 0
    first_stray_line: int = 0

    def then(self, later: "Oddities", lines_before: int) -> "Oddities":
        line = self.first_stray_line if self.strays else lines_before + later.first_stray_line
        counts = (
            self.hollow + later.hollow,
            self.headers + later.headers,
            self.strays + later.strays,
        )
        return Oddities(*counts, line if counts[-1] else 0)


@sendable
class TextIndex(NamedTuple):
    """What reading through a file finds. `marks` has the number, byte and line of some rows.

    `is_checked` is whether stray quotes and repeated headers are looked for.
    """

    dialect: Dialect
    by_place: list[str]
    is_checked: bool
    rows: int = 0
    oddities: Oddities = Oddities()
    fingerprint: int = 0
    marks: np.ndarray = np.empty((0, 3), np.int64)


@dataclass
class _Part:
    """What a part of a file adds to its `TextIndex`. Rows and lines count from byte `start`.

    `checksum` covers the `size` bytes of its rows.
    """

    start: int
    next_start: int = 0
    rows: int = 0
    oddities: Oddities = field(default_factory=Oddities)
    lines: int = 0
    marks: list[tuple[int, int, int]] = field(default_factory=list)
    size: int = 0
    checksum: int = 0
    last_row: bytes = b""
    lines_before_last: int = 0


@dataclass(frozen=True)
class _TextCells(Cells):
    """Cells of which only a column that is asked for is copied for Arrow."""

    grid: Grid

    def __getitem__(self, name: str) -> pa.Array:
        if (place := self.source.place(name)) not in self.columns:
            self.columns[place] = self.grid.columns([place]).to_arrow()
        return self.columns[place]

    def spans(self, names: Sequence[str]) -> Spans:
        return self.grid.columns(list(map(self.source.place, names)))


class TextSource(DataSource):
    """A file of delimited text, which is read from the nearest mark before a row."""

    is_text = True

    def __init__(self, location: Location, index: TextIndex) -> None:
        super().__init__(location.name, index.dialect.titles, index.by_place)
        self._location, self._index, self._dialect = location, index, index.dialect
        self.rows, self.fingerprint, self._marks = index.rows, index.fingerprint, index.marks
        self.separator = " " if self._dialect.separator == BLANKS else self._dialect.separator

    def doubt(self, cell: str, line: int) -> str:
        if self.is_numbered and line == self._dialect.line and re.fullmatch(r"[^\W\d]\w*", cell):
            return "If this line is a header, give --header."
        if self.is_numbered and re.search(r"\d([\s;|\x01]|::)", cell.strip()):
            return f"If the separator is not {spelled(self._dialect.separator)}, give --separator."
        return ""

    def scan(self, enough: float) -> TextIndex:
        """Read up to `enough` rows, to check and count them, and to note where some begin.

        Threads take the parts of a plain file, each from a guess at its first row. A part is read
        again if the one before it ends elsewhere, or to name the line of an error.
        """
        start, line = self._dialect.start, self._dialect.line
        parts: Sequence[tuple[int, int | None]] = [(start, None)]
        if enough == math.inf and not self._location.is_remote and not _compression(self._location):
            parts = divide(start, self._location.size)
        guesses = mapped(lambda part: self._guess(*part), parts) if len(parts) > 1 else [None]
        rows, oddities, marks, last = 0, Oddities(), [], (b"", 0)
        fingerprint = zlib.crc32(repr(self.written_names).encode())
        for (edge, chunks), part in zip(parts, guesses, strict=True):
            if part is None or part.start != start:
                part = self._scan_part(start, line, edge, chunks, enough)
            marks += [(rows + row, byte, line + lines) for row, byte, lines in part.marks]
            if part.rows:
                last = part.last_row, line + part.lines_before_last
            fingerprint = join_checksums(fingerprint, part.checksum, part.size)
            rows, oddities = rows + part.rows, oddities.then(part.oddities, line)
            start, line = part.next_start, line + part.lines
        if _TOTAL.match(last[0]):
            raise ValueError(f"{self.name}, line {last[1]} holds totals; remove it.")
        by_row = np.array(marks, np.int64).reshape(-1, 3)
        return TextIndex(*self._index[:3], rows, oddities, fingerprint, by_row)

    def _guess(self, edge: int, chunks: int | None) -> _Part | None:
        """Supposes that the last line end before `edge` is not inside quotes."""
        with contextlib.suppress(ValueError):
            near = max(self._dialect.start, edge - _LOOK_BACK_BYTES)
            with reading(self.name), open_bytes(self._location, near) as stream:
                before = stream.read(edge - near)
            start = near + max(before.rfind(b"\n"), before.rfind(b"\r", 0, -1)) + 1
            return self._scan_part(start, 0, edge, chunks, math.inf)
        return None

    def _scan_part(
        self, start: int, line: int, edge: int, chunks: int | None, enough: float
    ) -> _Part:
        """The rows from `start` on that end within so many chunks after `edge`."""
        part = _Part(start)
        for records in itertools.islice(self._records(start, line, edge - start), chunks):
            strays = len(records.strays), int(records.strays[:1].sum())
            own = Oddities(records.hollow, records.headers, *strays)
            part.oddities = part.oddities.then(own, -line)
            part.next_start, part.lines = records.next_start, records.next_line - line
            if not len(records.lines):
                continue
            if (joined := _joined(records.text)).max() > 127:
                _check_encoding(records, self.name)
            self._check(records.widths, records.lines)
            part.marks.append((part.rows, records.starts[0], records.lines[0] - line))
            part.rows, part.size = part.rows + len(records.lines), part.size + len(joined)
            part.checksum = zlib.crc32(joined, part.checksum)
            part.last_row = records.text[-1].as_py()
            part.lines_before_last = int(records.lines[-1]) - line
            if part.rows >= enough:
                break
        return part

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        return (functools.partial(self._parse, *rows) for rows in self.read_rows(start, stop))

    def read_rows(self, start: int, stop: int) -> Iterator[tuple[pa.Array, np.ndarray, np.ndarray]]:
        """Their text, lines and widths, a chunk at a time."""
        mark = np.searchsorted(self._marks[:, 0], start, "right") - 1
        at, byte, line = self._marks[mark].tolist()
        for records in self._records(byte, line):
            wanted = slice(max(start - at, 0), stop - at)
            if len(lines := records.lines[wanted]):
                yield records.text[wanted], lines, records.widths[wanted]
            at += len(records.lines)
            if at >= stop:
                return
        raise ValueError(f"{self.name} has become shorter since its rows were counted.")

    def _records(self, start: int, line: int, extra: int = 0) -> Iterator[Records]:
        separator, like = self._dialect.separator, self._dialect if self._index.is_checked else None
        with reading(self.name), open_bytes(self._location, start) as stream:
            yield from read_records(stream, self.name, separator, start, line, extra, like)

    def _check(self, widths: np.ndarray, lines: np.ndarray) -> None:
        width = math.inf if self._dialect.is_libsvm else len(self.names)
        for row in np.flatnonzero((widths < self._dialect.fewest) | (widths > width))[:1]:
            problem = _PROBLEMS.get(widths[row], f"{widths[row]} columns, not {width}.")
            if widths[row] > width:
                problem += " Put quotes around a cell that holds the separator."
            if widths[row] > 0:
                problem += f" The separator is {spelled(self._dialect.separator)}"
                problem += "; if that is wrong, give --separator."
            if widths[row] > 0 and lines[row] == self._dialect.line and any(self.titles):
                problem += " The header must have a name for each column."
            raise ValueError(f"{self.name}, line {lines[row]}: {problem}")

    def _parse(self, text: pa.Array, lines: np.ndarray, widths: np.ndarray) -> Cells:
        self._check(widths, lines)  # again, since the file may have changed
        grid = Grid.of(text, widths, self._dialect.separator, len(self.names))
        return _TextCells(self, {}, lines, grid)


def _joined(text: pa.Array) -> np.ndarray:
    bounds, data = bytes_of(text)
    return data[bounds[0] : bounds[-1]]


def read_start(
    head: bytes, name: str, expected: Collection[str], hints: Hints, is_checked: bool
) -> TextIndex | None:
    """`None` for a file without text. `expected` names help to tell the header from a title."""
    if not (found := read_dialect(head, name, {*LABELS, *expected}, hints)):
        return None
    dialect, rows = found
    names, width = list(map(column_name, dialect.titles)), len(dialect.titles)
    data = [[cell.lower() for cell in row] for row in rows]
    is_closed = not any(names[-1:]) and all(len(row) != width or not row[-1] for row in data)
    by_place = criteo_by_place(names[:-1] if is_closed and width != len(CRITEO) else names, data)
    return TextIndex(dialect, by_place, is_checked)


def _check_encoding(records: Records, name: str) -> None:
    try:
        records.text.cast("string")
    except ValueError:
        for text, line in zip(records.text.to_pylist(), records.lines, strict=True):
            decode_line(text, name, line)
