"""Reads the cells that hold numbers: labels, weights, dense values and lists of those."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.digits import read_integers
from tpurec.training.inputs.columns.roles import COMPARISONS, Dense, Label
from tpurec.training.inputs.files.sources import Cells, as_text, is_list, plain

NO_NUMBER = ["", "na", "n/a", "#n/a", "nan", "-nan", "+nan", "null", "none", "\\n"]
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
BETWEEN_ITEMS = r"[\s,;|^]+"

_A_NUMBER = "a plain number such as -1 or 4300.5"
_NAME_AS_SPARSE = "If the column holds categories, name it in --sparse."
_MAY_BE_THOUSANDS = r'^[ "]*-?[1-9]\d{{0,2}}[{}]\d{{3}}[ "]*$'
_IN_THOUSANDS = r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"
_WITH_A_COMMA = r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?"
_WITH_COMMAS = rf'^[ "]*({_IN_THOUSANDS}|{_WITH_A_COMMA}([ |^]{_WITH_A_COMMA})*)[ "]*$'


def labels(cells: Cells, label: Label) -> np.ndarray:
    expected = _A_NUMBER if label.comparison else f"a label, {label.negative} or 1"
    values = _numbers(cells, label.name, expected)
    _refuse(np.isnan(values), cells, label.name, expected)
    if label.comparison:
        return COMPARISONS[label.comparison](values, np.float32(label.threshold)).astype(np.float32)
    advice = f'To compare it with a number, write --label "{label.name}>=4" or the like.'
    _refuse((values != label.negative) & (values != 1), cells, label.name, expected, advice)
    return np.maximum(values, 0) if label.negative else values


def weights(cells: Cells, name: str) -> np.ndarray:
    expected = "a weight, 0 or more"
    values = _numbers(cells, name, expected)
    _refuse(~(values >= 0), cells, name, expected)
    return values


def dense(cells: Cells, columns: Sequence[Dense], advice: str = _NAME_AS_SPARSE) -> np.ndarray:
    """[numbers, rows], with NaN for a missing one."""
    names = [column.name for column in columns if not column.length]
    if (single := _whole_numbers(cells, names)) is None:
        single = _single_numbers(cells, names, advice)
    single = single.reshape(len(names), len(cells.numbers))
    lists = [_lists(cells, column.name, column.length).T for column in columns if column.length]
    return np.concatenate([single, *lists]) if lists else single


def _single_numbers(cells: Cells, names: list[str], advice: str) -> np.ndarray:
    """One call for all columns is the quick way, if all are clean and alike."""
    with contextlib.suppress(pa.ArrowException):
        joined = pa.concat_arrays([cells[name] for name in names]).cast(pa.float32(), safe=False)
        if not np.isinf(values := joined.to_numpy(zero_copy_only=False)).any():
            return values
    columns = [_numbers(cells, name, f"{_A_NUMBER}, or nothing", advice) for name in names]
    return np.array(columns, np.float32)


def _whole_numbers(cells: Cells, names: list[str]) -> np.ndarray | None:
    """The cells of a text file, if all are integers or empty, as counts and labels mostly are."""
    return read_integers(*cells.spans(names)) if cells.source.is_text and names else None


def _numbers(cells: Cells, name: str, expected: str, advice: str = "") -> np.ndarray:
    if (whole := _whole_numbers(cells, [name])) is not None:
        return whole
    values, is_bad = as_numbers(cells.flat(name, expected))
    if is_bad.any():
        cell = str(cells[name][int(is_bad.argmax())])
        if re.search(r"\d(,|['\s]\d{3})", cell):
            advice = "Save numbers with a decimal point, and without thousands separators."
        if "," in cell and cells.source.separator == ";":
            advice += " If its comma is a decimal one, set `decimals: true` in a --columns file."
        _refuse(is_bad, cells, name, expected, advice)
    return values


def as_numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where they are missing, and which cells hold no finite number."""
    try:
        parsed = column.cast(pa.float32(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = plain(as_text(column))
        words = pa.array([*[None] * len(NO_NUMBER), *TRUTHS.values()], pa.string())
        known = pc.index_in(text, pa.array([*NO_NUMBER, *TRUTHS]))
        text = pc.if_else(known.is_null(), text, words.take(known))
        is_number = pc.match_substring_regex(text, f"^{NUMBER}$")
        parsed = pc.if_else(is_number, text, "inf").cast(pa.float32())
    values = parsed.to_numpy(zero_copy_only=False)
    return values, np.isinf(values)


def as_lists(column: pa.Array) -> pa.Array:
    """Arrow's lists as they are, or text such as `[0.5, 2]` or `0.5 2` cut into its items."""
    if is_list(column.type):
        return column
    text = pc.utf8_trim(plain(as_text(column)), "[](){} \r\n")
    text = pc.if_else(pc.is_in(text, pa.array(NO_NUMBER)), None, text)
    for mark in ",;|^":  # far quicker than splitting by a regular expression
        text = pc.replace_substring(text, mark, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))


def _lists(cells: Cells, name: str, length: int) -> np.ndarray:
    """[rows, length]"""
    expected, column = f"a list of {length} numbers, or nothing", cells[name]
    is_flat = is_list(column.type) and not pa.types.is_nested(column.type.value_type)
    lists = as_lists(column if is_flat else cells.flat(name, expected))
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    _refuse((lengths != length) & (lengths != 0), cells, name, expected, "Pad it, or leave it out.")
    items, is_bad = as_numbers(lists.flatten())
    if is_bad.any():
        raise cells.error(name, int(np.flatnonzero(lengths)[is_bad.argmax() // length]), expected)
    values = np.full((len(lists), length), np.nan, np.float32)
    values[lengths != 0] = items.reshape(-1, length)
    return values


def _refuse(is_bad: np.ndarray, cells: Cells, name: str, expected: str, advice: str = "") -> None:
    if is_bad.any():
        raise cells.error(name, int(is_bad.argmax()), expected, advice)


def may_be_thousands(text: pa.Array, mark: str = ".") -> pa.Array:
    """Which cells are like 4.382."""
    return pc.match_substring_regex(text, _MAY_BE_THOUSANDS.format(mark))


def shows_decimals(text: pa.Array, mark: str = ".") -> bool:
    """Whether any cell has `mark` where it cannot be a thousands separator."""
    has_mark = pc.match_substring(text, mark)
    if not pc.any(has_mark).as_py():
        return False
    return bool(pc.any(pc.and_not(has_mark, may_be_thousands(text, mark))).as_py())


def decimal_marks(columns: Iterable[pa.Array]) -> set[str]:
    """Those of the point and the comma that some number of text between semicolons shows."""
    marks = set()
    for column in columns:
        if any(pc.any(pc.match_substring(column, mark)).as_py() for mark in ".,"):
            fits = pc.match_substring_regex(column, _WITH_COMMAS)
            marks |= {","} if shows_decimals(column.filter(fits), ",") else set()
            marks |= {"."} if shows_decimals(column.filter(pc.invert(fits))) else set()
    return marks


def with_points(columns: Mapping[str, pa.Array], expects_commas: bool) -> dict[str, pa.Array]:
    """The columns that have decimal commas, with 1.234,5 as 1234.5.

    A column's own numbers decide, or else the other columns', or else what is expected. Where both
    marks show, nothing changes, so that the commas are refused.
    """
    shown = {name: decimal_marks([text]) for name, text in columns.items()}
    usual = set().union(*shown.values()) or {"," if expects_commas else "."}
    return {
        name: pc.if_else(
            pc.match_substring_regex(text, _WITH_COMMAS),
            pc.replace_substring(pc.replace_substring(text, ".", ""), ",", "."),
            text,
        )
        for name, text in columns.items()
        if (shown[name] or usual) == {","}
    }


def with_point(cell: str) -> str | None:
    """As `with_points` where commas are expected, for a lone cell. `None` if it is like 1.234."""
    if re.search(_MAY_BE_THOUSANDS.format("."), cell):
        return None
    return cell.replace(".", "").replace(",", ".") if re.search(_WITH_COMMAS, cell) else cell


def check_points(cells: Cells, columns: Sequence[Dense], values: np.ndarray) -> None:
    """Refuse 4.382 if no other number shows that a point is a decimal one."""
    if not cells.source.is_text or not (np.abs(values - np.rint(values)) > 0).any():
        return
    if any(shows_decimals(cells[column.name]) for column in columns):
        return
    errors = []
    for name in (column.name for column in columns):
        if (row := pc.index(may_be_thousands(cells[name]), True).as_py()) >= 0:
            errors.append((row, name))
    if errors:
        row, name = min(errors)
        raise ValueError(
            f"{cells.where(row)}: the point in {cells[name][row].as_py()} may mark decimals or "
            "thousands. Save the file without thousands separators, or with four decimals, or "
            "train with `decimals: true` in a --columns file."
        )
