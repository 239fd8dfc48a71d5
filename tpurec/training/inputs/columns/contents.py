"""Tells from a sample of a column's cells what they hold: times, lists, numbers or text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns import numbers
from tpurec.training.inputs.columns.categories import EXACT_BELOW, rounded
from tpurec.training.inputs.columns.numbers import BETWEEN_ITEMS, NO_NUMBER, NUMBER, TRUTHS
from tpurec.training.inputs.files.sources import is_list, plain
from tpurec.training.inputs.files.spans import bytes_of

_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"(19|20)\d\d"
_DD, _MM = r"(0[1-9]|[12]\d|3[01])", r"(0[1-9]|1[0-2])"
_NAMED_MONTH = r"(jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])\pL*\.?"
_CLOCK = r"[012]?\d:[0-5]\d(:[0-6]\d([.,]\d+)?)?( ?[ap]\.?m\.?)?( ?[a-z]{1,5})?( ?[-+][\d:]{2,5})?"
_DATES = (
    rf"{_YEAR}([-/.]|\. ){_MONTH}([-/.]|\. ){_DAY}\.?",
    rf"{_YEAR}\pL ?{_MONTH}\pL ?{_DAY}\pL",
    rf"{_DAY}([-/.]|\. ){_DAY}([-/.]|\. ){_YEAR}\.?",
    rf"({_DAY}/{_DAY}/|{_DD}[-.]{_DD}[-.])\d\d",  # 1.2.10 is rather a version
    rf"{_DAY}(st|nd|rd|th|\.)?[-/ ]?{_NAMED_MONTH},?[-/ ]?(\d\d|{_YEAR})",
    rf"{_NAMED_MONTH}[- ]+{_DAY}(st|nd|rd|th)?,?( {_CLOCK})?[- ]{_YEAR}",
    rf"{_YEAR}[- ]{_NAMED_MONTH}[- ]{_DAY}",
    rf"{_YEAR}{_MM}{_DD}[t_ -]\d{{4,6}}z?",
)
_TIME = rf"^((\pL+\.?,? )?({'|'.join(_DATES)})((,? +|t|:| at ){_CLOCK})?)$"
_TIME_IN_DIGITS = rf"^{_YEAR}{_MM}{_DD}(([01]\d|2[0-3])([0-5]\d){{0,2}})?(\.0+)?$"
_EPOCH_SECONDS = 8e8, 2.2e9
"""From 1995 to 2039."""

_GROUPED = r"\d{1,3}([.,' \x{a0}\x{202f}]\d{2,3})*[.,' \x{a0}\x{202f}]\d{3}"
_LIKE_A_NUMBER = (
    rf"^[-+(\x{{2212}}$€£]?((\d+|{_GROUPED})([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?[ \x{{a0}}]?[-)%]?$"
)
_ADDRESS = r"^\d{1,3}(\.\d{1,3}){3}$"
_ITEM = rf"({NUMBER}|nan|none|null|\.\.\.)"
_NUMBERS = rf"^[\[({{]?\s*({_ITEM}({BETWEEN_ITEMS}{_ITEM})*)?[\s,]*[\])}}]?$"


@dataclass(frozen=True)
class Contents:
    """A column's first cells. Lists and times keep their type, and all else is text.

    `parts` are the same as their files have them.
    """

    cells: pa.Array
    parts: Sequence[pa.Array] = ()

    @property
    def rounded(self) -> float:
        """The share of the cells that have lost digits as floats, if they are ids."""
        return float(np.concatenate(list(map(rounded, self.parts))).mean())

    def has_any(self, marks: str) -> bool:
        """Far quicker than a regular expression, which most columns are spared by it."""
        return bool(self._counts[list(marks.encode())].any())

    @cached_property
    def _counts(self) -> np.ndarray:
        is_text = pa.types.is_string(self.cells.type) and len(self.cells)
        return np.bincount(bytes_of(self.cells)[1] if is_text else np.empty(0, int), minlength=256)

    @cached_property
    def text(self) -> pa.Array:
        """The cells that are not missing, in lower case."""
        if not pa.types.is_string(self.cells.type):
            return pa.array([], pa.string())
        text = plain(self.cells)
        return text.filter(pc.invert(pc.is_in(text, pa.array(NO_NUMBER))))

    def share(self, pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(self.text, pattern)).as_py() or 0.0

    @cached_property
    def distinct(self) -> int:
        return len(pc.unique(self.text))

    @cached_property
    def _values(self) -> np.ndarray:
        is_number = pc.match_substring_regex(self.text, f"^{NUMBER}$")
        return self.text.filter(is_number).cast(pa.float64()).to_numpy()

    @property
    def is_time(self) -> bool:
        return pa.types.is_temporal(self.cells.type) or self.share(_TIME) > 0.9

    @property
    def is_time_in_digits(self) -> bool:
        """20240301, or seconds since 1970 or their thousandths, which rise down the file."""
        if self.share(_TIME_IN_DIGITS) == 1:
            return True
        values, (first, last) = self._values, _EPOCH_SECONDS
        if len(values) < 20 or self.distinct < 0.9 * len(values) or (np.diff(values) < 0).any():
            return False
        return any(first <= values[0] / 1000**n <= values[-1] / 1000**n <= last for n in range(4))

    @property
    def is_numeric(self) -> bool:
        """A few bad cells must not turn numbers into categories: they are reported when read."""
        is_like = self.share(f"{_LIKE_A_NUMBER}|^({'|'.join(TRUTHS)})$") > 0.6
        return is_like and self.share(_ADDRESS) < 0.9

    @property
    def has_fractions(self) -> bool:
        return self.share(r"^-?\d*\.\d*[1-9]\d*$") >= 0.1

    @property
    def is_whole(self) -> bool:
        """Whole numbers, unless they say yes or no. One value alone may begin a sorted file."""
        is_flag = np.isin(self._values, (0, 1)).all() and len(pc.unique(self.cells)) > 1
        return bool(len(self._values) and (self._values % 1 == 0).all() and not is_flag)

    @property
    def is_spelled_as_ids(self) -> bool:
        """Whole numbers that are padded with zeros, or too long to count anything."""
        is_long = (np.abs(self._values) >= EXACT_BELOW).mean() > 0.5
        return bool(is_long or self.share(r"^0\d{2,}$") > 0.05)

    @property
    def counts_up(self) -> bool:
        is_plain = len(self.text) >= 20 and self.share(r"^\d{1,15}(\.0*)?$") == 1
        return is_plain and bool((np.diff(self._values) == 1).all())

    @cached_property
    def separator(self) -> str | None:
        """What joins the items, if the cells are lists of categories."""
        if is_list(self.cells.type):
            return "|"
        if not self.has_any("|[^,; "):
            return None
        if self.share(r"(?s)\||^\[.*\]$"):
            return "|"
        if self.share(r"\w\^\w") and not self.has_fractions:
            return "^"
        is_no_number = self.share(r"^(\d+[, ]){5}|,\d+,(\d\d?|\d{4,})$") > 0.01
        return self.between_ids if is_no_number or self.share(_LIKE_A_NUMBER) < 0.9 else None

    @cached_property
    def between_ids(self) -> str | None:
        """A mark that joins whole numbers, and not as it would thousands or a decimal 0."""
        for mark in filter(self.has_any, ",; "):
            in_one_number = rf"^(\d+(,0+)?|\d{{1,3}}({mark}\d{{3}}){{1,4}})$"
            is_ids = self.share(mark) and self.share(rf"^\d+({mark} ?\d+)*$") > 0.9
            if is_ids and self.share(in_one_number) < 0.99:
                return mark
        return None

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the cells that are not empty, taken as lists of numbers."""
        lists = numbers.as_lists(self.cells if is_list(self.cells.type) else self.text)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        return lengths[lengths > 0]

    @property
    def length(self) -> int:
        """The commonest of `lengths`."""
        return int(np.bincount(self.lengths, minlength=1).argmax())

    @property
    def holds_lists_of_floats(self) -> bool:
        if is_list(kind := self.cells.type):
            return pa.types.is_floating(kind.value_type) or pa.types.is_decimal(kind.value_type)
        if not self.has_any(".-") or not self.has_any("[({,;|^ \t\n"):
            return False
        has_points = 2 * self.share(r"\.|e-") > self.share(r"\d")
        return not self.is_numeric and self.share(_NUMBERS) > 0.9 and has_points

    @property
    def items_may_be_ids(self) -> bool:
        """Whether they are whole, and not 0 and 1 alone."""
        values, _ = numbers.as_numbers(numbers.as_lists(self.cells).flatten())
        values = values[np.isfinite(values)]
        return bool((values % 1 == 0).all() and not np.isin(values, (0, 1)).all())
