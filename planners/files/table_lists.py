"""A list of tables in a JSON, YAML or CSV file, under TorchRec's field names."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tpurec.planners.files import documents
from tpurec.planners.files.delimited import read_delimited
from tpurec.planners.files.dialects import NO_HINTS, Hints
from tpurec.planners.files.documents import as_bool, as_list, as_number, as_whole_number, field_name
from tpurec.planners.spec.bounded import read_limited
from tpurec.planners.spec.constraints import Constraint, read_constraint
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE
from tpurec.planners.spec.steps import TowerCost
from tpurec.planners.spec.tables import Table

_REQUIRED = ("name", "num_embeddings", "embedding_dim")
_OPTIONAL = (
    *("feature_names", "pooling_factors", "skew", "data_type", "optimizer", "pooled", "collection"),
    *("sharding_types", "compute_kernels", "min_partition", "enforce_hbm"),
)
_NO_BEARING_ON_PLANS = ("pooling", "is_weighted", "weight_init_min", "weight_init_max")
_NOTES = ("comment", "comments", "description", "note", "notes", "remarks")
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class TableList:
    """What there is to plan. `features` and `constraints` are keyed by `Table.path`."""

    tables: list[Table]
    features: dict[str, list[str]]
    constraints: dict[str, Constraint] = field(default_factory=dict)
    reserved_bytes: int = 0
    tower: TowerCost | None = None
    planned_batch_size: int | None = None

    @property
    def batch_size(self) -> int:
        """What to plan for, unless another is given."""
        return self.planned_batch_size or DEFAULT_BATCH_SIZE

    def with_optimizer(self, optimizer: str) -> "TableList":
        return replace(self, tables=[replace(table, optimizer=optimizer) for table in self.tables])


def read_table_list(path: Path, hints: Hints = NO_HINTS) -> TableList:
    listed = TableList([], {})
    for place, entry in _entries(path, hints):
        try:
            table, features, constraint = _read_entry(entry)
        except (ValueError, NotImplementedError) as error:
            raise ValueError(f"{path}, {place}: {error}") from None
        listed.tables.append(table)
        listed.features[table.path], listed.constraints[table.path] = features, constraint
    if not listed.tables:
        raise ValueError(
            f"{path} lists no tables. Each needs {', '.join(_REQUIRED)}: as columns under a "
            "header, with a separator that is a usual one or given by --separator, or in a .json "
            'or .yaml file as the objects of a list called "tables".'
        )
    name, count = Counter(table.path for table in listed.tables).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path} has {count} tables named {name!r}; give each its own name.")
    return listed


def _entries(path: Path, hints: Hints) -> Iterator[tuple[str, Any]]:
    if not documents.is_structured(path):
        limit = documents.MAX_DOCUMENT_BYTES
        file = io.BytesIO(read_limited(path, limit))
        names, rows = read_delimited(file, path, _REQUIRED, hints, limit)
        for line, cells in rows if len({*_REQUIRED} & {*names}) > 1 else ():
            if field_name(cells.get("name")) in ("total", "totals", "grand_total", "sum"):
                raise ValueError(
                    f"{path}, line {line} may be a table or a sum of the others. Delete it, or "
                    "list the tables in JSON or YAML."
                )
            if cells:
                yield f"line {line}", cells
        return
    content = documents.read_structured(path)
    if isinstance(content, dict):
        content = {field_name(key): value for key, value in content.items()}
        if "tables" in content and (others := sorted(content.keys() - {"tables"})):
            raise ValueError(f'{path} has {others[0]!r} beside "tables", which would be ignored.')
        content = content.get("tables")
    if isinstance(content, list):
        yield from ((f"table {number}", entry) for number, entry in enumerate(content, 1))


def _read_entry(entry: Any) -> tuple[Table, list[str], Constraint]:
    if not isinstance(entry, dict):
        raise ValueError(f"a table is an object with {', '.join(_REQUIRED)}.")
    given = {field_name(key): value for key, value in entry.items() if value not in (None, [])}
    if unknown := sorted(given.keys() - {*_REQUIRED, *_OPTIONAL, *_NO_BEARING_ON_PLANS, *_NOTES}):
        raise ValueError(
            f"the field {unknown[0]!r} is unknown. Remove it, or use one of "
            f"{', '.join(_REQUIRED + _OPTIONAL)}."
        )
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"{missing[0]} is missing.")
    if not isinstance(given["name"], str | int):
        raise ValueError("name must be text; put quotes around it.")

    def optional(name: str, read: Any, default: Any = None) -> Any:
        return read(given[name], name) if name in given else default

    def words(value: Any, name: str) -> list[str]:
        items = as_list(value)
        if not all(isinstance(item, str | int | float) for item in items):
            raise ValueError(f"{name} must be a flat list.")
        return list(map(str, items))

    name, features = str(given["name"]), optional("feature_names", words)
    if not features and re.fullmatch(r"\d+,\d+", str(given.get("pooling_factors"))):
        raise ValueError(
            f"pooling_factors is {given['pooling_factors']!r}, which may be one number or two. "
            "Write a dot for decimals, or a space between numbers."
        )
    factors = [
        float(as_number(x, "pooling_factors")) for x in optional("pooling_factors", words, [1])
    ]
    features = features or [name] * len(factors)
    if len(factors) not in (1, len(features)):
        raise ValueError(
            f"there are {len(features)} feature(s), but pooling_factors reads as {factors}. Give "
            "one for all or one for each, with a dot for decimals."
        )
    dtype = field_name(given.get("data_type", "fp32")).removeprefix("datatype.")
    table = Table(
        name,
        as_whole_number(given["num_embeddings"], "num_embeddings"),
        as_whole_number(given["embedding_dim"], "embedding_dim"),
        tuple(factors * (len(features) // len(factors))),
        _DTYPES.get(dtype, dtype),
        field_name(given.get("optimizer", "sgd")),
        str(given.get("collection", "")),
        float(optional("skew", as_number, 0)),
        optional("pooled", as_bool, True),
    )
    constraint = read_constraint(
        table.path,
        optional("sharding_types", words),
        optional("compute_kernels", words),
        optional("min_partition", as_whole_number),
        optional("enforce_hbm", as_bool),
    )
    return table, features, constraint
