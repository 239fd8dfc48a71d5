"""Turns cells into numbers and keys, or says which cell is bad."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.categories import bag_keys, single_keys
from tpurec.training.inputs.columns.roles import COMPARISONS, Columns, Label
from tpurec.training.inputs.files.sources import Cells, as_text, plain
from tpurec.training.inputs.rows import Rows

NO_NUMBER = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"

_GROUPED = r'^[ "]*-?[1-9]\d{0,2}\.\d{3}[ "]*$'
_A_NUMBER = "a plain number such as -1 or 4300.5"


def parse(cells: Cells, columns: Columns) -> Rows:
    """Dense values are NaN where missing, and ids are keys. Without a label, labels are 0."""
    rows = len(cells.numbers)
    labels = _labels(cells, columns.label) if columns.label else np.zeros(rows, np.float32)
    weights = _weights(cells, columns.weight) if columns.weight else np.ones(rows, np.float32)
    dense = _dense(cells, [column.name for column in columns.dense])
    if not columns.decimals:
        _check_points(cells, [column.name for column in columns.dense], dense)
    ids = single_keys(cells, [own for own in columns.sparse if not own.separator])
    bags = tuple(bag_keys(cells, own) for own in columns.sparse if own.separator)
    return Rows(labels, weights, dense.T, ids.T, bags)


def shows_decimals(text: Any) -> bool:
    has_point = pc.match_substring(text, ".")
    return bool(pc.any(pc.and_not(has_point, pc.match_substring_regex(text, _GROUPED))).as_py())


def _dense(cells: Cells, names: list[str]) -> np.ndarray:
    """[columns, rows]. One call for all columns is the quick way, if all are clean and alike."""
    with contextlib.suppress(pa.ArrowException):
        joined = pa.concat_arrays([cells[name] for name in names]).cast(pa.float32(), safe=False)
        if not np.isinf(values := joined.to_numpy(zero_copy_only=False)).any():
            return values.reshape(len(names), -1)
    columns = [_numbers(cells, name, f"{_A_NUMBER}, or nothing") for name in names]
    return np.array(columns, np.float32).reshape(len(names), len(cells.numbers))


def _numbers(cells: Cells, name: str, expected: str) -> np.ndarray:
    column = cells.flat(name, expected)
    try:
        numbers = column.cast(pa.float32(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = plain(as_text(column))
        words = pa.array([*[None] * len(NO_NUMBER), *TRUTHS.values()], pa.string())
        known = pc.index_in(text, pa.array([*NO_NUMBER, *TRUTHS]))
        text = pc.if_else(known.is_null(), text, words.take(known))
        if (bad := pc.index(pc.match_substring_regex(text, NUMBER), False).as_py()) >= 0:
            advice = "Save numbers with a decimal point, and without thousands separators."
            raise cells.error(name, bad, expected, advice * ("," in text[bad].as_py())) from None
        numbers = text.cast(pa.float32())
    values = numbers.to_numpy(zero_copy_only=False)
    _refuse(np.isinf(values), cells, name, expected)
    return values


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
    if not cells.is_text or not (np.abs(dense - np.rint(dense)) > 0).any():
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
