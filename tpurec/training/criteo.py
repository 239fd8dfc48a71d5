"""Reads click logs in Criteo's layout: a label, 13 numbers and 26 hexadecimal values."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.planners.report import format_bytes
from tpurec.planners.topologies import host_memory_bytes
from tpurec.training.clicks import NUM_DENSE, NUM_SPARSE, ClickLog

NUM_COLUMNS = 1 + NUM_DENSE + NUM_SPARSE
MISSING = -1

_SEPARATORS = "\t,;|"
_BLOCK_BYTES = 2**24
_LAYOUT = "Criteo's layout is a label, 13 numbers and 26 hexadecimal values in each line"
_NAMES = [
    "label",
    *(f"i{number + 1}" for number in range(NUM_DENSE)),
    *(f"c{number + 1}" for number in range(NUM_SPARSE)),
]
_LABEL = (r"[01](\.0*)?(e\+?0+)?", "a label, 0 or 1")
_NUMBER = (
    r"([-+]?(\d{1,20}\.?\d*|\.\d+)(e[-+]?0?\d)?)?",
    "a plain number such as -1 or 4300.5, or nothing",
)
_HEXADECIMAL = (r"[0-9a-f]{0,8}", "up to 8 hexadecimal digits")


def read_criteo(paths: Sequence[Path]) -> ClickLog:
    try:
        _check_size(paths)
        return ClickLog.join([block for path in paths for block in _read_file(path)])
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}.") from None


def read_first_rows(path: Path, count: int) -> ClickLog:
    blocks: list[ClickLog] = []
    for block in _read_file(path):
        blocks.append(block)
        if sum(map(len, blocks)) >= count:
            break
    return ClickLog.join(blocks)[:count]


def _check_size(paths: Sequence[Path]) -> None:
    size = sum(path.stat().st_size for path in paths)
    limit = host_memory_bytes() // 3
    if size > limit:
        raise ValueError(
            f"The data is {format_bytes(size)}. It is held in memory, which on this machine allows "
            f"{format_bytes(limit)}. Train on fewer rows."
        )


def _read_file(path: Path) -> Iterator[ClickLog]:
    parser, first_line, rows = _Parser(path), 1, 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := file.readlines(_BLOCK_BYTES):
                block = parser.parse(lines, first_line)
                first_line += len(lines)
                if block is not None:
                    rows += len(block)
                    yield block
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    if not rows:
        raise ValueError(f"{path} has no rows of data. {_LAYOUT}.")


class _Parser:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._separator: str | None = None
        self._columns, self._width = list(range(NUM_COLUMNS)), NUM_COLUMNS
        self._keeps_trailing_tabs = self._has_decimals = False

    def parse(self, lines: list[str], first_line: int) -> ClickLog | None:
        start = 0 if self._separator else self._skip_preamble(lines, first_line)
        text = pc.utf8_rtrim(pc.utf8_lower(pa.array(lines[start:], pa.string())), "\n")
        filled = pc.match_substring_regex(text, rf'[^\s"{_SEPARATORS}]')
        text = text.filter(filled)
        numbers = first_line + start + np.flatnonzero(filled.to_numpy(zero_copy_only=False))
        if not len(text):
            return None
        fields = self._split(text, numbers)
        kinds = [_LABEL, *[_NUMBER] * NUM_DENSE, *[_HEXADECIMAL] * NUM_SPARSE]
        label, *cells = (
            self._cells(fields, column, kind, numbers)
            for column, kind in zip(self._columns, kinds, strict=True)
        )
        self._check_points(cells[:NUM_DENSE], numbers)
        dense = [_numbers(column, "", pa.float32(), np.nan) for column in cells[:NUM_DENSE]]
        sparse = [_numbers(column, "0x", pa.int64(), MISSING) for column in cells[NUM_DENSE:]]
        labels = _numbers(label, "", pa.float32(), np.nan)
        return ClickLog(labels, np.stack(dense, axis=1), np.stack(sparse, axis=1))

    def _skip_preamble(self, lines: list[str], first_line: int) -> int:
        """Pass over titles and a header. A line that looks like data is data, even if damaged."""
        for index, line in enumerate(lines):
            separator = max(_SEPARATORS, key=line.count)
            cells = [cell.strip('" \n').lower() for cell in line.split(separator)]
            filled = [cell for cell in cells if cell]
            numeric = sum(bool(re.fullmatch(r"-?[\d.]+|[0-9a-f]{8}", cell)) for cell in filled)
            is_numbering = cells == [str(column) for column in range(NUM_COLUMNS)]
            if is_numbering or (len(filled) >= NUM_COLUMNS and numeric <= 1):
                self._separator = separator
                self._read_header(cells, first_line + index)
                return index + 1
            if cells[0] in ("0", "1") or numeric >= max(3, min(len(filled) / 2, NUM_DENSE)):
                self._separator = separator
                return index
        return len(lines)

    def _read_header(self, names: list[str], line: int) -> None:
        """Criteo's usual names may come in any order, among others. Other names count by place."""
        if all(names.count(name) == 1 for name in _NAMES):
            self._columns, self._width = [names.index(name) for name in _NAMES], len(names)
        elif len(names) != NUM_COLUMNS or "label" in names[1:]:
            raise ValueError(
                f"{self._path}, line {line}: cannot tell which of the header's {len(names)} "
                f"columns are which. {_LAYOUT}; name them label, I1 to I13 and C1 to C26."
            )

    def _split(self, text: Any, numbers: np.ndarray) -> Any:
        fields = pc.split_pattern(text, self._separator)
        counts, expected = pc.list_value_length(fields).to_numpy(), self._width
        if (counts == expected + 1).all() and pc.all(pc.ends_with(text, self._separator)).as_py():
            counts = counts - 1  # a separator closes every line
        # Editors strip trailing tabs, but then from every line; otherwise a short line is damaged.
        self._keeps_trailing_tabs |= pc.any(pc.ends_with(text, "\t")).as_py()
        stripped = self._separator == "\t" and not self._keeps_trailing_tabs
        fewest = expected - NUM_SPARSE + 1 if stripped and counts.max() == expected else expected
        wrong = np.flatnonzero((counts < fewest) | (counts > expected))
        if len(wrong):
            raise ValueError(
                f"{self._path}, line {numbers[wrong[0]]}: {counts[wrong[0]]} columns, not "
                f"{expected}. {_LAYOUT}."
            )
        return pc.list_slice(fields, 0, expected, return_fixed_size_list=True)

    def _check_points(self, columns: list[Any], numbers: np.ndarray) -> None:
        """Refuse 4.382 if no other number shows that a point is a decimal one."""
        cells = pa.concat_arrays(columns)
        has_point = pc.match_substring(cells, ".")
        grouped = pc.match_substring_regex(cells, r"^-?[1-9]\d{0,2}\.\d{3}$")
        self._has_decimals |= pc.any(pc.and_not(has_point, grouped)).as_py()
        first = pc.index(grouped, True).as_py()
        if first >= 0 and not self._has_decimals:
            raise ValueError(
                f"{self._path}, line {numbers[first % len(numbers)]}: the point in "
                f"{cells[first].as_py()} may mark decimals or thousands. Save the file without "
                "thousands separators, or with four decimals."
            )

    def _cells(self, fields: Any, column: int, kind: tuple[str, str], numbers: np.ndarray) -> Any:
        cells = pc.utf8_trim(pc.list_element(fields, column).fill_null(""), '" ')
        pattern, meaning = kind
        bad = pc.index(pc.match_substring_regex(cells, f"^(?:{pattern})$"), False).as_py()
        if bad >= 0:
            raise ValueError(
                f"{self._path}, line {numbers[bad]}, column {column + 1}: expected {meaning}, but "
                f"found {cells[bad].as_py()[:40]!r}."
            )
        return cells


def _numbers(cells: Any, prefix: str, dtype: Any, missing: float) -> np.ndarray:
    present = pc.if_else(pc.equal(cells, ""), None, pc.binary_join_element_wise(prefix, cells, ""))
    return pc.cast(present, dtype).fill_null(missing).to_numpy()
