"""Decides from the first training rows, and the user's choices, what each column is for."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Container
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns import numbers
from tpurec.training.inputs.columns.categories import rounded
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.contents import Contents
from tpurec.training.inputs.columns.roles import DROPOUT, MIN_COUNT, Columns, Dense, Label, Sparse
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import DataSource, as_text, is_list
from tpurec.training.inputs.names import CRITEO, CRITEO_DENSE, CRITEO_SPARSE, LABELS, natural_order
from tpurec.training.notes import say

SAMPLE_ROWS = 10_000
MAX_BOTH = 200
"""Of more columns of whole numbers none becomes a table, as DLRM's cost grows with their square."""

MAX_DENSE = 2**16

_Column = TypeVar("_Column", Dense, Sparse)

_INDEX = re.compile(r"unnamed:?_\d+|_index_level_\d+_")
_ROW_ID = re.compile(
    r"_?(id|index|idx|uuid|guid|row|(row|record|sample|event|request|impression)_?(id|num|number))"
)
_ID = re.compile(r".*(ids?|code|key|zip|category|type)|(.*_)?(user|item|movie|ad|cat|c)(_?\d+)?")
_NO_ID = re.compile(r"(.*_)?(bid|paid|unpaid|prepaid|valid|invalid|mid|grid|android)s?")
_TIME = re.compile(r"(.*_)?(timestamp|datetime|date|ts)(_ms)?|time|event_time|.*ed_at")
_FEATURES = ("dense", "sparse", "both")


def infer_columns(data: Dataset, choices: Choices) -> Columns:
    source = data.sources[0]
    is_criteo = all(map(source.has, CRITEO[1:]))
    own = list(source.names)
    for name in CRITEO[1:] * is_criteo:
        own[source.place(name)] = name
    others = [] if source.is_numbered else data.sources[1:]
    later = (name for other in others for name in other.names if not source.has(name))
    names = [name for name in dict.fromkeys([*own, *later]) if name]

    def known_as(name: str) -> str:
        return name if name in names and not source.has(name) else own[source.place(name)]

    given = Counter(map(known_as, choices.named))
    if twice := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"The column {twice[0]!r} is given two roles; choose one.")
    labels = choices.labels or [_find_label(source, given)]
    labels = [replace(label, name=known_as(label.name)) for label in labels]
    if twice := [str(label) for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"The label {twice[0]!r} is given twice; keep one.")
    weight = known_as(choices.weight) if choices.weight else None
    if choices.weight is None and source.has("sample_weight") and "sample_weight" not in given:
        weight = "sample_weight"

    listed = {"dense": choices.dense, "sparse": choices.sparse}
    roles = {known_as(name): role for role, group in listed.items() for name in group or ()}
    roles |= dict.fromkeys(map(known_as, choices.ignore), "as asked")
    rest = [name for name in names if name not in (*(label.name for label in labels), weight)]
    if "sample_weight" in rest and not source.has("sample_weight"):
        roles.setdefault("sample_weight", "a weight that the first file lacks")
    wanted = [name for name in rest if roles.get(name) != "as asked"]
    sample = _sample(
        data,
        wanted,
        {
            name
            for name in wanted
            if roles.get(name) == "sparse" or (name not in roles and _is_id(name))
        },
    )
    for name in rest:
        if name not in sample and roles.get(name) != "as asked":
            roles[name] = "in no file of training rows"
        elif name not in roles:
            role = _criteo_role(name) if is_criteo else _role(name, sample[name], data)
            if role == "both" and listed != dict.fromkeys(listed):
                role = "dense" if choices.dense is None else "in neither --dense nor --sparse"
            roles[name] = role if listed.get(role) is None else f"not in --{role}"
    if len(both := [name for name in roles if roles[name] == "both"]) > MAX_BOTH:
        say(
            f"Taking {len(both)} columns of whole numbers for quantities. Name any ids in --sparse."
        )
        roles |= dict.fromkeys(both, "dense")
    for name in (name for name in both if sample[name].rounded > 0.5):
        say(
            f"Warning: the whole numbers of {name} have lost digits as floats. That does no harm "
            "to quantities, but if they are ids, save them as integers or text."
        )
    roles |= {f"column {n + 1}": "no name" for n, name in enumerate(own) if not name}

    used = sorted((name for name in roles if roles[name] in _FEATURES), key=natural_order)
    ignored = {name: role for name, role in roles.items() if role not in _FEATURES}
    if not used:
        raise ValueError(
            f"{source.name} has no column to learn from; ignored are {ignored or 'none'}. Name "
            "some with --dense or --sparse."
        )
    is_hexadecimal = is_criteo and _is_hexadecimal([sample.get(name) for name in CRITEO_SPARSE])
    dense = [_dense(name, sample[name], data, choices) for name in used if roles[name] != "sparse"]
    sparse = [
        Sparse(
            name,
            _separator(_declared(data, name), sample[name]),
            "hexadecimal" if is_hexadecimal and name in CRITEO_SPARSE else "loose",
            choices.hash_buckets,
            choices.min_count or MIN_COUNT,
            dropout=DROPOUT,
        )
        for name in used
        if roles[name] != "dense"
    ]
    options = {known_as(name): values for name, values in choices.options.items()}
    _check_options(options, [*dense, *sparse])
    dense, sparse = _with_options(dense, options), _with_options(sparse, options)
    decimals = any(numbers.shows_decimals(sample[column.name].text) for column in dense)
    columns = Columns(
        None,
        weight,
        tuple(sorted(dense, key=lambda column: bool(column.length))),
        tuple(sorted(sparse, key=lambda column: bool(column.separator))),
        choices.decimals or decimals or not source.is_text,
        len(own) if source.is_numbered else None,
        ignored,
        # Logs gain columns. One that they lose will be lacking in prediction too, and is refused.
        optional=tuple(name for name in used if not source.has(name)),
        refuses_floats=True,
    )
    if (count := len(columns.dense_inputs)) > MAX_DENSE:
        raise ValueError(f"A row has {count:,} dense numbers, and the limit is {MAX_DENSE:,}.")
    return as_written_in(data, columns.with_labels(labels), choices.decimals)


