"""Tells a quoted cell of several lines from a stray quote, which would swallow the rows below it.

The kernels of records.py call these, and Numba's cache of those does not watch this file. A
`separator` is its bytes, or none for any run of spaces and tabs.
"""

import numpy as np

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.planners.files.dialects import NUMBERS

QUOTED, STRAY, AMBIGUOUS, UNDECIDED = range(4)
"""What a quote is. `UNDECIDED` asks for more of the file."""

LINE_FEED, RETURN, TAB, SPACE, QUOTE = b'\n\r\t "'

_LINES_AHEAD = 16
_DIGITS = np.isin(np.arange(256), list(b"0123456789"))
_IN_NUMBER = _DIGITS | np.isin(np.arange(256), list(b"+-.,eE "))
_IN_GAP = np.isin(np.arange(256), list(b"NAnaULulOoEe#/\\ "))
"""The bytes of NA, NaN, null, None and their like."""


@cached_njit()
def judge_quote(
    data: np.ndarray,
    at: int,
    closed: int,
    is_last: bool,
    separator: np.ndarray,
    fewest: int,
    numeric: np.ndarray,
) -> int:
    """Of a quote in the line that begins at `at`, whose cell would end at `closed`, lines later.

    It is stray if each of those lines is a row as it stands: as wide as the others, and with
    numbers where they have them.
    """
    lines = rows = below = separators = numbers = 0
    while at < min(closed, len(data)) and lines <= _LINES_AHEAD:
        stop = at
        while stop < len(data) and data[stop] != LINE_FEED and data[stop] != RETURN:
            stop += 1
        if stop == len(data) and not (is_last and lines):
            return QUOTED if is_last else UNDECIDED
        if stop > at:
            width, right, wrong = _measure(data, at, stop, separator, numeric)
            is_row = width == len(numeric) and right >= 4 * wrong
            is_row |= fewest <= width < len(numeric) and right > 1 and not wrong
            rows, below = rows + is_row, below + (is_row and lines > 0)
            lines, separators, numbers = lines + 1, separators + width - 1, numbers + (right > 0)
        at = stop + 1
    if closed > len(data) and lines <= _LINES_AHEAD and not is_last:
        return UNDECIDED
    if closed <= min(at, len(data)) and separators < len(numeric):  # too few for two rows
        return QUOTED
    if rows == lines:
        is_in_prose = len(separator) == 0 or (len(separator) == 1 and separator[0] >= SPACE)
        return AMBIGUOUS if len(numeric) == 1 or (is_in_prose and numbers < lines) else STRAY
    return AMBIGUOUS if below > 1 and 2 * below >= lines else QUOTED


@cached_njit()
def _measure(
    data: np.ndarray, at: int, stop: int, separator: np.ndarray, numeric: np.ndarray
) -> tuple[int, int, int]:
    """A line's cells, and how many of those that should be numbers are, and are not."""
    at, stop = trim(data, at, stop, separator)
    column, right, wrong, length = 0, 0, 0, 1
    while length:
        first, length = at, 0
        if at < stop and data[at] == QUOTE:
            after = pass_quoted(data[:stop], at + 1)[0]
            at = after if after <= stop else at
        while at < stop and not length:
            length = separator_at(data, at, stop, separator)
            at += not length
        if column < len(numeric) and numeric[column]:
            has_digit, is_number, is_gap, is_blank = False, True, at - first <= 4, True
            for byte in data[first:at]:
                has_digit |= bool(_DIGITS[byte])
                is_number &= bool(_IN_NUMBER[byte])
                is_gap, is_blank = is_gap and bool(_IN_GAP[byte]), is_blank and byte == SPACE
            if has_digit and is_number:
                right += 1
            elif not is_gap or (is_blank and numeric[column] == NUMBERS):
                wrong += 1
        column, at = column + 1, at + length
    return column, right, wrong


@cached_njit()
def separator_at(data: np.ndarray, at: int, stop: int, separator: np.ndarray) -> int:
    """The length of the separator that begins at `at`, or 0."""
    length = 0
    if not len(separator):
        while at + length < stop and data[at + length] in (SPACE, TAB):
            length += 1
        return length
    while length < min(len(separator), stop - at) and data[at + length] == separator[length]:
        length += 1
    return length if length == len(separator) else 0


@cached_njit()
def trim(data: np.ndarray, at: int, stop: int, separator: np.ndarray) -> tuple[int, int]:
    """Runs of spaces separate nothing at the ends of a row."""
    if not len(separator):
        at += separator_at(data, at, stop, separator)
        while stop > at and data[stop - 1] in (SPACE, TAB):
            stop -= 1
    return at, stop


@cached_njit()
def pass_quoted(data: np.ndarray, at: int) -> tuple[int, int]:
    """The place after the closing quote, past the end if there is none, and the lines passed."""
    lines = 0
    while at < len(data):
        if data[at] == QUOTE:
            if at + 1 == len(data) or data[at + 1] != QUOTE:
                return at + 1, lines
            at += 1
        # Not ends_line, since a call would count references to `data` for each byte.
        lines += data[at] == RETURN or (data[at] == LINE_FEED and data[at - 1] != RETURN)
        at += 1
    return len(data) + 1, lines


@cached_njit()
def ends_line(data: np.ndarray, at: int) -> bool:
    if data[at] == RETURN:
        return at + 1 == len(data) or data[at + 1] != LINE_FEED
    return data[at] == LINE_FEED
