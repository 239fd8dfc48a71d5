"""A run that is saved and loaded goes on as TorchRec's unbroken one does."""

import copy

import dynamic_ids
import pytest
import torch
import torchrec
from checkpointed import Ranker, assert_equal_weights, batches
from torch import nn
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    eager_step,
    fuse,
    random_bags,
    sharded_copy,
    table,
)

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def train(model, optimizer, some_batches):
    for batch in some_batches:
        eager_step(model, optimizer, batch)


def with_adagrad(model):
    fuse(torch.optim.Adagrad, model.tables, lr=0.1)
    return model, torch.optim.Adam(model.head.parameters(), lr=0.05)


def test_adagrad_saved_on_two_devices_goes_on_on_four_and_on_one(tmp_path):
    stock = Ranker()
    saved, unbroken = with_adagrad(sharded_copy(stock)), with_adagrad(stock)
    train(*saved, batches(3)[:2])
    train(*unbroken, batches(3))
    tpurec.save(tmp_path / "c", *saved, extra={"step": 2})
    for devices in (4, 1):
        with tpurec.use_devices(devices):
            resumed = with_adagrad(tpurec.shard(Ranker()))
            assert tpurec.load(tmp_path / "c", *resumed) == {"step": 2}
            train(*resumed, batches(3)[2:])
            assert_same_weights(resumed[0], stock)


def test_fused_adam_keeps_a_changed_rate_its_moments_and_its_count(tmp_path):
    every_row = bags(f=[[0, 1], [2, 3], [4, 5], [6, 7]])  # so that torch's Adam is the oracle
    stock = Ranker([table()])
    saved, resumed = sharded_copy(stock), sharded_copy(Ranker([table()]))
    fuse(torch.optim.Adam, stock, saved, resumed, lr=0.1)
    for model in (stock, saved):
        model(every_row).backward()
        for parameter in model.parameters():
            parameter._in_backward_optimizers[0].param_groups[0]["lr"] = 0.01
    view = resumed.tables.fused_optimizer
    tpurec.save(tmp_path, saved)
    tpurec.load(tmp_path, resumed)
    assert view.param_groups[0]["lr"] == 0.01
    assert_close(view.state_dict(), saved.tables.fused_optimizer.state_dict())
    for model in (stock, resumed):
        model(every_row).backward()
    assert_same_weights(resumed, stock)


@pytest.mark.filterwarnings("ignore:tpurec has no formula")
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5),
        lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.1, initial_accumulator_value=0.5),
        lambda p: torch.optim.NAdam(p, 0.1),  # which torch steps on the host
    ],
    ids=["momentum", "adagrad", "nadam"],
)
def test_an_ordinary_optimizer_is_rolled_back(make, steps_before, tmp_path):
    stock = Ranker()
    ours = sharded_copy(stock)
    optimizer, data = make(ours.parameters()), batches(3)
    train(ours, optimizer, data[:steps_before])
    tpurec.save(tmp_path, ours, optimizer)
    train(ours, optimizer, data[:1])
    tpurec.load(tmp_path, ours, optimizer)
    train(ours, optimizer, data[steps_before:])
    train(stock, make(stock.parameters()), data)
    assert_same_weights(ours, stock, atol=1e-5)


def test_state_moves_between_stock_and_sharded_models(tmp_path):
    def with_momentum(model):
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5)

    stock, ours, back = (with_momentum(m) for m in (Ranker(), sharded_copy(Ranker()), Ranker()))
    first, second, third = batches(3)
    train(*stock, [first])
    for source, target, batch in ((stock, ours, second), (ours, back, third)):
        tpurec.save(tmp_path, *source)
        tpurec.load(tmp_path, *target)
        train(*target, [batch])
    train(*stock, [second, third])
    assert_same_weights(back[0], stock[0])


def test_torchrecs_wrappers_keep_their_place_in_a_warm_up(tmp_path):
    def wrapped(model):
        def keyed(module, kind):
            return KeyedOptimizerWrapper(dict(module.named_parameters()), lambda p: kind(p, 0.1))

        dense = GradientClippingOptimizer(
            keyed(model.head, torch.optim.Adam), GradientClipping.VALUE, 0.1
        )
        both = CombinedOptimizer([dense, keyed(model.tables, torch.optim.Adagrad)])
        return model, WarmupOptimizer(both, [WarmupStage(WarmupPolicy.LINEAR, 8, 0.1)], lr=0.3)

    stock = Ranker()
    saved, resumed = wrapped(sharded_copy(stock)), wrapped(sharded_copy(Ranker()))
    train(*saved, batches(4)[:2])
    tpurec.save(tmp_path, *saved)
    tpurec.load(tmp_path, *resumed)
    train(*resumed, batches(4)[2:])
    train(*wrapped(stock), batches(4))
    assert_same_weights(resumed[0], stock)