def as_written_in(data: Dataset, columns: Columns, decimals: bool) -> Columns:
    """With what these files show of their spelling: labels of -1, and decimal commas.

    Args:
        decimals: the user says that the mark in 4.382 or 4,382 is a decimal one.
    """
    names = [*(column.name for column in columns.dense), columns.weight]
    written = [
        cells[name]
        for cells in (piece() for piece in data[:SAMPLE_ROWS].pieces(columns.names, columns.names))
        for name in filter(None, names)
        if cells.source.separator == ";" and cells.source.has(name)
    ]
    has_commas = any(pc.any(pc.match_substring(text, ",")).as_py() for text in written)
    marks = numbers.decimal_marks(written)
    decimal_commas = marks == {","} or (not marks and decimals and has_commas)
    labels = [replace(label, negative=_negative(data, label)) for label in columns.labels]
    return replace(columns.with_labels(labels), decimal_commas=decimal_commas)


def _negative(data: Dataset, label: Label) -> int:
    """The first label that is not 1 settles it, so that a mix of -1, 0 and 1 is refused."""
    with contextlib.suppress(ValueError):  # the first bad cell of any column is named later
        for piece in () if label.comparison else data.pieces([label.name]):
            values, _ = numbers.as_numbers(piece().flat(label.name, ""))
            if len(others := values[values != 1]):
                return -int(others[0] == -1 and not (others == 0).any())
    return 0


def _find_label(source: DataSource, given: Container[str]) -> Label:
    found = [name for name in LABELS if source.has(name) and name not in given]
    if len(found) == 1 or "label" in found:
        return Label.parse(found[0])
    raise ValueError(
        f"Cannot tell which column of {source.name} is the label. {source.describe()} Name it, as "
        'in --label clicked or --label "rating>=4".'
    )


def _sample(data: Dataset, names: Collection[str], ids: Container[str]) -> dict[str, Contents]:
    """Each column's cells from the first file on that has it. `ids` have no decimal commas."""
    sample: dict[str, Contents] = {}
    start = 0
    for source in data.sources:
        if start >= len(data):
            break
        new = [name for name in names if name not in sample and source.has(name)]
        head = data[start : start + SAMPLE_ROWS]
        pieces = [piece() for piece in head.pieces(new, new)] if new else []
        parts: dict[str, list[pa.Array]] = {name: [] for name in new}
        for cells in pieces:
            found = {name: cells[name] for name in new if cells.source.has(name)}
            if cells.source.separator == ";":
                found |= numbers.with_points(
                    {
                        name: text
                        for name, text in found.items()
                        if name not in ids and not _has_many_commas(text)
                    },
                    False,
                )
            for name, text in found.items():
                parts[name].append(text)
        sample |= {name: _contents(own) for name, own in parts.items()}
        start += source.rows
    return sample


def _has_many_commas(text: pa.Array) -> bool:
    """Then 12,907 is a list too."""
    return bool(pc.any(pc.match_substring_regex(text, r"\d,\d+,\d")).as_py())


