"""Reads the cells of an event log: ids of users and items, and times."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.categories import exact_ids
from tpurec.training.inputs.columns.keys import keys_of
from tpurec.training.inputs.columns.numbers import NUMBER
from tpurec.training.inputs.files.sources import Cells, as_text
from tpurec.training.inputs.files.spans import Spans

_A_TIME = "a number, or a time such as 2024-03-01 14:30:00"
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TO_ISO = (
    (r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4}),?", r"\3-\2-\1"),
    (r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)(\D|$)", r"\1-0\2\3"),
    (r"^(\d{4}-\d\d-\d\d)$", r"\1 00:00"),
    (r"^(.{10}) +(\d):", r"\1 0\2:"),
    (r" ?(UTC|GMT)$| ([-+]\d\d:?\d\d)$", r"\2"),
    (r"^(.{10}[ T][\d:.]+)$", r"\1Z"),
)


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
    return keys_of(Spans.of(ids.cast(pa.string())), "exact")


def read_ids(cells: Cells, name: str) -> pa.Array:
    ids = exact_ids(cells, name)
    if (row := pc.index(ids, "").as_py()) >= 0:
        raise cells.error(name, row, "an id", "Remove the events that have none.")
    return ids


def read_times(cells: Cells, name: str) -> Times:
    column = cells.flat(name, _A_TIME)
    with contextlib.suppress(pa.ArrowInvalid):
        return _times(column)
    good, bad = 0, len(column)  # so many first cells can be read, and cannot
    while bad - good > 1:
        try:
            _times(column[: (middle := (good + bad) // 2)])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    is_unclear = "/" in str(column[good])[:3]
    advice = "Either its day or its month may come first, so write the year first." * is_unclear
    raise cells.error(name, good, _A_TIME, advice)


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
    for pattern, replacement in _TO_ISO:
        text = pc.replace_substring_regex(text, pattern, replacement, max_replacements=1)
    return _times(text.cast(pa.timestamp("ns", "UTC")))
