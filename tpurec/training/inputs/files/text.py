"""A file of delimited text, plain or compressed."""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpurec.embeddings.runtime.messages import sendable
from tpurec.training.inputs.files.dialect import Dialect, decode
from tpurec.training.inputs.files.locations import Location, reading
from tpurec.training.inputs.files.records import (
    BAD_QUOTE,
    CHUNK_BYTES,
    Records,
    bytes_of,
    read_records,
)
from tpurec.training.inputs.files.sources import Cells, DataSource, Piece

_TOTAL = re.compile(rb'[\s",;|]*(grand )?totals?:?"?[\t,;|]', re.IGNORECASE)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


def open_bytes(location: Location, start: int = 0) -> pa.NativeFile:
    """The unpacked bytes from `start` on. A compressed file is unpacked up to there."""
    compression = _COMPRESSIONS.get(PurePosixPath(location.path).suffix.lower())
    if compression is None and start:
        stream = location.filesystem.open_input_file(location.path)
        stream.seek(start)
        return stream
    stream = location.filesystem.open_input_stream(location.path, compression)
    for passed in range(0, start, CHUNK_BYTES):
        stream.read_buffer(min(CHUNK_BYTES, start - passed))
    return stream


@sendable
class TextIndex(NamedTuple):
    """What reading through a file finds. `marks` has the number, byte and line of some rows."""

    dialect: Dialect
    rows: int = 0
    hollow_rows: int = 0
    fingerprint: int = 0
    marks: np.ndarray = np.empty((0, 3), np.int64)


class TextSource(DataSource):
    """A file of delimited text, which is read from the nearest mark before a row."""

    is_text = True

    def __init__(self, location: Location, index: TextIndex) -> None:
        super().__init__(location.name, index.dialect.titles, index.dialect.by_place)
        self._location = location
        self._dialect, self.rows, self.hollow_rows, self.fingerprint, self._marks = index

    def scan(self, enough: float) -> TextIndex:
        """Read up to `enough` rows, to check and count them, and to note where some begin."""
        rows, hollow_rows, marks = 0, 0, []
        fingerprint = zlib.crc32(repr(self.names).encode())
        for records in self._records(self._dialect.start, self._dialect.line):
            hollow_rows += records.hollow
            if not len(records.lines):
                continue
            self._check(last := records)
            marks.append((rows, records.starts[0], records.lines[0]))
            rows += len(records.lines)
            fingerprint = zlib.crc32(_joined(records.text), fingerprint)
            if rows >= enough:
                break
        if marks and _TOTAL.match(last.text[-1].as_py()):
            raise ValueError(f"{self.name}, line {last.lines[-1]} holds totals; remove it.")
        by_row = np.array(marks, np.int64).reshape(-1, 3)
        return TextIndex(self._dialect, rows, hollow_rows, fingerprint, by_row)

    def read(self, places: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        mark = np.searchsorted(self._marks[:, 0], start, "right") - 1
        at, byte, line = self._marks[mark].tolist()
        for records in self._records(byte, line):
            wanted = slice(max(start - at, 0), stop - at)
            if len(lines := records.lines[wanted]):
                parts = records.text[wanted], lines, records.widths[wanted]
                yield functools.partial(self._parse, places, *parts)
            at += len(records.lines)
            if at >= stop:
                return
        raise ValueError(f"{self.name} has become shorter since its rows were counted.")

    def _records(self, start: int, line: int) -> Iterator[Records]:
        with reading(self.name), open_bytes(self._location, start) as stream:
            yield from read_records(stream, self.name, self._dialect.separator, start, line)

    def _check(self, records: Records) -> None:
        decode(records, self.name)
        widths, width = records.widths, len(self.names)
        for row in np.flatnonzero((widths < self._dialect.fewest) | (widths > width))[:1]:
            problem = f"{widths[row]} columns, not {width}."
            if widths[row] == BAD_QUOTE:
                problem = 'a quote is not closed. Inside quotes, write a quote as "".'
            elif widths[row] > width:
                problem += " Put quotes around a cell that holds the separator."
            raise ValueError(f"{self.name}, line {records.lines[row]}: {problem}")

    def _parse(
        self, places: Sequence[int], text: pa.Array, lines: np.ndarray, widths: np.ndarray
    ) -> Cells:
        separator, names = self._dialect.separator, list(map(str, range(len(self.names))))
        with reading(self.name):
            if (widths < len(names)).any():
                padding = pc.binary_repeat(separator, pa.array(len(names) - widths))
                bare = pc.utf8_rtrim(text.cast(pa.string()), "\r\n")
                text = pc.binary_join_element_wise(bare, padding, "\n", "")
            data = _joined(text)
            table = csv.read_csv(
                pa.py_buffer(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[place] for place in places],
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        (batch,) = table.combine_chunks().to_batches()
        return Cells(self, dict(zip(places, batch.columns, strict=True)), lines)


def _joined(text: pa.Array) -> np.ndarray:
    bounds, data = bytes_of(text)
    return data[bounds[0] : bounds[-1]]
