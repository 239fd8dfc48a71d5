"""Reads the cells of an event log: ids of users and items, and times."""

import contextlib
import itertools
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.categories import exact_ids, rounded
from tpurec.training.inputs.columns.keys import keys_of
from tpurec.training.inputs.columns.numbers import (
    NUMBER,
    may_be_thousands,
    shows_decimals,
    with_points,
)
from tpurec.training.inputs.files.sources import Cells, as_text
from tpurec.training.inputs.files.spans import Spans

_A_TIME = "a number, or a time such as 2024-03-01 14:30:00"
_AS_SHOWN = r"^\s*\d(\.\d{1,5})?[eE]\+(09|1\d)\s*$"
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE", "JULY", "AUGUST", "SEPTEMBER"),
    *("OCTOBER", "NOVEMBER", "DECEMBER"),
)
_MONTH = "|".join(f"{name}|{name[:3]}" for name in _MONTHS)
_TO_ISO = (
    (r"\pZ+", " "),
    (rf"^(\d\d?)[- ]({_MONTH})[- ](\d{{4}}),?", r"\3-\2-\1"),
    (rf"^({_MONTH}) (\d\d?),? (\d{{4}}),?", r"\3-\1-\2"),
    *((f"-({name}|{name[:3]})-", f"-{n}-") for n, name in enumerate(_MONTHS, 1)),
    (r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4}),?", r"\3-\2-\1"),
    (r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)(\D|$)", r"\1-0\2\3"),
    (r"^(\d{4}-\d\d-\d\d)$", r"\1 00:00"),
    (r"^(.{10}) +(\d):", r"\1 0\2:"),
    (r"(:\d\d),(\d)", r"\1.\2"),
    (r" 12(:[\d:.]+ ?[AP]M)", r" 00\1"),
)
_HALF_A_DAY = r"( (?:0\d|1[01]):[\d:.]+) ?{}"
_ZONES = (
    (_HALF_A_DAY.format("[AP]M"), r"\1"),
    (r" ?(UTC|GMT)$| ([-+]\d\d:?\d\d)$", r"\2"),
    (r"^(.{10}[ T][\d:.]+)$", r"\1Z"),
)

_UNITS_APART, _SMALLEST_DATE, _SINCE_1970 = 6, 14, 30
"""In bits. A spreadsheet's days have 16, 20240301 has 25, and seconds since 1970 have 30 or 31."""


class EventColumns(NamedTuple):
    """The names of a log's columns. Without `time`, events are in the order of the files."""

    user: str
    item: str
    time: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in self if name is not None]


class Times(NamedTuple):
    """Times in two parts, because a float64 cannot tell nanoseconds since 1970 apart.

    Dates count in seconds since 1970, and in UTC if they name no zone.
    """

    whole: np.ndarray
    fraction: np.ndarray

    def floats(self) -> np.ndarray:
        return self.whole + self.fraction


def id_keys(ids: pa.Array) -> np.ndarray:
    """An accent may be part of its letter or follow it, as macOS writes it."""
    text = Spans.of(ids := ids.cast(pa.string()))
    return keys_of(
        Spans.of(pc.utf8_normalize(ids, "NFD")) if text.hold(128, 255) else text, "exact"
    )


def read_ids(
    cells: Cells, name: str, advice: str = "Remove the events that have none."
) -> pa.Array:
    ids = exact_ids(cells, name)
    if (row := pc.index(ids, "").as_py()) >= 0:
        raise cells.error(name, row, "an id", advice)
    return ids


