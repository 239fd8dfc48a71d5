"""Turns cells into numbers and keys, or says which cell is bad."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns import COMPARISONS, Columns, Label, Sparse
from tpurec.training.inputs.keys import MISSING, NOT_HEXADECIMAL, keys_of
from tpurec.training.inputs.records import bytes_of
from tpurec.training.inputs.rows import Rows, as_bags
from tpurec.training.inputs.sources import Cells

NO_NUMBER = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"

_GROUPED = r'^[ "]*-?[1-9]\d{0,2}\.\d{3}[ "]*$'
_A_NUMBER = "a plain number such as -1 or 4300.5"
_ROUNDED_FROM = 10**11
"""Spreadsheets write numbers of 12 digits or more as 1.23E+11, and lose the rest."""


def parse(cells: Cells, columns: Columns) -> Rows:
    """Dense values are NaN where missing, and ids are keys. Without a label, labels are 0."""
    rows = len(cells.numbers)
    labels = _labels(cells, columns.label) if columns.label else np.zeros(rows, np.float32)
    weights = _weights(cells, columns.weight) if columns.weight else np.ones(rows, np.float32)
    dense = np.empty((len(columns.dense), rows), np.float32)
    for index, column in enumerate(columns.dense):
        dense[index] = _numbers(cells, column.name, f"{_A_NUMBER}, or nothing")
    if not columns.decimals:
        _check_points(cells, [column.name for column in columns.dense], dense)
    singles = [_single_keys(cells, own) for own in columns.sparse if not own.separator]
    ids = np.array(singles, np.int64).reshape(len(singles), rows)
    bags = tuple(_bag_keys(cells, own) for own in columns.sparse if own.separator)
    return Rows(labels, weights, dense.T, ids.T, bags)


def is_list(kind: Any) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def as_text(column: Any) -> Any:
    """What the values would be in a text file."""
    if pa.types.is_floating(column.type):
        wide = column.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        whole = pc.if_else(is_whole, wide, None).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.coalesce(whole, pc.if_else(pc.is_nan(wide), None, column.cast(pa.string())))
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:  # bytes, such as a UUID's
        return pa.array([cell and cell.hex() for cell in column.to_pylist()], pa.string())


def plain(text: Any) -> Any:
    return pc.utf8_lower(pc.utf8_trim(text.fill_null(""), '" \t'))


def shows_decimals(text: Any) -> bool:
    has_point = pc.match_substring(text, ".")
    return bool(pc.any(pc.and_not(has_point, pc.match_substring_regex(text, _GROUPED))).as_py())


def _numbers(cells: Cells, name: str, expected: str) -> np.ndarray:
    column = _flat(cells, name, expected)
    try:
        numbers = column.cast(pa.float32(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = plain(as_text(column))
        words = pa.array([*[None] * len(NO_NUMBER), *TRUTHS.values()], pa.string())
        known = pc.index_in(text, pa.array([*NO_NUMBER, *TRUTHS]))
        text = pc.if_else(known.is_null(), text, words.take(known))
        if (bad := pc.index(pc.match_substring_regex(text, NUMBER), False).as_py()) >= 0:
            raise cells.error(name, bad, expected) from None
        numbers = text.cast(pa.float32())
    values = numbers.to_numpy(zero_copy_only=False)
    _refuse(np.isinf(values), cells, name, expected)
    return values


def _flat(cells: Cells, name: str, expected: str, advice: str = "") -> Any:
    if pa.types.is_nested(cells[name].type):
        raise cells.error(name, 0, expected, advice)
    return cells[name]


def _refuse(is_bad: np.ndarray, cells: Cells, name: str, expected: str, advice: str = "") -> None:
    if is_bad.any():
        raise cells.error(name, int(is_bad.argmax()), expected, advice)


def _labels(cells: Cells, label: Label) -> np.ndarray:
    expected = _A_NUMBER if label.comparison else "a label, 0 or 1"
    values = _numbers(cells, label.name, expected)
    _refuse(np.isnan(values), cells, label.name, expected)
    if label.comparison:
        return COMPARISONS[label.comparison](values, np.float32(label.threshold)).astype(np.float32)
    advice = f'To compare it with a number, write --label "{label.name}>=4" or the like.'
    _refuse((values != 0) & (values != 1), cells, label.name, expected, advice)
    return values


def _weights(cells: Cells, name: str) -> np.ndarray:
    expected = "a weight, 0 or more"
    values = _numbers(cells, name, expected)
    _refuse(~(values >= 0), cells, name, expected)
    return values


def _check_points(cells: Cells, names: list[str], dense: np.ndarray) -> None:
    """Refuse 4.382 if no other number shows that a point is a decimal one."""
    if cells.source.unit != "line" or not (np.abs(dense - np.rint(dense)) > 0).any():
        return
    if any(shows_decimals(cells[name]) for name in names):
        return
    for name in names:
        if (row := pc.index(pc.match_substring_regex(cells[name], _GROUPED), True).as_py()) >= 0:
            raise ValueError(
                f"{cells.where(row)}: the point in {cells[name][row].as_py()} may mark decimals or "
                "thousands. Save the file without thousands separators, or with four decimals, or "
                "train with `decimals: true` in a --columns file."
            )


def _single_keys(cells: Cells, column: Sparse) -> np.ndarray:
    advice = "The model takes one value from this column."
    values = _flat(cells, column.name, "a single value", advice)
    return _keys(cells, column, as_text(values), np.arange(len(values)))


def _bag_keys(cells: Cells, column: Sparse) -> Any:
    lists = cells[column.name]
    if not is_list(lists.type) or pa.types.is_nested(lists.type.value_type):
        lists = _split(as_text(_flat(cells, column.name, "a list of values")), column.separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    keys = _keys(cells, column, as_text(lists.flatten()), owners)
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


def _keys(cells: Cells, column: Sparse, text: Any, owners: np.ndarray) -> np.ndarray:
    """`owners` has the row of each value."""
    if not len(text):
        return np.empty(0, np.int64)
    if column.spelling == "loose" and (bytes_of(text)[1] == ord("+")).any():
        text = _without_exponents(cells, column.name, text, owners)
    keys = keys_of(text, column.spelling)
    if column.spelling == "hexadecimal" and (keys == NOT_HEXADECIMAL).any():
        row = int(owners[np.argmax(keys == NOT_HEXADECIMAL)])
        raise cells.error(column.name, row, "up to 8 hexadecimal digits")
    return keys


def _without_exponents(cells: Cells, name: str, text: Any, owners: np.ndarray) -> Any:
    """1e+05 is the id 100000."""
    found = pc.match_substring_regex(plain(text), r"^-?\d(\.\d+)?e\+\d{1,3}$")
    numbers = list(map(Decimal, plain(text).filter(found).to_pylist()))
    for at, number in zip(pc.indices_nonzero(found).to_pylist(), numbers, strict=True):
        if abs(number) >= _ROUNDED_FROM and int(number.as_tuple().exponent) > 0:
            raise cells.error(name, int(owners[at]), "an id with all its digits")
    return pc.replace_with_mask(text, found, pa.array([f"{n:f}" for n in numbers], pa.string()))
