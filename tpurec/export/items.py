"""The item vectors of a next-item model as an index that FAISS reads, and their ids."""

import struct

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tpurec.export.outputs import ITEM_IDS, ITEM_VECTORS
from tpurec.export.tables import blocks_of
from tpurec.export.writing import Pieces

_HEADER = struct.Struct("<4siqqq?iQ")
"""Of a flat index: its kind, width and rows, two unused fields, whether it is trained, its metric,
and the number of floats that follow."""
_FLAT_INNER_PRODUCT, _UNUSED, _INNER_PRODUCT = b"IxFI", 2**20, 0


def item_files(table: torch.Tensor, ids: pa.Array) -> dict[str, Pieces]:
    """The bytes of each file, which are made only as they are written."""
    return {ITEM_VECTORS: _flat_index(table), ITEM_IDS: as_parquet(pa.table({"item": ids}))}


def _flat_index(table: torch.Tensor) -> Pieces:
    rows, width = table.shape
    yield _HEADER.pack(
        _FLAT_INNER_PRODUCT, width, rows, _UNUSED, _UNUSED, True, _INNER_PRODUCT, rows * width
    )
    for block in blocks_of(table):
        yield block.numpy().astype("<f4", copy=False).tobytes()


def as_parquet(table: pa.Table) -> Pieces:
    """Not as text, since an id may hold any character."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=False)
    yield memoryview(sink.getvalue())
