"""A file of delimited text, plain or compressed.

Its separator, its header and where its rows begin are worked out from its start.
"""

import codecs
import contextlib
import functools
import io
import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from csv import reader as csv_reader
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.messages import sendable
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.files.checksums import join_checksums
from tpurec.training.inputs.files.locations import Location, reading
from tpurec.training.inputs.files.records import (
    BAD_QUOTE,
    CHUNK_BYTES,
    Grid,
    Records,
    divide,
    read_records,
    split_records,
)
from tpurec.training.inputs.files.sources import Cells, DataSource, Piece
from tpurec.training.inputs.files.spans import Spans, bytes_of
from tpurec.training.inputs.names import (
    CRITEO,
    LABELS,
    NUM_DENSE,
    column_name,
    criteo_by_place,
    is_numbering,
)

_TOTAL = re.compile(rb'[\s",;|]*(grand )?totals?:?"?[\t,;|]', re.IGNORECASE)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

HEAD_BYTES = 2**20

_SEPARATORS = "\t;,|"
_HEAD_ROWS, _TITLE_ROWS = 300, 50
_SHOWN_BYTES = 2**16
"""Of one row; Python's csv refuses longer cells."""

_VALUE = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?|[0-9a-f]{8}|true|false|yes|no")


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
class Dialect(NamedTuple):
    """How a text file is written, and the byte and line at which its data begins.

    `titles` are empty where there is no header. A row has `fewest` to `len(titles)` cells.
    """

    separator: str
    titles: list[str]
    by_place: list[str]
    fewest: int
    start: int
    line: int


@sendable
class TextIndex(NamedTuple):
    """What reading through a file finds. `marks` has the number, byte and line of some rows."""

    dialect: Dialect
    rows: int = 0
    hollow_rows: int = 0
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
    hollow_rows: int = 0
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
        super().__init__(location.name, index.dialect.titles, index.dialect.by_place)
        self._location = location
        self._dialect, self.rows, self.hollow_rows, self.fingerprint, self._marks = index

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
        rows, hollow_rows, marks, last = 0, 0, [], (b"", 0)
        fingerprint = zlib.crc32(repr(self.names).encode())
        for (edge, chunks), part in zip(parts, guesses, strict=True):
            if part is None or part.start != start:
                part = self._scan_part(start, line, edge, chunks, enough)
            marks += [(rows + row, byte, line + lines) for row, byte, lines in part.marks]
            if part.rows:
                last = part.last_row, line + part.lines_before_last
            fingerprint = join_checksums(fingerprint, part.checksum, part.size)
            rows, hollow_rows = rows + part.rows, hollow_rows + part.hollow_rows
            start, line = part.next_start, line + part.lines
        if _TOTAL.match(last[0]):
            raise ValueError(f"{self.name}, line {last[1]} holds totals; remove it.")
        by_row = np.array(marks, np.int64).reshape(-1, 3)
        return TextIndex(self._dialect, rows, hollow_rows, fingerprint, by_row)

    def _guess(self, edge: int, chunks: int | None) -> _Part | None:
        """Supposes that the last line end before `edge` is not inside quotes."""
        with contextlib.suppress(ValueError):
            near = max(self._dialect.start, edge - _SHOWN_BYTES)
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
            part.hollow_rows += records.hollow
            part.next_start, part.lines = records.next_start, records.next_line - line
            if not len(records.lines):
                continue
            if (joined := _joined(records.text)).max() > 127:
                _decode(records, self.name)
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
        mark = np.searchsorted(self._marks[:, 0], start, "right") - 1
        at, byte, line = self._marks[mark].tolist()
        for records in self._records(byte, line):
            wanted = slice(max(start - at, 0), stop - at)
            if len(lines := records.lines[wanted]):
                parts = records.text[wanted], lines, records.widths[wanted]
                yield functools.partial(self._parse, *parts)
            at += len(records.lines)
            if at >= stop:
                return
        raise ValueError(f"{self.name} has become shorter since its rows were counted.")

    def _records(self, start: int, line: int, extra: int = 0) -> Iterator[Records]:
        with reading(self.name), open_bytes(self._location, start) as stream:
            yield from read_records(stream, self.name, self._dialect.separator, start, line, extra)

    def _check(self, widths: np.ndarray, lines: np.ndarray) -> None:
        width = len(self.names)
        for row in np.flatnonzero((widths < self._dialect.fewest) | (widths > width))[:1]:
            problem = f"{widths[row]} columns, not {width}."
            if widths[row] == BAD_QUOTE:
                problem = 'a quote is not closed. Inside quotes, write a quote as "".'
            elif widths[row] > width:
                problem += " Put quotes around a cell that holds the separator."
            raise ValueError(f"{self.name}, line {lines[row]}: {problem}")

    def _parse(self, text: pa.Array, lines: np.ndarray, widths: np.ndarray) -> Cells:
        self._check(widths, lines)  # again, since the file may have changed
        grid = Grid.of(text, widths, self._dialect.separator, len(self.names))
        return _TextCells(self, {}, lines, grid)


