"""Works out from the start of a text file its separator, its header and where its rows begin."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.messages import sendable
from tpurec.training.inputs.files.records import Records, split_records
from tpurec.training.inputs.names import (
    CRITEO,
    LABELS,
    NUM_DENSE,
    column_name,
    criteo_by_place,
    is_numbering,
)

HEAD_BYTES = 2**20

_SEPARATORS = "\t;,|"
_HEAD_ROWS, _TITLE_ROWS = 300, 50
_SHOWN_BYTES = 2**16
"""Of one row; Python's csv refuses longer cells."""

_VALUE = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?|[0-9a-f]{8}|true|false|yes|no")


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


def read_dialect(head: bytes, name: str, expected: Collection[str]) -> Dialect | None:
    """`None` for a file without text. `expected` names help to tell the header from a title."""
    skipped = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    splits = {
        candidate: split_records(head[skipped:], candidate, len(head) < HEAD_BYTES, skipped, 1)
        for candidate in _SEPARATORS
    }
    separator = max(splits, key=lambda candidate: _evidence(splits[candidate].widths[:_HEAD_ROWS]))
    records = splits[separator]
    if not len(records.lines):
        if len(head) < HEAD_BYTES:
            return None
        raise ValueError(f"{name} has no line end in its first MiB, so it is not a table.")
    texts = decode(records, name).slice(0, _HEAD_ROWS).to_pylist()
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


def decode(records: Records, name: str) -> pa.Array:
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
    rows = csv.reader(io.StringIO(text[:_SHOWN_BYTES], newline=""), delimiter=separator)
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
