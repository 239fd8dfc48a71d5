"""What a process holds does not grow with its steps. Objects are counted, since bytes are noisy."""

import gc

import jax
import pytest
import torch
import torchrec
from twins import dlrm, dlrm_batch, eager_step, fuse, sharded_copy, tables_of

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def held():
    gc.collect()
    return len(jax.live_arrays()), len(gc.get_objects())


def trainer(mode):
    model = sharded_copy(dlrm())
    if mode != "ordinary":
        fuse(torchrec.optim.RowWiseAdagrad, tables_of(model), lr=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if mode == "compiled":
        return tpurec.compile(model, optimizer)
    if mode == "no backward":
        return model
    called = torch.compile(model, backend="tpurec") if mode == "torch.compile" else model
    return lambda batch: eager_step(called, optimizer, batch)


@pytest.mark.parametrize("mode", ["fused", "ordinary", "no backward", "compiled", "torch.compile"])
def test_further_steps_hold_nothing_more(mode):
    step, batches, counts = trainer(mode), [dlrm_batch() for _ in range(3)], []
    for rounds in (5, 70):
        for batch in batches * rounds:
            step(batch.to(torch.device("cpu")))
        counts.append(held())
    (arrays, objects), (later_arrays, later_objects) = counts
    assert later_arrays <= arrays and later_objects < objects + 100


@pytest.mark.parametrize("mode", ["fused", "ordinary", "compiled"])
def test_a_model_that_is_dropped_frees_its_tables(mode):
    def table_arrays():
        gc.collect()
        return sum(array.ndim > 1 for array in jax.live_arrays())

    before, step = table_arrays(), trainer(mode)
    step(dlrm_batch())
    assert table_arrays() > before
    del step
    assert table_arrays() <= before
