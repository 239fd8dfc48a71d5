"""Reads click logs in Criteo's layout into memory. Jobs stream them instead."""

from collections.abc import Sequence
from pathlib import Path

from tpurec.machine import host_memory_bytes
from tpurec.training.click_logs.clicks import ClickLog
from tpurec.training.inputs.columns.keys import MISSING
from tpurec.training.inputs.columns.roles import Columns, Dense, Label, Sparse
from tpurec.training.inputs.columns.survey import parsed
from tpurec.training.inputs.files.datasets import Dataset, open_dataset, open_head
from tpurec.training.inputs.names import CRITEO, CRITEO_DENSE, CRITEO_SPARSE

__all__ = ["MISSING", "NUM_COLUMNS", "read_criteo", "read_first_rows"]

NUM_COLUMNS = len(CRITEO)
COLUMNS = Columns(
    Label("label"),
    None,
    tuple(map(Dense, CRITEO_DENSE)),
    tuple(Sparse(name, spelling="hexadecimal") for name in CRITEO_SPARSE),
)

_ROW_BYTES = 3 * 264
"""A row's arrays, with room to join them."""


def read_criteo(paths: Sequence[Path]) -> ClickLog:
    return _load(open_dataset(paths))


def read_first_rows(path: Path, count: int) -> ClickLog:
    return _load(open_head(path, count))


def _load(data: Dataset) -> ClickLog:
    for source in data.sources:
        if not all(map(source.has, CRITEO)):
            first, width = next(source.read([0], 0, 1))().where(0), len(source.names)
            problem = "other names" if width == NUM_COLUMNS else f"not {NUM_COLUMNS}"
            raise ValueError(
                f"{first}: {width} columns, {problem}. "
                "Criteo's layout is a label, 13 numbers and 26 hexadecimal values in each line; "
                "name them label, I1 to I13 and C1 to C26."
            )
    if len(data) > (limit := host_memory_bytes() // _ROW_BYTES):
        raise ValueError(
            f"The data has {len(data):,} rows, and this machine's memory holds {limit:,}. "
            "`tpurec train` streams any number."
        )
    return ClickLog.join(
        [ClickLog(own.labels, own.dense, own.ids) for own in parsed(data, COLUMNS)]
    )
