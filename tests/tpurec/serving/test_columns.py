"""A value means the same in every form in which it can be sent, and beside any neighbour."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tpurec.serving.columns import RawColumns
from tpurec.serving.requests import BadRequest, Extent
from tpurec.serving.tensors import from_json
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.roles import Columns, Dense, Sparse


def reader(column, **more):
    """Returns a function from a column in each request to the first request's first row."""
    dense, sparse = ((column,), ()) if isinstance(column, Dense) else ((), (column,))
    columns = Columns(None, None, dense, sparse, refuses_floats=True, **more)
    zeros = np.zeros(len(columns.dense_inputs), np.float32)
    raw = RawColumns(Encoding(columns, zeros, zeros + 1, [np.empty(0)] * len(sparse)), 8, 100)

    def read(*given):
        rows = raw.encode([raw.admit({"x": values}) for values in given])
        return (
            rows.bags[0][0].as_py()
            if rows.bags
            else (rows.dense if dense else rows.ids)[0].tolist()
        )

    return read


def as_float32(value):
    widened = float(np.float32(value))
    yield from (np.float32([value]), [np.float32(value)], torch.tensor([widened]))
    yield from (
        pa.array([widened], pa.float32()),
        from_json("x", "FP32", [1], Extent(8), [widened]),
    )
    yield pd.Series([widened], dtype="float32[pyarrow]")
    yield from_json("x", "FP32", [1, 1], Extent(8), [[widened]])


@pytest.mark.parametrize("separator", [None, "|"])
def test_a_float32_is_the_category_that_it_was_written_as(separator):
    read = reader(Sparse("x", separator, buckets=2**30))
    for text in ("0.1", "1e-05", "1234567.5", "16777215"):
        assert all(read(values) == read([text]) for values in as_float32(float(text)))
    for values in as_float32(123456789):
        with pytest.raises(BadRequest, match="'x' has ids that have lost digits"):
            read(values)
    assert read(from_json("x", "FP64", [1], Extent(8), [123456789.0])) == read(["123456789"])


def test_a_number_is_no_hexadecimal_value():
    read = reader(Sparse("x", spelling="hexadecimal", buckets=2**30))
    assert read([float("nan")]) == read([""]) != read(["10"])
    with pytest.raises(BadRequest, match="'x' is hexadecimal"):
        read(np.array([16]))


def test_decimal_commas_are_read_as_in_training():
    read = reader(Dense("x", "none"), decimal_commas=True)
    cells = {"4,5": 4.5, "1.234,5": 1234.5, "4.5": 4.5, "2,125": 2.125, 2.125: 2.125, "": 0}
    assert {cell: read([cell], ["7.25", "1,5"])[0] for cell in cells} == cells
    with pytest.raises(BadRequest, match=r"'x' has '2\.125', whose point may mark"):
        read(["2.125"])
    assert reader(Dense("x", "none", 2), decimal_commas=True)(["0,5 2"]) == [0.5, 2]
    with pytest.raises(BadRequest, match="'x', at index 0"):
        reader(Dense("x", "none"))(["4,5"])


def test_a_list_of_numbers_may_be_sent_as_text():
    read = reader(Dense("x", "none", 2))
    forms = ["1 0", ["1", ""], [1, None], [True, False], [np.float32(1), 0], np.array([1, 0])]
    assert all(read([cell], [other]) == [1, 0] for cell in forms for other in [*forms, None])


def test_a_neighbour_does_not_change_how_text_is_read():
    read = reader(Sparse("x", "|", buckets=2**30))
    assert read(["a\x1fb|c"], ["[d, e]"]) == read([["a\x1fb", "c"]])
    assert reader(Dense("x", "none"))(["-nan"], ["NA"]) == [0]
