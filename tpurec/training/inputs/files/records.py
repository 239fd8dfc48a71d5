"""Finds where the rows of delimited text begin, without parsing their cells.

Arrow's parser cannot count rows, seek to one or tell its line, so it is handed whole rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.kernel_cache import cached_njit

CHUNK_BYTES = 2**20
MAX_ROW_BYTES = 2**24
BAD_QUOTE = -1
"""The width of a row with a quote that is not closed where a cell ends."""

_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'


class Records(NamedTuple):
    """The rows of a chunk that are not empty, with their line ends.

    `hollow` counts those left out that are more than a line end, such as `,,,`.
    """

    text: pa.Array
    starts: np.ndarray
    lines: np.ndarray
    widths: np.ndarray
    hollow: int
    next_start: int
    next_line: int


def split_records(data: bytes, separator: str, is_last: bool, start: int, line: int) -> Records:
    """The complete rows of `data`, which begins at byte `start` and on `line` of its file."""
    codes = np.frombuffer(data, np.uint8)
    marks = np.r_[np.flatnonzero(_is_mark(codes)), len(data)]
    bounds, breaks, widths = _scan(codes, marks, ord(separator), is_last)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    text, kept = pa.Array.from_buffers(pa.binary(), len(widths), buffers), np.flatnonzero(widths)
    return Records(
        text if len(kept) == len(widths) else text.take(kept),
        start + bounds[kept].astype(np.int64),
        line + breaks[kept].astype(np.int64),
        widths[kept],
        int((~np.isin(codes[bounds[:-1][widths == 0]], (_LINE_FEED, _RETURN))).sum()),
        start + int(bounds[-1]),
        line + int(breaks[-1]),
    )


def read_records(
    stream: pa.NativeFile, name: str, separator: str, start: int, line: int
) -> Iterator[Records]:
    """`stream` stands at byte `start`, where a row begins."""
    rest = b""
    while True:
        fresh = stream.read(CHUNK_BYTES)
        data = rest + fresh
        records = split_records(data, separator, not fresh, start, line)
        rest = data[records.next_start - start :]
        start, line = records.next_start, records.next_line
        yield records
        if not fresh:
            return
        if len(rest) > MAX_ROW_BYTES:
            raise ValueError(
                f"{name}, line {line}: the row is longer than {MAX_ROW_BYTES >> 20} MiB, the "
                "limit. Look for a quote that is not closed."
            )


def bytes_of(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of an array of strings, and the bytes that they point into."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    return bounds, np.frombuffer(data or b"", np.uint8)


@cached_njit()
def _is_mark(data: np.ndarray) -> np.ndarray:
    return (data == _QUOTE) | (data == _LINE_FEED) | (data == _RETURN)


@cached_njit()
def _scan(
    data: np.ndarray, marks: np.ndarray, separator: int, is_last: bool
) -> tuple[np.ndarray, ...]:
    """For each row its first byte, the lines before it, and its cells: 0 if all are empty.

    `marks` are the places of quotes and line ends, and last the size of `data`.
    """
    size = len(data)
    bounds, breaks, widths = np.empty((3, len(marks) + 1), np.int32)
    bounds[0] = breaks[0] = 0
    rows = at = lines = mark = 0
    while at < size:
        first, width, filled, bad, ended = at, 1, False, False, False
        while at < size and not ended:
            while marks[mark] < at:
                mark += 1
            separators, has_text = _count(data, at, marks[mark], separator)
            at, width, filled = marks[mark], width + separators, filled | has_text
            if at == size:
                break
            byte, at = data[at], at + 1
            if byte == _QUOTE and (at - 1 == first or data[at - 2] == separator):
                opened = at
                at, inner = _pass_quoted(data, at)
                after = data[at] if at < size else _LINE_FEED
                bad |= at > size or (inner > 0 and after > _SPACE and after != separator)
                filled |= at > opened + 1
                lines += inner
            ended = _ends_line(data, at - 1) if at <= size else False
        if not is_last and (not ended or (at == size and data[at - 1] == _RETURN)):
            break
        widths[rows] = BAD_QUOTE if bad else width * filled
        rows, lines = rows + 1, lines + 1
        bounds[rows], breaks[rows] = min(at, size), lines
    return bounds[: rows + 1].copy(), breaks[: rows + 1].copy(), widths[:rows].copy()


@numba.njit(inline="always")
def _count(data: np.ndarray, start: int, stop: int, separator: int) -> tuple[int, bool]:
    """The separators, and whether there is anything else. Narrow types let this be vectorised."""
    separators, highest = np.int32(0), np.uint8(0)
    for at in range(np.uint64(start), np.uint64(stop)):
        is_separator = data[at] == np.uint8(separator)
        separators = np.int32(separators + is_separator)
        highest = max(highest, np.uint8(0) if is_separator else data[at])
    return int(separators), bool(highest > _SPACE)


@cached_njit()
def _pass_quoted(data: np.ndarray, at: int) -> tuple[int, int]:
    """The place after the closing quote, past the end if there is none, and the lines passed."""
    lines = 0
    while at < len(data):
        if data[at] == _QUOTE:
            if at + 1 == len(data) or data[at + 1] != _QUOTE:
                return at + 1, lines
            at += 1
        lines += _ends_line(data, at)
        at += 1
    return len(data) + 1, lines


@cached_njit()
def _ends_line(data: np.ndarray, at: int) -> bool:
    if data[at] == _RETURN:
        return at + 1 == len(data) or data[at + 1] != _LINE_FEED
    return data[at] == _LINE_FEED
