"""What each column is for."""

import operator
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
DROPOUT = 0.01


@dataclass(frozen=True)
class Label:
    """A column of `negative` and 1, or of numbers that are compared with `threshold`.

    `title` is the label as the user wrote it, and names its metrics and predictions.
    """

    name: str
    comparison: str | None = None
    threshold: float = 0.0
    negative: int = field(default=0, compare=False)
    title: str = field(default="", compare=False)

    @classmethod
    def parse(cls, text: str) -> "Label":
        """From `clicked`, or `rating >= 4`."""
        match = re.fullmatch(rf"(.+?)\s*({'|'.join(COMPARISONS)})\s*(-?\d*\.?\d+)\s*", text)
        if match is None:
            return cls(column_name(text), title=text.strip())
        return cls(column_name(match[1]), match[2], float(match[3]), title=text.strip())

    def __str__(self) -> str:
        return f"{self.name} {self.comparison} {self.threshold:g}" if self.comparison else self.name


@dataclass(frozen=True)
class Dense:
    """A column of numbers or, with a `length`, of lists of so many numbers."""

    name: str
    transform: str = "log"
    length: int | None = None

    def __str__(self) -> str:
        notes = [f"list of {self.length}"] * bool(self.length)
        notes += [self.transform] * (self.transform != "log")
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass(frozen=True)
class Sparse:
    """A categorical column.

    With a `separator` a cell is a list. With `buckets` values are hashed, not counted. `dropout`
    is the share of its values that training passes off as never seen.
    """

    name: str
    separator: str | None = None
    spelling: str = "loose"
    buckets: int | None = None
    min_count: int = MIN_COUNT
    pooling: str = "sum"
    dropout: float = 0.0

    def __str__(self) -> str:
        notes = ["list"] * bool(self.separator) + ["hashed"] * bool(self.buckets)
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass(frozen=True)
class Columns:
    """The roles of all columns of the data. Lists come last in `dense` and in `sparse`.

    Whole numbers that may be ids or quantities are in both.

    Args:
        decimals: whether the point in 4.382 is known to be a decimal one.
        width: the number of columns, if they have no names but their places.
        ignored: the reason for each column that is not read.
        decimal_commas: whether the comma in 4,382 between semicolons is known to be a decimal one.
        optional: the features that count as empty in a file which lacks them.
        group: the column by which rows are grouped for their metrics.
        refuses_floats: false in runs of format 1, which may have trained on ids that floats had
            rounded. They refuse only what a spreadsheet has cut short.
    """

    label: Label | None
    weight: str | None
    dense: tuple[Dense, ...]
    sparse: tuple[Sparse, ...]
    decimals: bool = False
    width: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    other_labels: tuple[Label, ...] = ()
    decimal_commas: bool = False
    optional: tuple[str, ...] = ()
    group: str | None = None
    refuses_floats: bool = False

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Columns":
        parts: dict[str, Any] = {
            "label": Label(**saved["label"]),
            "dense": tuple(Dense(**column) for column in saved["dense"]),
            "sparse": tuple(Sparse(**column) for column in saved["sparse"]),
            "other_labels": tuple(Label(**label) for label in saved.get("other_labels", ())),
            "optional": tuple(saved.get("optional", ())),
        }
        return cls(**saved | parts)

    @classmethod
    def of_run(cls, run: dict[str, Any]) -> "Columns":
        """From a run.json, without decoding its vocabularies."""
        return cls.from_json(run["config"]["encoding"]["columns"])

    @property
    def labels(self) -> tuple[Label, ...]:
        return (self.label, *self.other_labels) if self.label else ()

    def with_labels(self, labels: Sequence[Label]) -> "Columns":
        return replace(self, label=labels[0] if labels else None, other_labels=tuple(labels[1:]))

    def outputs(self, name: str) -> list[str]:
        """What the labels' predictions are called."""
        return [name, *(f"{name}_{label.title}" for label in self.other_labels)]

    @property
    def dense_inputs(self) -> list[Dense]:
        """The column of each number of a row."""
        return [column for column in self.dense for _ in range(column.length or 1)]

    @property
    def names(self) -> list[str]:
        used: list[Label | Dense | Sparse] = [*self.labels, *self.dense, *self.sparse]
        names = [*(column.name for column in used), self.weight, self.group]
        return list(dict.fromkeys(filter(None, names)))

    def __str__(self) -> str:
        roles: dict[str, Sequence[object]] = {
            "label": self.labels,
            "weight": [self.weight] * bool(self.weight),
            "dense": self.dense or ["none"],
            "sparse": self.sparse or ["none"],
            "ignored": [f"{name} ({reason})" for name, reason in self.ignored.items()],
        }
        wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 11)
        listed = {role: ", ".join(map(str, members)) for role, members in roles.items() if members}
        lines = (wrapper.fill(f"  {role:<9}{text}") for role, text in listed.items())
        return "\n".join(["Columns:", *lines])