def read_times(cells: Cells, name: str) -> Times:
    column = cells.flat(name, _A_TIME)
    if cells.source.is_text:
        column = with_points({name: column}, expects_commas=False).get(name, column)
    with contextlib.suppress(pa.ArrowInvalid):
        return _times(column)
    good, bad = 0, len(column)  # so many first cells can be read, and cannot
    while bad - good > 1:
        try:
            _times(column[: (middle := (good + bad) // 2)])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    with contextlib.suppress(pa.ArrowInvalid):
        _times(column[good : good + 1])
        raise cells.error(name, good, "a time like those before it", "Give numbers or dates alone.")
    is_unclear = bool(re.match(r"\W*\d\d?[-/]\d\d?[-/]", str(column[good])))
    advice = "Either its day or its month may come first, so write the year first." * is_unclear
    raise cells.error(name, good, _A_TIME, advice)


def check_order_is_kept(cells: Cells, name: str) -> None:
    """Refuses a file's times that were saved in a form that no longer tells their order."""
    column, expected = cells[name], "a time with all its digits"
    if pa.types.is_float32(column.type) and (is_rounded := rounded(column)).any():
        raise cells.error(name, int(is_rounded.argmax()), expected, "Save times in 64 bits.")
    if not cells.source.is_text or not pc.any(pc.match_substring(column, ".")).as_py():
        return
    # One such time may just end in zeros.
    if len(column) > 1 and pc.all(pc.match_substring_regex(column, _AS_SHOWN)).as_py():
        raise cells.error(name, 0, expected, "A spreadsheet has cut it. Save times as integers.")
    is_unclear = may_be_thousands(column)
    if 0 < is_unclear.true_count < len(column) and not shows_decimals(column):
        advice = "Its point may mark decimals or thousands. Leave it out, or write four decimals."
        raise cells.error(name, pc.index(is_unclear, True).as_py(), "a plain number", advice)


def first_of_each_size(cells: Cells, name: str, times: Times) -> dict[int, str]:
    """For each number of bits that some time has, such a cell and where it is."""
    sizes, rows = np.unique(np.frexp(times.floats())[1], return_index=True)
    found = (f"{cells.where(row)} has {cells[name][row].as_py()}" for row in rows.tolist())
    return dict(zip(sizes.tolist(), found, strict=True))


def check_one_unit(sizes: dict[int, str]) -> None:
    """Seconds beside milliseconds would sort by their unit, and not by their time."""
    for low, high in itertools.pairwise(sorted(sizes)):
        if low >= _SMALLEST_DATE and high >= max(_SINCE_1970, low + _UNITS_APART):
            raise ValueError(
                f"The times seem to be in two units: {sizes[low]}, and {sizes[high]}. Give all in "
                "one unit. Dates count as seconds since 1970."
            )


def _times(column: pa.Array) -> Times:
    if column.null_count:
        raise pa.ArrowInvalid
    if pa.types.is_timestamp(column.type):
        whole, rest = np.divmod(column.cast(pa.int64()).to_numpy(), _TICKS[column.type.unit])
        return Times(whole, rest / _TICKS[column.type.unit])
    if pa.types.is_integer(column.type):
        return Times(column.cast(pa.int64()).to_numpy(), np.zeros(len(column)))
    text = pc.utf8_upper(pc.utf8_trim(as_text(column).fill_null(""), '" \t'))
    if pc.all(pc.match_substring_regex(text, r"^-?\d+$")).as_py():
        return _times(text.cast(pa.int64()))
    if pc.all(pc.match_substring_regex(text, rf"(?i)^{NUMBER}$")).as_py():
        numbers = text.cast(pa.float64())
        whole = pc.floor(numbers).cast(pa.int64()).to_numpy()
        return Times(whole, numbers.to_numpy() - whole)
    for zone in (None, "UTC"):  # far quicker than the patterns
        with contextlib.suppress(pa.ArrowInvalid):
            return _times(text.cast(pa.timestamp("ns", zone)))
    text = _rewritten(text, _TO_ISO)
    is_late = pc.match_substring_regex(text, _HALF_A_DAY.format("PM"))
    whole, fraction = _times(_rewritten(text, _ZONES).cast(pa.timestamp("ns", "UTC")))
    return Times(whole + 12 * 3600 * is_late.to_numpy(zero_copy_only=False), fraction)


def _rewritten(text: pa.Array, rules: tuple[tuple[str, str], ...]) -> pa.Array:
    for pattern, replacement in rules:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text
