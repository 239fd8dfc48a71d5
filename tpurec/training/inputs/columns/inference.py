"""Decides from the first training rows, and the user's choices, what each column is for."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns import parsing
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.roles import Columns, Dense, Label, Sparse
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import DataSource, as_text, is_list, plain
from tpurec.training.inputs.names import CRITEO, CRITEO_DENSE, CRITEO_SPARSE, LABELS, natural_order

SAMPLE_ROWS = 10_000

_Column = TypeVar("_Column", Dense, Sparse)

_INDEX = re.compile(r"unnamed:?_\d+|_index_level_\d+_")
_ROW_ID = re.compile(
    r"_?(id|index|idx|uuid|guid|row|(row|record|sample|event|request|impression)_?(id|num|number))"
)
_ID = re.compile(r".*(ids?|code|key|zip|category|type)|(.*_)?(user|item|movie|ad|cat|c)(_?\d+)?")
_NO_ID = re.compile(r"(.*_)?(bid|paid|unpaid|prepaid|valid|invalid|mid|grid|android)s?")
_TIME = re.compile(r"(.*_)?(timestamp|datetime|date|ts)(_ms)?|time|event_time|.*ed_at")
_LIKE_A_NUMBER = r"^[-+(\x{2212}$€£]?[\d.,]*\d[\d.,' \x{a0}\x{202f}]*(e[-+]?\d+)?[-)%]?$"
_LIKE_A_LIST = r"(?s)\||^\[.*\]$"


def infer_columns(data: Dataset, choices: Choices) -> Columns:
    source = data.sources[0]
    is_criteo = all(map(source.has, CRITEO[1:]))
    names = list(source.names)
    for name in CRITEO[1:] * is_criteo:
        names[source.place(name)] = name

    def known_as(name: str) -> str:
        return names[source.place(name)]

    given = Counter(map(known_as, choices.named))
    if twice := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"The column {twice[0]!r} is given two roles; choose one.")
    label = Label.parse(choices.label) if choices.label else _find_label(source, given)
    label = replace(label, name=known_as(label.name))
    weight = known_as(choices.weight) if choices.weight else None
    if choices.weight is None and source.has("sample_weight") and "sample_weight" not in given:
        weight = "sample_weight"

    listed = {"dense": choices.dense, "sparse": choices.sparse}
    roles = {known_as(name): role for role, group in listed.items() for name in group or ()}
    roles |= dict.fromkeys(map(known_as, choices.ignore), "as asked")
    others = [name for name in dict.fromkeys(names) if name not in ("", label.name, weight)]
    sample = _sample(data, [name for name in others if roles.get(name) != "as asked"])
    for name in others:
        if name not in roles:
            role = _criteo_role(name) if is_criteo else _role(name, sample[name])
            roles[name] = role if listed.get(role) is None else f"not in --{role}"
    roles |= {f"column {n + 1}": "no name" for n, name in enumerate(names) if not name}

    ordered = sorted(roles, key=natural_order)
    dense = [Dense(name, choices.transform) for name in ordered if roles[name] == "dense"]
    is_hexadecimal = is_criteo and _is_hexadecimal([sample.get(name) for name in CRITEO_SPARSE])
    sparse = [
        Sparse(
            name,
            "|" if _holds_lists(sample[name]) else None,
            "hexadecimal" if is_hexadecimal and name in CRITEO_SPARSE else "loose",
            choices.hash_buckets,
            choices.min_count,
        )
        for name in ordered
        if roles[name] == "sparse"
    ]
    ignored = {name: role for name, role in roles.items() if role not in listed}
    if not dense and not sparse:
        raise ValueError(
            f"{source.name} has no column to learn from; ignored are {ignored or 'none'}. Name "
            "some with --dense or --sparse."
        )
    options = {known_as(name): values for name, values in choices.options.items()}
    dense, sparse = _with_options(dense, options), _with_options(sparse, options)
    if options:
        raise ValueError(f"There are options for {min(options)!r}, which is not a feature.")
    decimals = any(parsing.shows_decimals(_text(sample[column.name])) for column in dense)
    return Columns(
        label,
        weight,
        tuple(dense),
        tuple(sorted(sparse, key=lambda column: bool(column.separator))),
        choices.decimals or decimals or not source.is_text,
        len(names) if source.is_numbered else None,
        ignored,
    )


def _find_label(source: DataSource, given: Container[str]) -> Label:
    found = [name for name in LABELS if source.has(name) and name not in given]
    if len(found) == 1 or "label" in found:
        return Label(found[0])
    raise ValueError(
        f"Cannot tell which column of {source.name} is the label. {source.describe()} Name it, as "
        'in --label clicked or --label "rating>=4".'
    )


def _sample(data: Dataset, names: list[str]) -> dict[str, pa.Array]:
    """Lists and times keep their type, and all else is text, so that formats do not differ."""
    head = data[:SAMPLE_ROWS]
    if not all(source.has(name) for source in data.sources for name in names):
        head = head[: data.sources[0].rows]  # other files may lack columns that prove needless
    pieces = [piece() for piece in head.pieces(names)] if names else []
    sample = {}
    for name in names:
        parts = [cells[name] for cells in pieces]
        typed = [p for p in parts if pa.types.is_nested(p.type) or pa.types.is_temporal(p.type)]
        sample[name] = typed[0] if typed else pa.concat_arrays(list(map(as_text, parts)))
    return sample


def _text(column: pa.Array) -> pa.Array:
    return plain(column if pa.types.is_string(column.type) else pa.array([], pa.string()))


def _fraction(text: pa.Array, pattern: str) -> float:
    """The fraction of the cells that match."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def _criteo_role(name: str) -> str:
    if name in CRITEO_DENSE:
        return "dense"
    return "sparse" if name in CRITEO_SPARSE else "not in Criteo's layout"


