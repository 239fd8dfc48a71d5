"""Finds the rows of delimited text, and then the cells of the rows that are wanted.

Arrow's parser cannot count rows, seek to one or tell its line, and it copies each cell twice.
"""

import codecs
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.planners.files.dialects import Dialect
from tpurec.planners.files.rows import BLANKS
from tpurec.training.inputs.files.quotes import (
    AMBIGUOUS,
    LINE_FEED,
    QUOTE,
    QUOTED,
    RETURN,
    SPACE,
    STRAY,
    UNDECIDED,
    ends_line,
    judge_quote,
    pass_quoted,
    separator_at,
    trim,
)
from tpurec.training.inputs.files.spans import Spans, bytes_of
from tpurec.training.inputs.instructions import BLOCK, count_ones, equal_bits

CHUNK_BYTES = 2**20
PART_CHUNKS = 8
MAX_ROW_BYTES = 2**24
BAD_QUOTE, UNCLEAR_QUOTE, OTHER_HEADER = -1, -2, -3
"""In place of a row's width: a quote is not closed where a cell ends, a quote may or may not open
a cell, and the row is the header in another order."""

_AT_ONCE = 4
_BOM = tuple(codecs.BOM_UTF8)


class Records(NamedTuple):
    """The rows of a chunk that are not empty, with their line ends.

    `hollow` counts those left out that are more than a line end, such as `,,,`, and `headers` those
    that repeat the header. `strays` are the lines of the rows with a stray quote.
    """

    text: pa.Array
    starts: np.ndarray
    lines: np.ndarray
    widths: np.ndarray
    hollow: int
    headers: int
    strays: np.ndarray
    next_start: int
    next_line: int


def _split_records(
    data: np.ndarray, separator: str, is_last: bool, start: int, line: int, like: Dialect | None
) -> Records:
    """The complete rows of `data`, which begins at byte `start` and on `line` of its file."""
    fewest, numeric, trusted = (
        (like.fewest, like.numeric, like.trusted_lines) if like else (0, [], 0)
    )
    bounds, starts, lines, widths, strays = _scan(
        data, _codes(separator), is_last, start, line, fewest, np.array(numeric, np.int8), trusted
    )
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    text, hollow = pa.Array.from_buffers(pa.binary(), len(widths), buffers), 0
    if np.count_nonzero(widths) < len(widths):
        hollow = int((~np.isin(data[bounds[:-1][widths == 0]], (LINE_FEED, RETURN))).sum())
    headers = _mark_headers(data, bounds, widths, like) if like and like.header else 0
    kept: slice | np.ndarray = slice(len(widths))
    if np.count_nonzero(widths) < len(widths):
        text = text.take(kept := np.flatnonzero(widths))
    oddities, ends = (hollow, headers, lines[:-1][strays]), (int(starts[-1]), int(lines[-1]))
    return Records(text, starts[kept], lines[kept], widths[kept], *oddities, *ends)


def _codes(separator: str) -> np.ndarray:
    return np.array(list(separator.encode() * (separator != BLANKS)), np.uint8)


def _mark_headers(data: np.ndarray, bounds: np.ndarray, widths: np.ndarray, like: Dialect) -> int:
    """Files that were joined into one repeat their header. Its width becomes 0."""
    count, separator = 0, None if like.separator == BLANKS else like.separator.encode()
    header = like.header.encode()
    for row in _anagrams(data, bounds, np.array(list(header), np.uint8)):
        text = data[bounds[row] : bounds[row + 1]].tobytes()
        text = text.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        if text == header:
            widths[row], count = 0, count + 1
        elif sorted(text.split(separator)) == sorted(header.split(separator)):
            widths[row] = OTHER_HEADER
    return count


def read_records(
    stream: pa.NativeFile,
    name: str,
    separator: str,
    start: int,
    line: int,
    extra: int = 0,
    like: Dialect | None = None,
) -> Iterator[Records]:
    """`stream` stands at byte `start`, where a row begins. The first chunk has `extra` bytes.

    With `like`, which says what a row is like, stray quotes and repeated headers are found.
    """
    rest = np.frombuffer(stream.read(extra) if extra else b"", np.uint8)
    while True:
        data = np.empty(len(rest) + CHUNK_BYTES, np.uint8)
        data[: len(rest)] = rest
        fresh = stream.readinto(data[len(rest) :])
        data = data[: len(rest) + fresh]
        records = _split_records(data, separator, not fresh, start, line, like)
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


def divide(start: int, size: int) -> list[tuple[int, int | None]]:
    """Parts of a file for threads to take: a byte, and the chunks after it or `None` for all."""
    *edges, last = range(start, max(size, start + 1), PART_CHUNKS * CHUNK_BYTES)
    return [*((edge, PART_CHUNKS) for edge in edges), (last, None)]


