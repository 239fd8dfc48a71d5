"""Splits lines of delimited text into rows of cells.

Python's csv takes only separators of one character, and lets a stray quote swallow rows.
"""

import contextlib
import csv
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BLANKS = " \t"
"""The separator that stands for any run of spaces and tabs."""

NUMBER = re.compile(r"[-+]?(\d*[.,])?\d+(e[-+]?\d+)?", re.IGNORECASE)

_MAX_ROW_LINES = 10_000
_FEW = 3


class Row(NamedTuple):
    """A row that begins on `line`.

    It `is_closed` if each quoted cell that spans lines ends with its closing quote.
    """

    line: int
    text: str
    cells: list[str]
    is_closed: bool


def split_rows(
    lines: Iterable[str],
    separator: str,
    trusting: bool,
    line: int = 1,
    width: int = 0,
    padded: bool = False,
) -> Iterator[Row]:
    """A quote that its line leaves open is text, if that line and the next are rows as they stand.

    Args:
        trusting: no quote is text.
        width: that of the row before the first.
        padded: spaces may come before a cell's opening quote.
    """
    source = iter(lines)
    ahead = next(source, None)
    while (text := ahead) is not None:
        ahead, count = next(source, None), 1
        cells, is_closed = _split(text, separator, padded)
        if not is_closed and not trusting and ahead is not None:
            literal, below = _split_plainly(text, separator), _split_plainly(ahead, separator)
            if width == len(literal) == len(below) > 1 and _are_alike(literal, below, separator):
                cells, is_closed = literal, True
        while not is_closed and ahead is not None and count < _MAX_ROW_LINES:
            text, count = text + ahead, count + 1
            if '"' in ahead:
                cells, is_closed = _split(text, separator, padded)
            ahead = next(source, None)
        if count > 1 and any(map(_is_loose, _cell_pattern(separator, padded).finditer(text))):
            is_closed = False
        yield Row(line, text, list(map(str.strip, cells)), is_closed)
        line, width = line + count, len(cells) if text.strip() else width


def is_quoted_well(lines: list[str], separator: str) -> bool:
    """Whether the first lines of a file show that their writer quotes cells as CSV does.

    Two stray quotes pass for a cell of several lines too, so only many such cells are proof.
    """
    mark, rows = " " if separator == BLANKS else separator, []
    if len(mark) > 1 or '"' not in "".join(lines):
        return False
    with contextlib.suppress(csv.Error):
        for row in csv.reader(lines, delimiter=mark, strict=True):
            rows.append("".join(row))
    long = sum("\n" in text or "\r" in text for text in rows)
    enclosing = sum(mark in text and "\n" not in text and "\r" not in text for text in rows)
    return enclosing >= _FEW or long >= max(_FEW, len(rows) / 5)


def _are_alike(first: list[str], second: list[str], separator: str) -> bool:
    """Prose has commas and spaces too, so the two must have numbers in the same places."""
    pairs = (pair for pair in zip(first, second, strict=True) if all(map(str.strip, pair)))
    numbers = [sum(bool(NUMBER.fullmatch(cell.strip())) for cell in pair) for pair in pairs]
    return numbers.count(2) >= max(numbers.count(1), separator != "\t")


def _is_loose(cell: re.Match[str]) -> bool:
    return bool(cell["rest"].strip() and re.search(r"[\r\n]", cell["quoted"] or ""))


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
