"""Reads the cells that hold ids and other categories, singly or in lists, as their keys."""

import itertools
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.columns.keys import MISSING, NOT_HEXADECIMAL, keys_of
from tpurec.training.inputs.columns.numbers import may_be_thousands
from tpurec.training.inputs.columns.roles import Columns, Sparse
from tpurec.training.inputs.files.sources import BadCell, Cells, as_text, is_list, plain
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.inputs.rows import as_bags

EXACT_BELOW = 2**53
"""From here on a float64 stands for several whole numbers."""

_ROUNDED_FROM = 10**11
"""Spreadsheets write numbers of 12 digits or more as 1.23E+11, and lose the rest."""

_AS_A_FLOAT = r"^-?(\d(\.\d+)?e\+\d{1,3}|\d\.\d+e\d{2,3}|\d{16,}[.,]0+)$"
_WHOLE = "an id with all its digits"
_SAVE_AS_IDS = "It has been through a float. Save ids as integers or text."
_SAVE_WHOLE = f"{_SAVE_AS_IDS[:-1]}, or name it in --dense."
_NINE, _POINT, _COMMA, _UPPER_E, _E = b"9.,Ee"

_ErrorAt = Callable[..., BadCell]
"""It takes a value's place, what was expected there, and perhaps advice."""


def single_keys(cells: Cells, columns: Sequence[Sparse], among: Columns) -> np.ndarray:
    """[columns, rows]. One that is also dense may have been rounded."""
    quantities = {column.name for column in among.dense}
    groups = itertools.groupby(columns, lambda own: (own.spelling, own.name not in quantities))
    keys = [
        _joined_keys(cells, [member.name for member in group], *kind, among.refuses_floats)
        for kind, group in groups
    ]
    joined = keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.int64), *keys])
    return joined.reshape(len(columns), len(cells.numbers))


def _joined_keys(
    cells: Cells, names: list[str], spelling: str, is_id: bool, refuses_floats: bool
) -> np.ndarray:
    """Neighbours of one kind share a call."""
    rows = len(cells.numbers)
    for name in names if is_id and refuses_floats and not cells.source.is_text else ():
        if (is_rounded := _rounded_floats(cells[name])).any():
            raise cells.error(name, int(is_rounded.argmax()), _WHOLE, _SAVE_WHOLE)

    def error_at(at: int, *words: str) -> BadCell:
        return cells.error(names[at // rows], at % rows, *words)

    return _keys(cells.spans(names), spelling, is_id, refuses_floats, error_at)


def exact_ids(cells: Cells, name: str) -> pa.Array:
    """The ids as text, in their own letter case. 12.0 and 1.2e+01 are 12, and a null is empty."""
    column = cells.flat(name, "a single id")
    column = column.cast(pa.string()) if pa.types.is_large_string(column.type) else column
    if (is_rounded := rounded(column)).any():
        raise cells.error(name, int(is_rounded.argmax()), _WHOLE, _SAVE_AS_IDS)
    text = _id_text(column).fill_null("")
    if not Spans.of(text).hold(*b'".'):
        return pc.utf8_trim_whitespace(text)
    # The quotes that follow a separator and a space are still there.
    text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r'^ +"(.*)" *$', r"\1"))
    whole = pc.replace_substring_regex(_without_exponents(text), r"^(-?\d+)\.0+$", r"\1")
    if pa.types.is_decimal(column.type):
        return whole
    return pc.if_else(may_be_thousands(text), text, whole)  # 1.000 must not become the id 1


def _id_text(column: pa.Array) -> pa.Array:
    """Bytes that are no text, such as digests, become hexadecimal digits."""
    if pa.types.is_fixed_size_binary(column.type):
        return pa.array([cell and cell.hex() for cell in column.to_pylist()], pa.string())
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array(list(map(_decoded, column.fill_null(b"").to_pylist())), pa.string())
    return as_text(column)