def _contents(parts: list[pa.Array]) -> Contents:
    """As text, so that formats do not differ."""
    typed = [p for p in parts if pa.types.is_nested(p.type) or pa.types.is_temporal(p.type)]
    if typed:
        return Contents(pa.concat_arrays([part for part in typed if part.type == typed[0].type]))
    share = float(np.concatenate(list(map(rounded, parts))).mean())
    return Contents(pa.concat_arrays(list(map(as_text, parts))), share)


def _criteo_role(name: str) -> str:
    if name in CRITEO_DENSE:
        return "dense"
    return "sparse" if name in CRITEO_SPARSE else "not in Criteo's layout"


def _is_hexadecimal(columns: list[Contents | None]) -> bool:
    heads = [column.text[:500] for column in columns if column is not None]
    joined = Contents(pa.concat_arrays([pa.array([], pa.string()), *heads]))
    return joined.share("^[0-9a-f]{1,8}$") > 0.9 and joined.share("[a-f]") > 0.1


def _declared(data: Dataset, name: str) -> str | None:
    return next(source for source in data.sources if source.has(name)).declared(name)


def _is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and not _NO_ID.fullmatch(name)


def _role(name: str, column: Contents, data: Dataset) -> str:
    """One of `_FEATURES`, or the reason to ignore the column."""
    declared, kind = _declared(data, name), column.cells.type
    if declared in ("sparse", "sparse_list"):
        return "sparse"
    is_id = _is_id(name)
    if _TIME.fullmatch(name) or (column.is_time and not is_id):
        return "a time"
    if declared == "dense":
        return "dense"
    if pa.types.is_nested(kind) and (not is_list(kind) or pa.types.is_nested(kind.value_type)):
        return f"of type {kind}"
    is_floats = declared == "dense_list" or column.holds_lists_of_floats
    if not (len(column.lengths) if is_floats else is_list(kind) or len(column.text)):
        return f"empty in the first {len(column.cells):,} rows"
    if is_floats:
        is_even = (column.lengths == column.length).all()
        are_codes = not is_even and column.share(r"[|^]") > 0
        if not declared and (are_codes or column.items_may_be_ids):
            return "sparse"
        if column.share(r"\.\.\."):
            return "lists that were cut short with ... when they were saved"
        return "dense" if is_even else "lists of fractions that differ in length"
    if column.separator:
        return "sparse"
    is_distinct = column.distinct == len(column.cells)
    if _INDEX.fullmatch(name) or (is_distinct and (_ROW_ID.fullmatch(name) or column.counts_up)):
        return "a row id"
    if not column.is_numeric:
        is_free_text = is_distinct and not is_id and len(column.text) >= 100
        return "different in every row" if is_free_text else "sparse"
    if is_id:
        return "dense" if column.has_fractions else "sparse"
    if column.is_time_in_digits:
        return "a time"
    if not column.is_whole:
        return "dense"
    return "sparse" if column.is_spelled_as_ids else "both"


def _separator(declared: str | None, column: Contents) -> str | None:
    if declared in ("sparse", "sparse_list"):
        return " " if declared == "sparse_list" else None
    return column.separator or column.between_ids


def _dense(name: str, column: Contents, data: Dataset, choices: Choices) -> Dense:
    """A list, such as a pretrained vector, holds no counts, so it gets no logarithm."""
    is_listed = _declared(data, name) == "dense_list" or column.holds_lists_of_floats
    if is_list(kind := column.cells.type):
        is_listed |= pa.types.is_integer(kind.value_type) or pa.types.is_boolean(kind.value_type)
    elif not column.is_numeric:
        is_listed |= bool(column.separator) and column.share(r"[a-z]") < 0.5
    if not is_listed or not column.length:
        return Dense(name, choices.transform or "log")
    return Dense(name, choices.transform or "standard", column.length)


def _check_options(options: dict[str, dict[str, Any]], columns: list[Dense | Sparse]) -> None:
    for name, chosen in options.items():
        if not (own := [column for column in columns if column.name == name]):
            raise ValueError(f"There are options for {name!r}, which is not a feature.")
        if unknown := chosen.keys() - {field.name for column in own for field in fields(column)}:
            kind = type(own[0]).__name__.lower()
            raise ValueError(f"{name!r} is a {kind} column, which has no {min(unknown)}.")


def _with_options(columns: list[_Column], options: dict[str, dict[str, Any]]) -> list[_Column]:
    def known(column: _Column) -> dict[str, Any]:
        chosen = options.get(column.name, {})
        return {field.name: chosen[field.name] for field in fields(column) if field.name in chosen}

    return [replace(column, **known(column)) for column in columns]
