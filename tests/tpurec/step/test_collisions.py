import copy

import pytest
import torch
from dynamic_ids import (
    Model,
    assert_same_results,
    assert_same_state,
    mappings_of,
    reset_as_sharded_torchrec,
    stream,
    weights_of,
)
from twins import assert_close, eager_step, fuse, sharded_copy

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla", "both_mappings")


def trainers(stock, **options):
    """A sharded twin with its compiled step, and the oracle's step."""
    ours = sharded_copy(stock)
    optimizer, theirs = (torch.optim.Adagrad(m.parameters(), 0.1) for m in (ours, stock))
    reset_as_sharded_torchrec(stock, theirs)
    step = tpurec.compile(ours, optimizer, **options)
    return ours, step, lambda *args: eager_step(stock, theirs, *args)


def test_a_run_maps_each_batch_once_and_never_ahead(log):
    stock = Model(pooled=False)
    ours, step, oracle = trainers(stock)
    batches = stream(30)
    for batch, result in zip(batches[:25], step.run(batches), strict=False):
        assert_same_results(result, oracle(batch))
        assert_same_state(ours, stock)
    for batch in batches[25:]:  # the first of these was prepared in vain
        assert_same_results(step(batch), oracle(batch))
    assert log == ["Compiling the step."]


def test_a_checkpoint_between_two_results_resumes_on_other_devices(tmp_path):
    stock, batches = Model(), stream(30)
    ours, step, oracle = trainers(stock)
    for batch, _ in zip(batches[:4], step.run(batches), strict=False):
        oracle(batch)
    run = step.run(batches[4:])
    next(run), oracle(batches[4])  # the next batch, at which both tables evict, is prepared
    tpurec.save(tmp_path / "checkpoint", ours, step.optimizer)
    with tpurec.use_devices(3):
        resumed = tpurec.shard(Model(device="meta"))
        optimizer = torch.optim.Adagrad(resumed.parameters())
        tpurec.load(tmp_path / "checkpoint", resumed, optimizer)
        results = tpurec.compile(resumed, optimizer).run(batches[5:])
        for batch, result in zip(batches[5:], results, strict=True):
            assert_same_results(result, oracle(batch))
    assert_same_state(resumed, stock)


def test_what_happens_between_two_results_counts():
    stock = Model()
    ours, step, oracle = trainers(stock)
    batches, others = stream(8), stream(8, seed=1)
    for number, result in enumerate(step.run(batches)):
        assert_same_results(result, oracle(batches[number]))
        if number % 3:
            ours.eval(), stock.eval()
            assert_same_results(step(others[number]), stock(others[number]))
            ours.train(), stock.train()
        else:
            assert_same_results(step(others[number]), oracle(others[number]))
    assert_same_state(ours, stock)


class Indexing(Model):
    def forward(self, features, index):
        loss, values, rows = super().forward(features)
        return loss, values[index + (loss < 0)], rows


def test_a_refused_batch_changes_neither_mapping_nor_rows():
    stock = Indexing()
    ours, step, oracle = trainers(stock)
    for batch in stream(7):
        with pytest.raises(KeyError, match="lacks feature 'c'"):
            step(batch.permute([0, 1]), torch.tensor([1]))
        with pytest.raises(IndexError, match="Nothing was updated"):
            step(batch, torch.tensor([99]))
        assert_same_state(ours, stock)
        assert_same_results(step(batch, torch.tensor([1])), oracle(batch, torch.tensor([1])))


def test_a_delayed_update_does_not_reach_the_rows_next_id(compilations):
    stock = Model()
    ours = sharded_copy(stock)
    fuse(torch.optim.SGD, ours, lr=0.1)
    mapping = mappings_of(stock)._managed_collision_modules["u"]
    batches, checked = stream(12), 0
    for number, _ in enumerate(tpurec.compile(ours).run(batches, stale_rows=True)):
        mappings_of(stock)(batches[number])
        if (rows := mapping.evict()) is not None:
            checked += len(rows)
            fresh = torch.linspace(-0.3, 0.5, 4).expand(len(rows), 4)
            assert_close(weights_of(ours)["u"].detach()[rows], fresh)
        if number == 5:
            compilations.clear()
        assert number < 6 or not compilations
    assert checked > 12


def test_what_a_compiled_step_cannot_repeat_is_refused():
    model, (batch,) = tpurec.shard(Model()), stream(1)
    fuse(torch.optim.SGD, model, lr=0.1)
    before = copy.deepcopy(model)
    for message, loss_fn in {
        "several times": lambda model, batch: model(batch)[0] + model(batch)[0],
        "open_slots": lambda model, batch: model(batch)[0] + mappings_of(model).open_slots()["t"],
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            tpurec.compile(model, loss_fn=loss_fn)(batch)
    assert_same_state(model, before)
    with pytest.raises(NotImplementedError, match=r"tpurec\.shard"):
        tpurec.compile(Model())(batch)