def _decoded(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()


def bag_keys(cells: Cells, column: Sparse, among: Columns) -> pa.LargeListArray:
    lists = cells[column.name]
    if not is_list(lists.type) or pa.types.is_nested(lists.type.value_type):
        lists = split_lists(as_text(cells.flat(column.name, "a list of values")), column.separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())

    def error_at(at: int, *words: str) -> BadCell:
        return cells.error(column.name, int(owners[at]), *words)

    values = lists.flatten()
    if among.refuses_floats and (is_rounded := _rounded_floats(values)).any():
        raise error_at(int(is_rounded.argmax()), _WHOLE, _SAVE_WHOLE)
    keys = _keys(Spans.of(as_text(values)), column.spelling, True, among.refuses_floats, error_at)
    present = keys != MISSING
    return as_bags(np.bincount(owners[present], minlength=len(lists)), keys[present])


def split_lists(text: pa.Array, separator: str | None) -> pa.Array:
    """Cells such as `a|b`, or lists as Python, NumPy and JSON write them."""
    in_brackets = pc.match_substring_regex(text, r"(?s)^\s*\[.*\]\s*$")
    lists = pc.split_pattern(text, separator)
    if not pc.any(in_brackets).as_py():
        return lists
    inner, mark = pc.utf8_trim(text, "[]'\" \n"), "\x1f"
    quoted = pc.replace_substring_regex(inner, r"""['"][,\s]+['"]""", mark)
    bare = pc.replace_substring_regex(inner, r"[,\s]+", mark)
    listed = pc.if_else(pc.match_substring_regex(text, r"""^\s*\[\s*['"]"""), quoted, bare)
    return pc.if_else(in_brackets, pc.split_pattern(listed, mark), lists)


def _keys(
    text: Spans, spelling: str, is_id: bool, refuses_floats: bool, error_at: _ErrorAt
) -> np.ndarray:
    if spelling == "loose" and text.hold(*b"+.") and _may_hold_floats(*text):
        cells = text.to_arrow()
        if is_id and (is_rounded := _rounded_text(cells, refuses_floats)).any():
            raise error_at(int(is_rounded.argmax()), _WHOLE, _SAVE_WHOLE)
        text = Spans.of(_without_exponents(cells))
    keys = keys_of(text, spelling)
    if spelling == "hexadecimal" and keys.min(initial=0) == NOT_HEXADECIMAL:
        raise error_at(int(np.argmax(keys == NOT_HEXADECIMAL)), "up to 8 hexadecimal digits")
    return keys


def rounded(column: pa.Array) -> np.ndarray:
    """Which values, if they are ids, have lost digits as floats."""
    return (
        _rounded_text(column, True) if pa.types.is_string(column.type) else _rounded_floats(column)
    )


def _rounded_floats(column: pa.Array) -> np.ndarray:
    if not pa.types.is_floating(column.type):
        return np.zeros(len(column), bool)
    values = column.to_numpy(zero_copy_only=False)
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)


def _rounded_text(text: pa.Array, in_any_form: bool) -> np.ndarray:
    def is_rounded(cell: str) -> bool:
        number = Decimal(cell.replace(",", ".")).copy_abs()  # abs() may overflow
        is_cut = "+" in cell and int(Decimal(cell).as_tuple().exponent) > 0
        return number >= _ROUNDED_FROM if is_cut else in_any_form and number >= EXACT_BELOW

    found = pc.match_substring_regex(text := plain(text), _AS_A_FLOAT)
    answers = np.zeros(len(text), bool)
    answers[pc.indices_nonzero(found)] = list(map(is_rounded, text.filter(found).to_pylist()))
    return answers


def _without_exponents(text: pa.Array) -> pa.Array:
    """1e+05 is the id 100000."""
    found = pc.match_substring_regex(plain(text), r"^-?\d(\.\d+)?e\+\d{1,3}$")
    numbers = map(Decimal, plain(text).filter(found).to_pylist())
    return pc.replace_with_mask(text, found, pa.array([f"{n:f}" for n in numbers], pa.string()))


@cached_njit()
def _may_hold_floats(data: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether any string has no letter but an exponent's, or only a point after many digits."""
    for n in range(len(bounds)):
        is_float = False
        for at in range(bounds[n, 0], bounds[n, 1]):
            if data[at] in (_E, _UPPER_E):
                is_float = True
            elif data[at] in (_POINT, _COMMA):
                is_float |= at - bounds[n, 0] >= 16
            elif _NINE < data[at] < 128:
                is_float = False
                break
        if is_float:
            return True
    return False