class Grid(NamedTuple):
    """Rows of cells. Cell c of row r lies between `fences[r, c]` and `fences[r, c + 1]`."""

    data: np.ndarray
    fences: np.ndarray

    @classmethod
    def of(cls, rows: pa.Array, widths: np.ndarray, separator: str, width: int) -> "Grid":
        """CSV's quotes are taken off. A row has at most `width` cells, and lacks empty ones."""
        offsets, data = bytes_of(rows)
        own = np.require(data[offsets[0] : offsets[-1]], requirements="W")
        return cls(*_split(own, offsets - offsets[0], widths, _codes(separator), width))

    def columns(self, places: Sequence[int]) -> Spans:
        """One column after the other."""
        return Spans(self.data, _select(self.fences, np.array(places, np.intp)))


@cached_njit()
def _find(data: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    """The places of the `wanted` bytes, and last the size of `data`."""
    masks, count = np.empty(len(data) // BLOCK, np.uint64), 0
    for block in range(len(masks)):
        mask = np.uint64(0)
        for byte in wanted:
            mask |= equal_bits(data, block * BLOCK, byte)
        masks[block], count = mask, count + count_ones(mask)
    places, found = np.empty(count + BLOCK, np.int32), 0
    for block, mask in enumerate(masks):
        count = count_ones(mask)
        # Several at a time, which makes the branch predictable. Spare ones are overwritten.
        for first in range(found, found + max(1, count), _AT_ONCE):
            for step in range(_AT_ONCE):
                below = mask - np.uint64(1)
                places[np.uintp(first + step)] = block * BLOCK + count_ones(below & ~mask)
                mask &= below
        found += count
    for at in range(len(masks) * BLOCK, len(data)):
        places[found] = at
        found += data[at] in wanted
    places[found] = len(data)
    return places[: found + 1]


@cached_njit()
def _split(
    data: np.ndarray, offsets: np.ndarray, widths: np.ndarray, separator: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    is_byte = len(separator) == 1
    marks, mark = _find(data, (np.int64(separator[0]) if is_byte else QUOTE, QUOTE)), 0
    is_plain = is_byte and len(marks) - 1 == widths.sum() - len(widths)
    cells = data if is_plain else data.copy()
    fences = np.empty((len(widths), width + 1), np.int32)
    for row in range(len(widths)):
        start, stop = np.int64(offsets[row]), np.int64(offsets[row + 1])
        while data[stop - 1] in (LINE_FEED, RETURN):
            stop -= 1
        while marks[mark] < start:
            mark += 1
        if is_byte and marks[mark + widths[row] - 1] >= stop:  # so all its marks are separators
            for column in range(np.uintp(widths[row] - 1)):
                fences[row, column + np.uintp(1)] = marks[np.uintp(mark) + column]
            mark += widths[row] - 1
        else:
            if not is_byte:
                start, stop = trim(data, start, stop, separator)
            stop = _unquote(data, cells, start, stop, separator, fences[row, 1:])
        fences[row, 0], fences[row, widths[row]] = start - 1, stop
        for column in range(widths[row], width):
            fences[row, column + 1] = stop
    return cells, fences


@cached_njit()
def _unquote(
    data: np.ndarray,
    cells: np.ndarray,
    at: int,
    stop: int,
    separator: np.ndarray,
    fences: np.ndarray,
) -> int:
    """Rewrite a row into `cells`, with one byte at each fence. Returns where it stops there."""
    to, column, is_inside, is_first = at, 0, False, True
    opened, opened_to, first_byte = at, to, separator[0] if len(separator) else SPACE
    is_byte = len(separator) == 1
    while True:
        while at < stop:
            byte, at = data[np.uintp(at)], at + 1
            if byte == QUOTE and (is_inside or is_first):
                if is_inside and at < stop and data[np.uintp(at)] == QUOTE:
                    at += 1
                else:
                    opened, opened_to, is_inside, is_first = at - 1, to, not is_inside, False
                    continue
            if is_inside or is_byte:
                is_first = byte == first_byte and not is_inside
            else:
                length = separator_at(data, at - 1, stop, separator)
                at, is_first = at + max(0, length - 1), length > 0
            if is_first:
                fences[column], column = to, column + 1
            cells[np.uintp(to)], to = byte, to + 1
        if not is_inside:
            return to
        at, to, is_inside = opened, opened_to, False  # the quote was a stray one


@cached_njit()
def _select(fences: np.ndarray, places: np.ndarray) -> np.ndarray:
    bounds = np.empty((len(places), len(fences), 2), np.int32)
    for n, place in enumerate(places):
        for row in range(len(fences)):
            stop = fences[row, np.uintp(place + 1)]
            bounds[n, row, 0], bounds[n, row, 1] = min(fences[row, np.uintp(place)] + 1, stop), stop
    return bounds.reshape(-1, 2)


@cached_njit()
def _scan(
    data: np.ndarray,
    separator: np.ndarray,
    is_last: bool,
    start: int,
    line: int,
    fewest: int,
    numeric: np.ndarray,
    trusted_lines: int,
) -> tuple[np.ndarray, ...]:
    """For each row its first byte here and in the file, its line, and its cells: 0 if all empty.

    Last comes whether it has a stray quote. Without `numeric`, no quote is.
    """
    size, marks = len(data), _find(data, (QUOTE, LINE_FEED, RETURN))
    bounds, breaks, widths = np.empty((3, len(marks) + 1), np.int32)
    strays, first_byte = (
        np.zeros(len(marks) + 1, np.bool_),
        separator[0] if len(separator) else SPACE,
    )
    bounds[0] = breaks[0] = 0
    rows = at = lines = mark = 0
    while at < size:
        first, first_line, width, enclosed, problem = at, lines, 1, 0, 0
        filled = ended = False
        while at < size and not ended:
            while marks[mark] < at:
                mark += 1
            if len(separator) == 1:
                width += _count(data, at, marks[mark], first_byte)
                while at < marks[mark] and not filled:
                    filled, at = data[at] > SPACE and data[at] != first_byte, at + 1
                is_at_cell = marks[mark] == first or data[marks[mark] - 1] == first_byte
            else:
                count, has_text, is_at_cell = _survey(data, at, marks[mark], first, separator)
                width, filled = width + count, filled | has_text
            at = marks[mark]
            if at == size:
                break
            byte, at = data[at], at + 1
            if byte == QUOTE and is_at_cell:
                closed, inner = pass_quoted(data, at)
                kind = QUOTED
                if inner > trusted_lines and len(numeric) and lines == first_line:
                    kind = judge_quote(data, first, closed, is_last, separator, fewest, numeric)
                if kind == UNDECIDED:
                    break
                if kind == STRAY:
                    strays[rows] = filled = True
                    continue
                after = data[closed] if closed < size else LINE_FEED
                is_loose = after > SPACE and after != first_byte
                own = 0
                if fewest < len(numeric) or (is_loose and len(numeric)):
                    own = _count(data, at, min(closed, size), first_byte)
                if closed > size or (is_loose and (inner > 0 or (own > 0 and first_byte != SPACE))):
                    problem = BAD_QUOTE
                elif kind == AMBIGUOUS:
                    problem = UNCLEAR_QUOTE
                filled |= closed > at + 1
                at, lines, enclosed = closed, lines + inner, enclosed + own
            ended = ends_line(data, at - 1) if at <= size else False
        if not is_last and (not ended or (at == size and data[at - 1] == RETURN)):
            break
        if fewest <= width < len(numeric) == width + enclosed:  # stripped tabs, or two stray quotes
            problem = UNCLEAR_QUOTE
        widths[rows] = problem if problem else width * filled
        rows, lines = rows + 1, lines + 1
        bounds[rows], breaks[rows] = min(at, size), lines
    bounds = bounds[: rows + 1].copy()
    return bounds, start + bounds, line + breaks[: rows + 1], widths[:rows].copy(), strays[:rows]


@cached_njit()
def _survey(
    data: np.ndarray, at: int, stop: int, first: int, separator: np.ndarray
) -> tuple[int, bool, bool]:
    """Of a part of the row at `first`: its separators, any text, and if a cell begins after it."""
    count, has_text, is_at_cell = 0, False, at == first
    ends_row = stop == len(data) or data[stop] != QUOTE
    while at < stop:
        length = separator_at(data, at, stop, separator)
        is_margin = not len(separator) and (at == first or (ends_row and at + length == stop))
        count += length > 0 and not is_margin
        has_text |= not length and data[at] > SPACE
        at, is_at_cell = at + max(1, length), length > 0
    return count, has_text, is_at_cell


@cached_njit()
def _anagrams(data: np.ndarray, bounds: np.ndarray, text: np.ndarray) -> np.ndarray:
    """The rows that may have the bytes of `text` in some order, after any byte order mark."""
    found, wanted = np.zeros(len(bounds) - 1, np.bool_), np.int64(0)
    for byte in text:
        wanted += np.int64(byte) ** 3
    for row in range(len(found)):
        start, stop, total = np.int64(bounds[row]), np.int64(bounds[row + 1]), np.int64(0)
        if not 0 <= stop - start - len(text) <= len(_BOM) + 2:
            continue
        while stop > start and data[stop - 1] in (LINE_FEED, RETURN):
            stop -= 1
        if stop - start - len(text) in (0, len(_BOM) * (data[start] == _BOM[0])):
            for at in range(stop - len(text), stop):
                total += np.int64(data[at]) ** 3
            found[row] = total == wanted
    return np.flatnonzero(found)


@numba.njit(inline="always")
def _count(data: np.ndarray, start: int, stop: int, byte: int) -> int:
    count = 0
    while start < stop and start + BLOCK <= len(data):
        beyond = np.uint64(max(0, start + BLOCK - stop))
        count, start = count + count_ones(equal_bits(data, start, byte) << beyond), start + BLOCK
    for at in range(start, stop):
        count += data[at] == byte
    return count
