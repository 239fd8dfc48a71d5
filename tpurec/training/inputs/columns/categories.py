"""Turns categorical cells, and lists of them, into keys."""

import itertools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.keys import MISSING, NOT_HEXADECIMAL, keys_of
from tpurec.training.inputs.columns.roles import Sparse
from tpurec.training.inputs.files.records import bytes_of
from tpurec.training.inputs.files.sources import Cells, as_text, is_list, plain
from tpurec.training.inputs.rows import as_bags

_ROUNDED_FROM = 10**11
"""Spreadsheets write numbers of 12 digits or more as 1.23E+11, and lose the rest."""


def single_keys(cells: Cells, columns: list[Sparse]) -> np.ndarray:
    """[columns, rows]. Neighbours of one spelling share a call."""
    groups = itertools.groupby(columns, lambda column: column.spelling)
    keys = [_joined_keys(cells, [own.name for own in group], kind) for kind, group in groups]
    joined = keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.int64), *keys])
    return joined.reshape(len(columns), len(cells.numbers))


def _joined_keys(cells: Cells, names: list[str], spelling: str) -> np.ndarray:
    text = pa.concat_arrays([as_text(cells.flat(name, "a single value")) for name in names])
    rows = len(cells.numbers)
    return _keys(
        text, spelling, lambda at, wanted: cells.error(names[at // rows], at % rows, wanted)
    )


def bag_keys(cells: Cells, column: Sparse) -> Any:
    lists = cells[column.name]
    if not is_list(lists.type) or pa.types.is_nested(lists.type.value_type):
        lists = _split(as_text(cells.flat(column.name, "a list of values")), column.separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    keys = _keys(
        as_text(lists.flatten()),
        column.spelling,
        lambda at, expected: cells.error(column.name, int(owners[at]), expected),
    )
    present = keys != MISSING
    return as_bags(np.bincount(owners[present], minlength=len(lists)), keys[present])


def _split(text: Any, separator: Any) -> Any:
    """Cells such as `a|b`, or lists as Python, NumPy and JSON write them."""
    in_brackets = pc.match_substring_regex(text, r"(?s)^\s*\[.*\]\s*$")
    if pc.any(in_brackets).as_py():
        inner, mark = pc.utf8_trim(text, "[]'\" \n"), "\x1f"
        quoted = pc.replace_substring_regex(inner, r"""['"][,\s]+['"]""", mark)
        bare = pc.replace_substring_regex(inner, r"[,\s]+", mark)
        listed = pc.if_else(pc.match_substring_regex(text, r"""^\s*\[\s*['"]"""), quoted, bare)
        text = pc.if_else(in_brackets, listed, pc.replace_substring(text, separator, mark))
        separator = mark
    return pc.split_pattern(text, separator)


def _keys(text: Any, spelling: str, error_at: Callable[[int, str], ValueError]) -> np.ndarray:
    """`error_at` takes a value's place, and what was expected there."""
    if not len(text):
        return np.empty(0, np.int64)
    if spelling == "loose" and (bytes_of(text)[1] == ord("+")).any():
        text = _without_exponents(text, error_at)
    keys = keys_of(text, spelling)
    if spelling == "hexadecimal" and (keys == NOT_HEXADECIMAL).any():
        raise error_at(int(np.argmax(keys == NOT_HEXADECIMAL)), "up to 8 hexadecimal digits")
    return keys


def _without_exponents(text: Any, error_at: Callable[[int, str], ValueError]) -> Any:
    """1e+05 is the id 100000."""
    found = pc.match_substring_regex(plain(text), r"^-?\d(\.\d+)?e\+\d{1,3}$")
    numbers = list(map(Decimal, plain(text).filter(found).to_pylist()))
    for at, number in zip(pc.indices_nonzero(found).to_pylist(), numbers, strict=True):
        if abs(number) >= _ROUNDED_FROM and int(number.as_tuple().exponent) > 0:
            raise error_at(at, "an id with all its digits")
    return pc.replace_with_mask(text, found, pa.array([f"{n:f}" for n in numbers], pa.string()))
