"""`load_moved` renumbers a table's rows as it loads them."""

from collections import Counter

import numpy as np
import pytest
import torch
import torchrec
from checkpointed import Ranker
from twins import fuse, sharded_copy, table

import tpurec
from tpurec.checkpoints.arrays import ChunkedArray
from tpurec.checkpoints.loading import load_moved
from tpurec.checkpoints.resizing import MovedRows

pytestmark = pytest.mark.usefixtures("quick_xla")

T, U = (f"tables.embedding_bags.{name}.weight" for name in "tu")


def build(rows, sharding="row_wise", width=4):
    model = sharded_copy(Ranker([table("t", rows, width), table("u", 11, 4, "g")]), sharding)
    fuse(torchrec.optim.RowWiseAdagrad, model.tables, initial_accumulator_value=0.5)
    return model


def sums_of(model):
    return {k: x["sum"] for k, x in tpurec.fused_optimizer(model).state_dict()["state"].items()}


def some_moves(seed):
    """Of 400 saved rows, a long run and some others are left out."""
    random = np.random.default_rng(seed)
    kept = np.flatnonzero((random.random(400) < 0.8) & ~np.isin(np.arange(400), range(90, 250)))
    is_new = random.permutation(len(kept) + 70) < 70
    sources = np.zeros(len(is_new), np.int64)
    sources[~is_new] = kept
    return MovedRows(sources, is_new)


@pytest.mark.parametrize(
    ("sharding", "is_large", "is_trained"),
    [("row_wise", True, True), ("column_wise", False, True), ("table_wise", True, False)],
)
def test_rows_move_with_their_state_and_each_chunk_is_read_once(
    sharding, is_large, is_trained, request, monkeypatch, tmp_path
):
    if is_large:
        request.getfixturevalue("large_tables")
    old, moved = build(400), some_moves(0)
    for sums in sums_of(old).values() if is_trained else ():
        sums.uniform_()
    tpurec.save(tmp_path, old, extra={"day": 1})
    new, reads, read = build(len(moved.sources), sharding), Counter(), ChunkedArray.__getitem__

    def counted(array, rows):
        if rows is not ...:
            assert rows in array.blocks()
            reads[array.folder.name, rows.start] += 1
        return read(array, rows)

    monkeypatch.setattr(ChunkedArray, "__getitem__", counted)
    assert load_moved(tmp_path, new, None, {T: moved}) == {"day": 1}
    assert max(reads.values()) <= 2  # the other is for its checksum
    expected = {key: value[...] for key, value in old.state_dict().items()}
    expected[T] = expected[T][moved.sources]
    torch.testing.assert_close(dict(new.state_dict()), expected, rtol=0, atol=0)
    sums = sums_of(old)[T][...][moved.sources]
    sums[moved.is_new] = 0.5
    assert sums_of(new)[T].equal(sums) and sums_of(new)[U].equal(sums_of(old)[U])


def test_moves_that_do_not_fit_are_refused_and_the_rest_is_strict(tmp_path):
    tpurec.save(tmp_path, build(8))
    good = MovedRows(np.array([0, 0, 7]), np.array([False, True, False]))
    for message, model, moves in [
        ("Cannot move the rows of", build(3), {"head.weight": good}),
        ("has 4 rows", build(4), {T: good}),
        ("among its 8 saved rows", build(3), {T: good._replace(sources=np.array([0, 0, 8]))}),
        ("0 for new rows", build(3), {T: good._replace(sources=np.array([0, 1, 7]))}),
        ("Shapes differ", build(3, width=8), {T: good}),
        ("Shapes differ", build(3), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            load_moved(tmp_path, model, None, moves)