def test_a_compiled_step_repeats_itself_exactly_after_a_save_in_the_background(tmp_path):
    model, optimizer = with_adagrad(sharded_copy(Ranker()))
    step, (first, second) = tpurec.compile(model, optimizer), batches(2)
    step(first)
    pending = tpurec.save(tmp_path, model, optimizer, wait=False)
    losses = [step(second).item() for _ in range(2)]
    unbroken = copy.deepcopy(model)
    pending.wait()
    tpurec.load(tmp_path, model, optimizer)
    assert [step(second).item() for _ in range(2)] == losses
    assert_equal_weights(model, unbroken)


@pytest.mark.parametrize("collection", [torchrec, tpurec])
def test_a_model_on_the_meta_device_is_given_memory(collection, tmp_path):
    stock = Ranker()
    optimizer = torch.optim.Adagrad(stock.parameters(), 0.1)
    train(stock, optimizer, batches(1))
    tpurec.save(tmp_path, stock, optimizer)
    model = Ranker(device=torch.device("meta"), collection=collection.EmbeddingBagCollection)
    resumed = torch.optim.Adagrad(model.parameters(), 0.7)
    tpurec.load(tmp_path, model, resumed)
    train(stock, optimizer, batches(1))
    train(model, resumed, batches(1))
    assert_same_weights(model, stock)


def test_a_model_on_the_tpu_device(emulated_tpu, tmp_path):
    def on_tpu(model):
        return model.to("tpu"), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    stock, (first, second) = Ranker(), batches(2)
    saved, resumed = on_tpu(sharded_copy(stock)), on_tpu(sharded_copy(Ranker()))
    train(*saved, [first])
    tpurec.save(tmp_path, *saved)
    tpurec.load(tmp_path, *resumed)
    train(*resumed, [second])
    train(stock, torch.optim.SGD(stock.parameters(), 0.1, momentum=0.9), [first, second])
    assert_same_weights(resumed[0].cpu(), stock, atol=1e-5)


class Odd(nn.Module):
    """No collection, and every kind of entry that a state dict may have."""

    def __init__(self, scale):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.notes, self.loads = {("a", 1): [scale, torch.ones(2) * scale], "b": None}, 0
        for name, value in {
            "ids": torch.tensor([2**62 + 1, -(2**40)]) * scale,
            "IDS": torch.tensor(2**53 + 1) * scale,
            "a/b c": torch.tensor([[1 / 3, torch.inf]], dtype=torch.float64).T * scale,
            "half": torch.tensor([1.5]).bfloat16() * scale,
            "flags": torch.tensor([scale > 0]),
            "none": torch.empty(0, 3),
            "phase": torch.tensor(1j) * scale,
        }.items():
            self.register_buffer(f"_{name}", value)
        self.register_load_state_dict_post_hook(lambda m, _: setattr(m, "loads", m.loads + 1))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_other_modules_entries_come_back_exactly_and_through_their_hooks(tmp_path):
    saved, loaded = Odd(1), Odd(-1)
    saved.norm(torch.randn(3, 2))
    tpurec.save(tmp_path, torch.compile(saved, backend="eager"))
    assert tpurec.load(tmp_path, loaded) is None
    assert_equal_weights(loaded, saved)
    assert loaded.loads == 1


def test_id_mappings_go_on_from_between_two_evictions(tmp_path):
    saved, resumed = (tpurec.shard(dynamic_ids.Model(device=d)) for d in ("cpu", "meta"))
    data = [random_bags(dynamic_ids.FEATURES, rows=2**60) for _ in range(4)]
    saved(data[0])
    tpurec.save(tmp_path, saved)
    tpurec.load(tmp_path, resumed)
    for batch in data[1:]:
        assert torch.equal(resumed(batch)[2], saved(batch)[2])
    assert_equal_weights(resumed, saved)