def _joined(text: pa.Array) -> np.ndarray:
    bounds, data = bytes_of(text)
    return data[bounds[0] : bounds[-1]]


def read_dialect(head: bytes, name: str, expected: Collection[str]) -> Dialect | None:
    """`None` for a file without text. `expected` names help to tell the header from a title."""
    skipped = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    codes = np.frombuffer(bytearray(head[skipped:]), np.uint8)
    splits = {
        candidate: split_records(codes, candidate, len(head) < HEAD_BYTES, skipped, 1)
        for candidate in _SEPARATORS
    }
    separator = max(splits, key=lambda candidate: _evidence(splits[candidate].widths[:_HEAD_ROWS]))
    records = splits[separator]
    if not len(records.lines):
        if len(head) < HEAD_BYTES:
            return None
        raise ValueError(f"{name} has no line end in its first MiB, so it is not a table.")
    texts = _decode(records, name).slice(0, _HEAD_ROWS).to_pylist()
    rows = [_cells(text, separator) for text in texts]
    # Editors strip trailing tabs, but then from every line; otherwise a short line is damaged.
    is_stripped = separator == "\t" and not any(t.rstrip("\r\n").endswith("\t") for t in texts)
    widths = records.widths[:_HEAD_ROWS]
    width = int(widths.max()) if is_stripped else _commonest(widths)
    header, first = _find_header(rows, width, {*LABELS, *expected})
    data = [[cell.lower() for cell in row] for row in rows[first:]]
    titles = [""] * width if header is None else _fit(rows[header], data, width)
    if is_numbering([column_name(title) for title in titles if title]):
        titles = [""] * len(titles)
    is_closed = not titles[-1] and all(len(row) != len(titles) or not row[-1] for row in data)
    names = list(map(column_name, titles))
    by_place = criteo_by_place(names[:-1] if is_closed and width != len(CRITEO) else names, data)
    start, line = records.next_start, records.next_line
    if first < len(records.lines):
        start, line = int(records.starts[first]), int(records.lines[first])
    fewest = min(len(titles), max(2, 3 * len(titles) // 8)) if is_stripped else len(titles)
    return Dialect(separator, titles, by_place, fewest, start, line)


def _decode(records: Records, name: str) -> pa.Array:
    try:
        return records.text.cast("string")
    except ValueError:
        texts = records.text.to_pylist()
        bad = next(
            n for n, text in enumerate(texts) if text.decode(errors="ignore").encode() != text
        )
        raise ValueError(
            f"{name}, line {records.lines[bad]} is not UTF-8 text. Save it as UTF-8 or Parquet; "
            "a compressed file's name must end in .gz, .bz2, .zst or .lz4."
        ) from None


def _evidence(widths: np.ndarray) -> tuple[int, int]:
    """A separator is in nearly all rows, and equally often."""
    split = widths[widths > 1]
    return len(split), int((split == _commonest(split)).sum()) if len(split) else 0


def _commonest(widths: np.ndarray) -> int:
    counts = Counter(widths.tolist())
    return max(1, max(counts, key=lambda width: (width > 1, counts[width], width)))


def _cells(text: str, separator: str) -> list[str]:
    rows = csv_reader(io.StringIO(text[:_SHOWN_BYTES], newline=""), delimiter=separator)
    return [cell.strip().strip('"') for cell in next(rows)]


def _find_header(rows: list[list[str]], width: int, known: set[str]) -> tuple[int | None, int]:
    """The header's row and the first of data. A row that looks like data is, even if damaged."""
    headers: dict[int, tuple[int, int]] = {}
    data = []
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        filled = [cell for cell in row if cell]
        names = list(map(column_name, filled))
        values = sum(bool(_VALUE.fullmatch(cell.lower())) for cell in filled)
        hits, is_wide = len(known.intersection(names)), 2 * len(filled) > width
        if not headers and len(filled) >= width - 1 and is_numbering(names):
            return index, index + 1
        if is_wide and values <= (len(filled) // 4 if hits else len(filled) // len(CRITEO)):
            headers[index] = (min(hits, 1), len(filled))
            if hits and len(filled) >= max(3, width - 1):
                break
        elif row[0] in ("0", "1") or values >= max(3, min(len(filled) / 2, NUM_DENSE)):
            data.append(index)
            break
        elif is_wide and len(row) == width:
            data.append(index)
            if any(hit for hit, _ in headers.values()) or len(filled) == width > 2:
                break
    if not headers:
        return None, data[0] if data else min(len(rows), _TITLE_ROWS)
    header = max(headers, key=headers.__getitem__)
    return header, header + 1


def _fit(header: list[str], data: list[list[str]], width: int) -> list[str]:
    """A separator may close the header, the rows, or both."""
    if len(header) == width + 1 and not header[-1]:
        return header[:-1]
    if len(header) == width - 1 and not any(row[-1] for row in data if len(row) == width):
        return [*header, ""]
    return header
