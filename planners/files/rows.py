"""Splits lines of delimited text into rows of cells.

Python's csv takes only separators of one character, and lets a stray quote swallow rows.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BLANKS = " \t"
"""The separator that stands for any run of spaces and tabs."""

_MAX_ROW_LINES = 10_000


class Row(NamedTuple):
    """A row that begins on `line`. `is_closed` is false if it ends inside a quoted cell."""

    line: int
    text: str
    cells: list[str]
    is_closed: bool


def split_rows(
    lines: Iterable[str], separator: str, line: int = 1, width: int = 0, padded: bool = False
) -> Iterator[Row]:
    """A quote that its line leaves open is text, if that line and its neighbours are as wide.

    Args:
        width: that of the row before the first.
        padded: spaces may come before a cell's opening quote.
    """
    source = iter(lines)
    ahead = next(source, None)
    while (text := ahead) is not None:
        ahead, count = next(source, None), 1
        cells, is_closed = _split(text, separator, padded)
        if not is_closed and ahead is not None:
            literal = _split_plainly(text, separator)
            if width == len(literal) == len(_split_plainly(ahead, separator)) > 1:
                cells, is_closed = literal, True
        while not is_closed and ahead is not None and count < _MAX_ROW_LINES:
            text, count = text + ahead, count + 1
            if '"' in ahead:
                cells, is_closed = _split(text, separator, padded)
            ahead = next(source, None)
        yield Row(line, text, list(map(str.strip, cells)), is_closed)
        line, width = line + count, len(cells) if text.strip() else width


def _split_plainly(text: str, separator: str) -> list[str]:
    return re.split("[ \t]+", text.strip()) if separator == BLANKS else text.split(separator)


def _split(text: str, separator: str, padded: bool) -> tuple[list[str], bool]:
    if '"' not in text:
        return _split_plainly(text, separator), True
    cells, text = [], text.strip() if separator == BLANKS else text
    for cell in _cell_pattern(separator, padded).finditer(text):
        cells.append((cell["quoted"] or "").replace('""', '"') + cell["rest"])
        if not cell["end"]:
            break
    return cells, cell["closing"] != ""


@functools.cache
def _cell_pattern(separator: str, padded: bool) -> re.Pattern[str]:
    end = "[ \t]+" if separator == BLANKS else re.escape(separator)
    opening = ' *"' if padded and separator != " " else '"'
    quoted = rf'(?:{opening}(?P<quoted>(?:[^"]++|"")*+)(?P<closing>"?))?'
    return re.compile(rf"{quoted}(?P<rest>.*?)(?P<end>{end}|\Z)", re.DOTALL)
