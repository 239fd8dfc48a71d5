"""Turns cells into numbers, and categorical cells into keys, or says which cell is bad."""

import contextlib
import itertools
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.digits import read_integers
from tpurec.training.inputs.columns.keys import MISSING, NOT_HEXADECIMAL, keys_of
from tpurec.training.inputs.columns.roles import COMPARISONS, Columns, Label, Sparse
from tpurec.training.inputs.files.sources import Cells, as_text, is_list, plain
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.inputs.rows import Rows, as_bags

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
    names = [column.name for column in columns.dense]
    if (dense := _whole_numbers(cells, names)) is None:
        dense = _dense(cells, names)
        if not columns.decimals:
            _check_points(cells, names, dense)
    ids = _single_keys(cells, [sparse for sparse in columns.sparse if not sparse.separator])
    bags = tuple(_bag_keys(cells, sparse) for sparse in columns.sparse if sparse.separator)
    return Rows(labels, weights, dense.reshape(len(names), rows).T, ids.T, bags)


def shows_decimals(text: pa.Array) -> bool:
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


def _whole_numbers(cells: Cells, names: list[str]) -> np.ndarray | None:
    """The cells of a text file, if all are integers or empty, as counts and labels mostly are."""
    return read_integers(*cells.spans(names)) if cells.source.is_text else None


def _numbers(cells: Cells, name: str, expected: str) -> np.ndarray:
    if (whole := _whole_numbers(cells, [name])) is not None:
        return whole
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
    if not cells.source.is_text or not (np.abs(dense - np.rint(dense)) > 0).any():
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


def _single_keys(cells: Cells, columns: list[Sparse]) -> np.ndarray:
    """[columns, rows]. Neighbours of one spelling share a call."""
    groups = itertools.groupby(columns, lambda column: column.spelling)
    keys = [_joined_keys(cells, [member.name for member in group], kind) for kind, group in groups]
    joined = keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.int64), *keys])
    return joined.reshape(len(columns), len(cells.numbers))


def _joined_keys(cells: Cells, names: list[str], spelling: str) -> np.ndarray:
    text, rows = cells.spans(names), len(cells.numbers)
    return _keys(
        text, spelling, lambda at, wanted: cells.error(names[at // rows], at % rows, wanted)
    )


def _bag_keys(cells: Cells, column: Sparse) -> pa.LargeListArray:
    lists = cells[column.name]
    if not is_list(lists.type) or pa.types.is_nested(lists.type.value_type):
        lists = _split(as_text(cells.flat(column.name, "a list of values")), column.separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    keys = _keys(
        Spans.of(as_text(lists.flatten())),
        column.spelling,
        lambda at, expected: cells.error(column.name, int(owners[at]), expected),
    )
    present = keys != MISSING
    return as_bags(np.bincount(owners[present], minlength=len(lists)), keys[present])


def _split(text: pa.Array, separator: str | None) -> pa.Array:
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


def _keys(text: Spans, spelling: str, error_at: Callable[[int, str], ValueError]) -> np.ndarray:
    """`error_at` takes a value's place, and what was expected there."""
    if spelling == "loose" and text.hold(*b"++"):
        text = Spans.of(_without_exponents(text.to_arrow(), error_at))
    keys = keys_of(text, spelling)
    if spelling == "hexadecimal" and keys.min(initial=0) == NOT_HEXADECIMAL:
        raise error_at(int(np.argmax(keys == NOT_HEXADECIMAL)), "up to 8 hexadecimal digits")
    return keys


def _without_exponents(text: pa.Array, error_at: Callable[[int, str], ValueError]) -> pa.Array:
    """1e+05 is the id 100000."""
    found = pc.match_substring_regex(plain(text), r"^-?\d(\.\d+)?e\+\d{1,3}$")
    numbers = list(map(Decimal, plain(text).filter(found).to_pylist()))
    for at, number in zip(pc.indices_nonzero(found).to_pylist(), numbers, strict=True):
        if abs(number) >= _ROUNDED_FROM and int(number.as_tuple().exponent) > 0:
            raise error_at(at, "an id with all its digits")
    return pc.replace_with_mask(text, found, pa.array([f"{n:f}" for n in numbers], pa.string()))
