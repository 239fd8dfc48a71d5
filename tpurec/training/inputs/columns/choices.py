"""What the user says about the columns, by flags or in a file."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tpurec.planners.files.documents import (
    as_bool,
    as_number,
    as_whole_number,
    field_name,
    read_structured,
)
from tpurec.training.inputs.columns.keys import SPELLINGS
from tpurec.training.inputs.columns.roles import POOLINGS, TRANSFORMS, Label
from tpurec.training.inputs.names import column_name

MAX_BUCKETS = 2**48

_WORDS = {"transform": TRANSFORMS, "spelling": SPELLINGS, "pooling": POOLINGS}
_OPTIONS = ("transform", "separator", "spelling", "buckets", "min_count", "pooling", "dropout")


@dataclass(frozen=True)
class Choices:
    """The user's choices of columns and of how they are read.

    What is `None` is inferred. `label` may be several. `options` has fields of `Dense` or `Sparse`,
    by column.
    """

    label: str | tuple[str, ...] | None = None
    weight: str | None = None
    dense: tuple[str, ...] | None = None
    sparse: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    transform: str | None = None
    hash_buckets: int | None = None
    min_count: int | None = None
    decimals: bool = False
    options: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def labels(self) -> list[Label]:
        texts = [self.label] if isinstance(self.label, str) else self.label or ()
        return [Label.parse(text) for text in texts if text]

    @property
    def named(self) -> list[str]:
        """The columns that have been given a role."""
        labels = dict.fromkeys(label.name for label in self.labels)
        roles = [*labels, self.weight, *(self.dense or ()), *(self.sparse or ()), *self.ignore]
        return [name for name in roles if name]


def read_choices(path: Path | None, **flags: object) -> Choices:
    """Those in the JSON or YAML file, and over them the `flags` that are not `None`."""
    choices = Choices()
    if path is not None:
        document = read_structured(path)
        try:
            choices = Choices(**_read(document, [setting.name for setting in fields(Choices)]))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return replace(choices, **_read(flags, list(flags)))


def _read(document: object, known: Collection[str]) -> dict[str, Any]:
    given = {field_name(key): value for key, value in _mapping(document, known).items()}
    if unknown := sorted(given.keys() - set(known)):
        raise ValueError(f"{unknown[0]!r} is no setting; there are {', '.join(known)}.")
    return {key: _value(key, value) for key, value in given.items() if value is not None}


def _mapping(value: object, keys: Collection[str]) -> dict[object, object]:
    if not isinstance(value, dict):
        raise ValueError(f"Expected a mapping of {', '.join(keys)}, but found {str(value)[:40]!r}.")
    return value


def _value(key: str, value: object) -> object:
    if key in ("dense", "sparse", "ignore"):
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or any(isinstance(n, dict | list) for n in names):
            raise ValueError(f"{key} must list names; settings of single columns go under options.")
        return tuple(dict.fromkeys(filter(None, map(column_name, names))))
    if key == "label" and isinstance(value, list | tuple):
        if any(isinstance(text, dict | list) for text in value):
            raise ValueError("label must be a column, or a list of columns.")
        return str(value[0]) if len(value) == 1 else tuple(map(str, value))
    if key == "dropout":
        if not 0 <= (share := float(as_number(value, key))) < 1:
            raise ValueError(f"dropout is {share}; give a share from 0 to below 1.")
        return share
    if key == "options":
        columns = _mapping(value, ["columns' names"])
        return {column_name(name): _read(options, _OPTIONS) for name, options in columns.items()}
    if key in _WORDS:
        if field_name(value) not in _WORDS[key]:
            raise ValueError(f"{key} is {value!r}; choose one of {', '.join(_WORDS[key])}.")
        return field_name(value)
    if key in ("hash_buckets", "buckets", "min_count"):
        if not 1 <= (number := as_whole_number(value, key)) <= MAX_BUCKETS:
            raise ValueError(f"{key} is {number}; give a number from 1 to 2**48.")
        return number
    return as_bool(value, key) if key == "decimals" else str(value)
