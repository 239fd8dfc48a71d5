"""Finds the rows of delimited text, and then the cells of the rows that are wanted.

Arrow's parser cannot count rows, seek to one or tell its line, and it copies each cell twice.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.files.spans import Spans, bytes_of
from tpurec.training.inputs.instructions import BLOCK, count_ones, equal_bits

CHUNK_BYTES = 2**20
PART_CHUNKS = 8
MAX_ROW_BYTES = 2**24
BAD_QUOTE = -1
"""The width of a row with a quote that is not closed where a cell ends."""

_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'
_AT_ONCE = 4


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


def split_records(
    data: np.ndarray, separator: str, is_last: bool, start: int, line: int
) -> Records:
    """The complete rows of `data`, which begins at byte `start` and on `line` of its file."""
    bounds, starts, lines, widths = _scan(data, ord(separator), is_last, start, line)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    text, hollow = pa.Array.from_buffers(pa.binary(), len(widths), buffers), 0
    kept: slice | np.ndarray = slice(len(widths))
    if np.count_nonzero(widths) < len(widths):
        hollow = int((~np.isin(data[bounds[:-1][widths == 0]], (_LINE_FEED, _RETURN))).sum())
        text = text.take(kept := np.flatnonzero(widths))
    ends = int(starts[-1]), int(lines[-1])
    return Records(text, starts[kept], lines[kept], widths[kept], hollow, *ends)


def read_records(
    stream: pa.NativeFile, name: str, separator: str, start: int, line: int, extra: int = 0
) -> Iterator[Records]:
    """`stream` stands at byte `start`, where a row begins. The first chunk has `extra` bytes."""
    rest = np.frombuffer(stream.read(extra) if extra else b"", np.uint8)
    while True:
        data = np.empty(len(rest) + CHUNK_BYTES, np.uint8)
        data[: len(rest)] = rest
        fresh = stream.readinto(data[len(rest) :])
        data = data[: len(rest) + fresh]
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
        return cls(*_split(own, offsets - offsets[0], widths, ord(separator), width))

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
    data: np.ndarray, offsets: np.ndarray, widths: np.ndarray, separator: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    marks, mark = _find(data, (separator, _QUOTE)), 0
    cells = data if len(marks) - 1 == widths.sum() - len(widths) else data.copy()  # for quotes
    fences = np.empty((len(widths), width + 1), np.int32)
    for row in range(len(widths)):
        start, stop = np.int64(offsets[row]), np.int64(offsets[row + 1])
        while data[stop - 1] in (_LINE_FEED, _RETURN):
            stop -= 1
        while marks[mark] < start:
            mark += 1
        if marks[mark + widths[row] - 1] >= stop:  # so all its marks are separators
            for column in range(np.uintp(widths[row] - 1)):
                fences[row, column + np.uintp(1)] = marks[np.uintp(mark) + column]
            mark += widths[row] - 1
        else:
            stop = _unquote(cells, start, stop, separator, fences[row, 1:])
        fences[row, 0], fences[row, widths[row]] = start - 1, stop
        for column in range(widths[row], width):
            fences[row, column + 1] = stop
    return cells, fences


@cached_njit()
def _unquote(data: np.ndarray, at: int, stop: int, separator: int, fences: np.ndarray) -> int:
    """Rewrite a row, and note the places of its separators. Returns where it stops now."""
    to, column, is_inside, is_first = at, 0, False, True
    while at < stop:
        byte, at = data[np.uintp(at)], at + 1
        if byte == _QUOTE and (is_inside or is_first):
            if is_inside and at < stop and data[np.uintp(at)] == _QUOTE:
                at += 1
            else:
                is_inside, is_first = not is_inside, False
                continue
        is_first = byte == separator and not is_inside
        if is_first:
            fences[column], column = to, column + 1
        data[np.uintp(to)], to = byte, to + 1
    return to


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
    data: np.ndarray, separator: int, is_last: bool, start: int, line: int
) -> tuple[np.ndarray, ...]:
    """For each row its first byte here and in the file, its line, and its cells: 0 if all empty."""
    size, marks = len(data), _find(data, (_QUOTE, _LINE_FEED, _RETURN))
    bounds, breaks, widths = np.empty((3, len(marks) + 1), np.int32)
    bounds[0] = breaks[0] = 0
    rows = at = lines = mark = 0
    while at < size:
        first, width, filled, bad, ended = at, 1, False, False, False
        while at < size and not ended:
            while marks[mark] < at:
                mark += 1
            width += _count(data, at, marks[mark], separator)
            while at < marks[mark] and not filled:
                filled, at = data[at] > _SPACE and data[at] != separator, at + 1
            at = marks[mark]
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
    bounds = bounds[: rows + 1].copy()
    return bounds, start + bounds, line + breaks[: rows + 1], widths[:rows].copy()


@numba.njit(inline="always")
def _count(data: np.ndarray, start: int, stop: int, byte: int) -> int:
    count = 0
    while start < stop and start + BLOCK <= len(data):
        beyond = np.uint64(max(0, start + BLOCK - stop))
        count, start = count + count_ones(equal_bits(data, start, byte) << beyond), start + BLOCK
    for at in range(start, stop):
        count += data[at] == byte
    return count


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
