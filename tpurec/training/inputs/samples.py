"""Measures the pooling factors and the skew of tables on a sample, for `tpurec plan --sample`."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tpurec.planners.files.delimited import read_delimited
from tpurec.planners.files.dialects import NO_HINTS, Hints
from tpurec.planners.files.documents import as_list, field_name, is_parquet
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.sizing.traffic import fit_skew
from tpurec.training.inputs.columns.encodings import parsed
from tpurec.training.inputs.columns.roles import Columns, Dense, Label, Sparse
from tpurec.training.inputs.files.datasets import open_head
from tpurec.training.inputs.names import CRITEO, CRITEO_DENSE, CRITEO_SPARSE
from tpurec.training.inputs.rows import Rows

MAX_ROWS = 100_000
"""Rows after these are not read."""

MAX_TEXT_BYTES = 2**29


class _Sample(NamedTuple):
    """The ids in a file's first rows, as text, by each feature's `field_name`."""

    rows: int
    ids: dict[str, pa.Array]


def measure_tables(listed: TableList, path: Path, hints: Hints = NO_HINTS) -> tuple[TableList, str]:
    """The tables with what was measured, and a note that says what was."""
    wanted = {field_name(feature) for names in listed.features.values() for feature in names}
    sample = _read_parquet(path, wanted) if is_parquet(path) else _read_text(path, wanted, hints)
    if not sample.rows or not sample.ids:
        raise ValueError(
            f"{path} has no rows under a column named after a feature, such as {min(wanted)!r}."
            + " If it has, give --separator or --header." * (not is_parquet(path))
        )
    tables, unmeasured = [], []
    for table in listed.tables:
        features = list(map(field_name, listed.features[table.path]))
        unmeasured += [feature for feature in features if feature not in sample.ids]
        factors = tuple(
            round(len(sample.ids[feature]) / sample.rows, 3) if feature in sample.ids else given
            for feature, given in zip(features, table.pooling_factors, strict=True)
        )
        ids = pa.chunked_array([sample.ids[f] for f in features if f in sample.ids], pa.string())
        counts = pc.value_counts(ids).field("counts").to_numpy()
        skew = fit_skew(counts, table.num_embeddings) if len(ids) else table.skew
        tables.append(replace(table, pooling_factors=factors, skew=skew))
    note = f"Measured {len(sample.ids)} feature(s) on the first {sample.rows:,} rows of {path}."
    if unmeasured:
        note += (
            f" It has no column for {len(unmeasured)}, which keep their figures: "
            f"{str(unmeasured)[1:-1][:200]}."
        )
    return replace(listed, tables=tables), note


def _read_parquet(path: Path, wanted: set[str]) -> _Sample:
    try:
        file = pq.ParquetFile(path)
        names = [name for name in file.schema_arrow.names if field_name(name) in wanted]
        batch = next(file.iter_batches(MAX_ROWS, columns=names), None)
        if batch is None:
            return _Sample(0, {})
        flat = (pc.list_flatten(c) if pa.types.is_nested(c.type) else c for c in batch.columns)
        ids = (column.drop_null().cast(pa.string()) for column in flat)
        return _Sample(len(batch), dict(zip(map(field_name, names), ids, strict=True)))
    except pa.ArrowException as error:
        raise ValueError(f"Cannot read ids from {path}: {error}") from None


def _read_text(path: Path, wanted: set[str], hints: Hints) -> _Sample:
    """A cell holds one id or several. A file that names no feature may have Criteo's layout."""
    rows = 0
    with path.open("rb") as file:
        names, lines = read_delimited(file, path, wanted, hints, MAX_TEXT_BYTES)
        found: dict[str, list[str]] = {name: [] for name in names if name in wanted}
        for _, cells in itertools.islice(lines if found else (), MAX_ROWS):
            rows += bool(cells)
            for name, ids in found.items():
                ids += as_list(cells.get(name, ""))
    if found or not wanted & set(CRITEO_SPARSE):
        return _Sample(rows, {name: pa.array(ids, pa.string()) for name, ids in found.items()})
    log = read_criteo_head(path, hints)
    # A missing value is looked up too, in a row of its own.
    keys = zip(CRITEO_SPARSE, map(pa.array, log.ids.T), strict=True)
    return _Sample(len(log), {name: ids.cast(pa.string()) for name, ids in keys if name in wanted})


def read_criteo_head(path: Path, hints: Hints = NO_HINTS) -> Rows:
    """The first rows of a file that must have Criteo's layout. Their ids are keys."""
    data = open_head(path, MAX_ROWS, hints)
    if not all(map((source := data.sources[0]).has, CRITEO)):
        first, width = next(source.read([0], 0, 1))().where(0), len(source.names)
        problem = "other names" if width == len(CRITEO) else f"not {len(CRITEO)}"
        raise ValueError(
            f"{first}: {width} columns, {problem}. "
            "Criteo's layout is a label, 13 numbers and 26 hexadecimal values in each line; "
            "name them label, I1 to I13 and C1 to C26."
        )
    sparse = tuple(Sparse(name, spelling="hexadecimal") for name in CRITEO_SPARSE)
    columns = Columns(Label("label"), None, tuple(map(Dense, CRITEO_DENSE)), sparse)
    return Rows.join(list(parsed(data, columns)))
