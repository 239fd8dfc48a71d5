"""What each column is for."""

import operator
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpurec.training.inputs.names import column_name

TRANSFORMS = ("log", "standard", "none")
POOLINGS = ("sum", "mean")
COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
MIN_COUNT = 5


@dataclass(frozen=True)
class Label:
    """A column of 0 and 1, or of numbers that are compared with `threshold`."""

    name: str
    comparison: str | None = None
    threshold: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Label":
        """From `clicked`, or `rating >= 4`."""
        match = re.fullmatch(rf"(.+?)\s*({'|'.join(COMPARISONS)})\s*(-?\d*\.?\d+)\s*", text)
        if match is None:
            return cls(column_name(text))
        return cls(column_name(match[1]), match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.name} {self.comparison} {self.threshold:g}" if self.comparison else self.name


@dataclass(frozen=True)
class Dense:
    """A column of numbers."""

    name: str
    transform: str = "log"

    def __str__(self) -> str:
        return self.name if self.transform == "log" else f"{self.name} ({self.transform})"


@dataclass(frozen=True)
class Sparse:
    """A categorical column.

    With a `separator` a cell is a list. With `buckets` values are hashed, not counted.
    """

    name: str
    separator: str | None = None
    spelling: str = "loose"
    buckets: int | None = None
    min_count: int = MIN_COUNT
    pooling: str = "sum"

    def __str__(self) -> str:
        notes = ["list"] * bool(self.separator) + ["hashed"] * bool(self.buckets)
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass(frozen=True)
class Columns:
    """The roles of all columns of the data. Lists come last in `sparse`.

    Args:
        decimals: whether the point in 4.382 is known to be a decimal one.
        width: the number of columns, if they have no names but their places.
        ignored: the reason for each column that is not read.
    """

    label: Label | None
    weight: str | None
    dense: tuple[Dense, ...]
    sparse: tuple[Sparse, ...]
    decimals: bool = False
    width: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Columns":
        parts: dict[str, Any] = {
            "label": Label(**saved["label"]),
            "dense": tuple(Dense(**column) for column in saved["dense"]),
            "sparse": tuple(Sparse(**column) for column in saved["sparse"]),
        }
        return cls(**saved | parts)

    @property
    def names(self) -> list[str]:
        used: list[Label | Dense | Sparse | None] = [self.label, *self.dense, *self.sparse]
        return [column.name for column in used if column] + ([self.weight] if self.weight else [])

    def __str__(self) -> str:
        roles: dict[str, Sequence[object]] = {
            "label": [self.label],
            "weight": [self.weight] * bool(self.weight),
            "dense": self.dense or ["none"],
            "sparse": self.sparse or ["none"],
            "ignored": [f"{name} ({reason})" for name, reason in self.ignored.items()],
        }
        wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 11)
        listed = {role: ", ".join(map(str, members)) for role, members in roles.items() if members}
        lines = (wrapper.fill(f"  {role:<9}{text}") for role, text in listed.items())
        return "\n".join(["Columns:", *lines])
