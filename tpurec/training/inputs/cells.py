"""Columns as Arrow has read them, with what it takes to point at a cell."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from tpurec.training.inputs.sources import Source


@dataclass(frozen=True)
class Cells:
    """Some rows of some columns, by the columns' places. `numbers` are the rows' in messages."""

    source: "Source"
    columns: dict[int, Any]
    numbers: np.ndarray

    def __getitem__(self, name: str) -> Any:
        return self.columns[self.source.place(name)]

    def where(self, row: int) -> str:
        return f"{self.source.name}, {'line' if self.is_text else 'row'} {self.numbers[row]}"

    @property
    def is_text(self) -> bool:
        return self.source.is_text

    def flat(self, name: str, expected: str) -> Any:
        """A column that must not hold lists."""
        if pa.types.is_nested(self[name].type):
            raise self.error(name, 0, expected)
        return self[name]

    def error(self, name: str, row: int, expected: str, advice: str = "") -> ValueError:
        value, place = self[name][row].as_py(), self.source.place(name)
        found = "nothing" if value is None else repr(str(value)[:40])
        return ValueError(
            f"{self.where(row)}, column {place + 1}: expected {expected}, but found {found} "
            f"under {self.source.titles[place] or name}. {advice}".rstrip()
        )


def is_list(kind: Any) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def as_text(column: Any) -> Any:
    """What the values would be in a text file."""
    if pa.types.is_string(column.type):
        return column
    if pa.types.is_floating(column.type):
        wide = column.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        whole = pc.if_else(is_whole, wide, None).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.coalesce(whole, pc.if_else(pc.is_nan(wide), None, column.cast(pa.string())))
    if not isinstance(column.type, pa.BaseExtensionType):  # such as UUIDs
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.string())
    return pa.array(list(map(_spelled, column.to_pylist())), pa.string())


def _spelled(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return None if cell is None else str(cell)


def plain(text: Any) -> Any:
    return pc.utf8_lower(pc.utf8_trim(text.fill_null(""), '" \t'))
