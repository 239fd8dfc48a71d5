import numpy as np
import pyarrow as pa
import pytest

from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.fitting import fit
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import TableSource
from tpurec.training.inputs.shuffling import ShuffledBatches


def shuffled(rows, batch_size, seed=0):
    data = Dataset.of(TableSource("log", pa.table({"label": [0] * rows, "row": range(rows)})))
    encoding = fit(data, infer_columns(data, Choices(dense=("row",), transform="none"))).encoding
    return ShuffledBatches(data, encoding, batch_size, seed, shuffle_rows=8 * 11)


def numbers(batches, steps):
    return [rows.dense.ravel().astype(int).tolist() for rows in batches.read(steps)]


@pytest.fixture
def as_process(monkeypatch):
    def become(rank, count):
        monkeypatch.setattr(processes, "rank", lambda: rank)
        monkeypatch.setattr(processes, "count", lambda: count)

    return become


@pytest.mark.parametrize(("rows", "size"), [(203, 16), (200, 25), (101, 3), (5, 128), (1, 1)])
def test_a_steps_batch_is_the_same_from_any_start_and_on_any_processes(rows, size, as_process):
    batches = shuffled(rows, size)
    epoch = batches.steps_per_epoch
    whole = numbers(batches, range(2 * epoch))
    assert list(map(len, whole)) == list(map(batches.size_of, range(2 * epoch)))
    for start in (0, epoch):
        assert sorted(np.concatenate(whole[start : start + epoch])) == list(range(rows))
    for start in {1, epoch // 2, epoch - 1, epoch, 2 * epoch - 1}:
        assert numbers(batches, range(start, 2 * epoch)) == whole[start:]
    for count in (2, 3, 11):
        shares = []
        for rank in range(count):
            as_process(rank, count)
            shares.append(numbers(batches, range(2 * epoch)))
        assert [[row for own in step for row in own] for step in zip(*shares, strict=True)] == whole


def test_batches_draw_on_all_the_data_and_follow_seed_and_epoch():
    first, second = np.reshape(numbers(shuffled(800, 16), range(100)), (2, 50, 16))
    assert (first // 100 == np.repeat(range(8), 2)).all()
    assert (first != second).mean() > 0.8
    assert (first != numbers(shuffled(800, 16, seed=1), range(50))).mean() > 0.8


def test_a_process_reads_only_its_share(as_process, monkeypatch):
    batches, read, asked = shuffled(800, 16), TableSource.read, set()

    def noting(source, places, start, stop):
        asked.update(range(start, stop))
        return read(source, places, start, stop)

    monkeypatch.setattr(TableSource, "read", noting)
    as_process(1, 4)
    assert set(np.ravel(numbers(batches, range(50)))) == asked == set(range(200, 400))