def _is_hexadecimal(columns: list[pa.Array | None]) -> bool:
    heads = [_text(column[:500]) for column in columns if column is not None]
    text = pa.chunked_array(heads, pa.string())
    text = text.filter(pc.not_equal(text, ""))
    return _fraction(text, "^[0-9a-f]{1,8}$") > 0.9 and _fraction(text, "[a-f]") > 0.1


def _holds_lists(column: pa.Array) -> bool:
    return is_list(column.type) or _fraction(_text(column), _LIKE_A_LIST) > 0


def _role(name: str, column: pa.Array) -> str:
    """`dense`, `sparse`, or the reason to ignore the column."""
    if pa.types.is_temporal(column.type) or _TIME.fullmatch(name):
        return "a time"
    if pa.types.is_nested(column.type):
        values = column.flatten() if is_list(column.type) else column
        is_ids = not pa.types.is_nested(values.type) and not pa.types.is_floating(values.type)
        return "sparse" if is_ids else f"of type {column.type}"
    text = _text(column)
    text = text.filter(pc.invert(pc.is_in(text, pa.array(parsing.NO_NUMBER))))
    if not len(text):
        return f"empty in the first {len(column):,} rows"
    if _holds_lists(text):
        return (
            "a list of fractions" if _fraction(text, r"^\[\s*-?\d+\.\d*[1-9]") > 0.5 else "sparse"
        )
    is_distinct = len(pc.unique(text)) == len(column)
    if _INDEX.fullmatch(name) or (is_distinct and (_ROW_ID.fullmatch(name) or _counts_up(text))):
        return "a row id"
    # A few bad cells must not turn numbers into categories: they are reported when read.
    is_numeric = _fraction(text, f"{_LIKE_A_NUMBER}|^({'|'.join(parsing.TRUTHS)})$") > 0.6
    is_id = bool(_ID.fullmatch(name)) and not _NO_ID.fullmatch(name)
    if is_numeric and not (is_id and _fraction(text, r"^-?\d*\.\d*[1-9]\d*$") < 0.1):
        return "dense"
    return "different in every row" if is_distinct and not is_id and len(text) >= 100 else "sparse"


def _counts_up(text: pa.Array) -> bool:
    if len(text) < 20 or _fraction(text, r"^\d{1,15}(\.0*)?$") < 1:
        return False
    return bool((np.diff(text.cast(pa.float64()).to_numpy()) == 1).all())


def _with_options(columns: list[_Column], options: dict[str, dict[str, Any]]) -> list[_Column]:
    """Takes from `options` those that it applies."""
    changed = []
    for column in columns:
        chosen = options.pop(column.name, {})
        if unknown := chosen.keys() - {field.name for field in fields(column)}:
            kind = type(column).__name__.lower()
            raise ValueError(f"{column.name!r} is a {kind} column, which has no {min(unknown)}.")
        changed.append(replace(column, **chosen))
    return changed
