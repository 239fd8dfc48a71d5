"""`run` gives what a loop gives, and leaves a whole model however it ends."""

import copy
import math
import signal
import threading
from itertools import starmap

import jax
import pytest
import torch
import torchrec
from torch import nn
from torchrec import optim
from twins import assert_close, assert_same_weights, bags, eager_step, fuse, sharded_copy, table

import tpurec
from tpurec.embeddings.kernels.cpu import jagged
from tpurec.embeddings.lookup.router import Router
from tpurec.embeddings.store import TableStore
from tpurec.step.call.launch import Launch

pytestmark = pytest.mark.usefixtures("quick_xla")

ahead = pytest.mark.parametrize("ahead", [False, True], ids=["run", "ahead"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.small = torchrec.EmbeddingBagCollection([table()]), nn.Embedding(3, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, features, index):
        self.calls += 1
        return (self.tables(features).values() * self.small(index) - self.calls).square().mean()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3)


def pair(make=adam, **options):
    stock = Model()
    ours = sharded_copy(stock)
    theirs, optimizer = make(stock), make(ours)
    return stock, theirs, ours, optimizer, tpurec.compile(ours, optimizer, **options)


def batch(number, index=0):
    return bags(f=[[number % 8], [1, 2]]), torch.tensor([index, number % 3])


def assert_alike(stock, theirs, ours, optimizer):
    assert_same_weights(ours, stock, atol=1e-5)
    expected = theirs.state_dict()["state"]
    for index, state in optimizer.state_dict()["state"].items():
        if expected:
            assert_close(state, expected[index], atol=1e-5)
        else:  # tables get their state before the first step
            assert state["step"] == 0


@ahead
def test_changes_by_the_loader_apply_in_time_and_by_the_loop_when_promised(ahead):
    def batches(model, optimizer):
        for number in range(6):
            if number % 2:
                model.calls.zero_()
                optimizer.param_groups[0]["lr"] /= 2
            yield batch(number)

    *twins, step = stock, theirs, ours, optimizer, _ = pair()
    losses = []
    for loss in step.run(batches(ours, optimizer), ahead=ahead):
        losses.append(loss)
        ours.small.requires_grad_(len(losses) < 2)
    for number, arguments in enumerate(batches(stock, theirs)):
        stock.small.requires_grad_(number < 2 + ahead)
        assert_close(losses[number], eager_step(stock, theirs, *arguments))
    assert_alike(*twins)


@pytest.mark.parametrize(("size", "view"), [(5000, torch.detach), (2, torch.Tensor.numpy)])
def test_a_batch_that_is_changed_after_it_was_prepared_is_prepared_again(size, view):
    step, batches = tpurec.compile(nn.Identity().eval()), [torch.zeros(size) for _ in range(4)]
    for number, result in enumerate(step.run(batches)):
        assert result.tolist() == [number] * size
        for later in map(view, batches):
            later += 1


def warming(model):
    keyed = optim.KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.SGD)
    return optim.WarmupOptimizer(keyed, [optim.WarmupStage(optim.WarmupPolicy.LINEAR, 8, 0.2)])


@pytest.mark.parametrize("make", [warming, adam])
@pytest.mark.parametrize("index", [0, 3], ids=["good", "refused"])
def test_a_checkpoint_from_the_body_of_a_run_ahead_is_of_one_step(make, index, tmp_path):
    stock, theirs, ours, optimizer, step = pair(make)
    results = step.run([batch(0), batch(1, index), batch(2)], ahead=True)
    next(results)
    tpurec.save(tmp_path / "saved", ours, optimizer)
    results.close()
    results = step.run(map(batch, range(3)), ahead=True)
    next(results)
    tpurec.load(tmp_path / "saved", ours, optimizer)
    results.close()
    for arguments in [batch(0), *([] if index else [batch(1)])]:
        eager_step(stock, theirs, *arguments)
    assert_close(step(*batch(5)), eager_step(stock, theirs, *batch(5)))
    assert_same_weights(ours, stock, atol=1e-5)


@ahead
def test_what_a_hook_sets_after_a_step_applies_to_the_next(ahead):
    model, scale = nn.Linear(1, 1), [1.0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    optimizer.register_step_post_hook(lambda *_: scale.append(3 - scale.pop()))
    step = tpurec.compile(model, optimizer, loss_fn=lambda m, x: 0 * m(x) + scale[0])
    assert [int(loss) for loss in step.run([torch.ones(1)] * 4, ahead=ahead)] == [1, 2, 1, 2]


def test_loading_into_a_frozen_copy_drops_no_gradient():
    model = nn.ModuleList([sharded_copy(Model()), sharded_copy(Model()).requires_grad_(False)])
    step = tpurec.compile(model, adam(model[0]), loss_fn=lambda m, *x: m[0](*x), accumulate=2)
    for number in range(2):
        model[1].load_state_dict(model[0].state_dict())
        step(*batch(number))
    assert not torch.equal(model[0].small.weight, model[1].small.weight)


READERS = {
    "tensor": lambda model: torch.tensor(model[1].weight),
    "number": lambda model: torch.full([1], model[0].num_batches_tracked),
    "script": lambda model: torch.jit.script(model)(torch.ones(2, 2)),
    "compile": lambda model: torch.compile(model, backend="eager")(torch.ones(2, 2)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.filterwarnings("ignore")
def test_trained_weights_are_current_for_readers_that_bypass_their_class(read):
    stock, x = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)), torch.randn(4, 2)
    ours = copy.deepcopy(stock)
    theirs, optimizer = adam(stock), adam(ours)
    step = tpurec.compile(ours, optimizer, loss_fn=lambda m, x: m(x).square().sum())
    for _ in range(2):
        step(x), eager_step(lambda: stock(x).square().sum(), theirs)
    assert_close(read(ours.eval()), read(stock.eval()))


@ahead
def test_a_warm_up_keeps_its_schedule(ahead):
    stock, theirs, ours, _, step = pair(warming)
    losses = list(step.run(map(batch, range(5)), ahead=ahead))
    assert_close(losses, [eager_step(stock, theirs, *batch(number)) for number in range(5)])
    assert_same_weights(ours, stock)


@ahead
@pytest.mark.parametrize("good", [0, 2])
def test_a_refused_batch_and_those_after_it_change_nothing(ahead, good):
    *twins, step = stock, theirs, *_ = pair()
    batches = [*map(batch, range(good)), batch(0, index=3), batch(1), batch(2)]
    results = step.run(batches, ahead=ahead)
    for arguments in batches[:good]:
        assert_close(next(results), eager_step(stock, theirs, *arguments))
    with pytest.raises(IndexError, match=r"out of range.*self.small\(index\)"):
        next(results)
    assert_alike(*twins)
    assert_close(step(*batch(5)), eager_step(stock, theirs, *batch(5)))
    assert_alike(*twins)


@ahead
def test_a_stop_iteration_of_the_models_own_is_not_the_end_of_the_data(ahead):
    step = tpurec.compile(nn.Identity(), loss_fn=lambda m, x: x * next(m.parameters()))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(step.run([torch.ones(1)], ahead=ahead))


@ahead
def test_the_next_batch_is_packed_while_the_program_runs(ahead, monkeypatch):
    *_, step = pair()
    [step(*batch(0)) for _ in range(2)]
    packed, dispatch, pack = threading.Semaphore(0), Launch._dispatch, Router._pack_at
    in_time = []

    def waiting(self, *args):
        if not in_time:  # the first program ends only once the second batch is packed
            in_time.append(packed.acquire(timeout=60) and packed.acquire(timeout=60))
        dispatch(self, *args)

    def packing(*args, **kwargs):
        buffers = pack(*args, **kwargs)
        packed.release()
        return buffers

    monkeypatch.setattr(Launch, "_dispatch", waiting)
    monkeypatch.setattr(Router, "_pack_at", packing)
    assert len(list(step.run(map(batch, range(3)), ahead=ahead))) == 3
    assert in_time == [True]
    assert 0 < step.idle_share < 1


def test_dense_weights_stay_on_the_devices_between_steps(monkeypatch):
    *_, step = pair()
    step(*batch(0))
    for function in ("to_numpy", "_overwrite"):
        monkeypatch.setattr(f"tpurec.dense.residence.{function}", None)
    assert all(step(*batch(number)).isfinite() for number in range(3))


@pytest.mark.parametrize("way", ["call", "run", "ahead"])
def test_ctrl_c_between_donation_and_commit_leaves_the_step_after(way, monkeypatch, tmp_path):
    *twins, step = stock, theirs, ours, optimizer, _ = pair()
    step(*batch(0))
    replace = TableStore.replace_arrays

    def interrupted(self, arrays):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        replace(self, arrays)

    monkeypatch.setattr(TableStore, "replace_arrays", interrupted)
    batches = list(map(batch, range(1, 50)))
    results = starmap(step, batches) if way == "call" else step.run(batches, ahead=way == "ahead")
    with pytest.raises(KeyboardInterrupt):
        list(results)
    tpurec.save(tmp_path / "saved", ours, optimizer)
    assert int(ours.calls) >= 2
    for number in range(int(ours.calls)):
        eager_step(stock, theirs, *batch(number))
    assert_alike(*twins)


def test_ctrl_c_in_a_capture_comes_between_two_operators():
    def forward(model, x):
        signal.raise_signal(signal.SIGINT)
        reached.append("Python")
        reached.append(model(x))

    model, reached = nn.Linear(1, 1), []
    with pytest.raises(KeyboardInterrupt):
        tpurec.compile(model, loss_fn=forward)(torch.ones(1))
    assert reached == ["Python"] and type(model(torch.ones(1))) is torch.Tensor


@pytest.mark.parametrize(
    ("exchange", "module", "name"),
    [("padded", jax, "block_until_ready"), ("auto", jagged, "group_bags")],
    ids=["program", "inline"],
)
def test_ctrl_c_in_an_eager_update_leaves_the_table_whole(exchange, module, name, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", exchange)
    stock = torchrec.EmbeddingBagCollection([table()])
    ours, features = sharded_copy(stock), bags(f=[[1], [2]])
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    called = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *x: signal.raise_signal(signal.SIGINT) or called(*x))
    loss = ours(features).values().sum()
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    monkeypatch.undo()
    stock(features).values().sum().backward()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("load", ["checkpoint", "state dict"])
@pytest.mark.parametrize("held_by", ["accumulate", "stale_rows"])
def test_loading_drops_gradients_that_are_held(held_by, load, tmp_path):
    def loss_fn(model, features, index, scale):
        return model(features, index) * scale

    options = {"loss_fn": loss_fn, "accumulate": 1 + (held_by == "accumulate")}
    stock, theirs, ours, optimizer, step = pair(
        lambda m: torch.optim.SGD(m.parameters()), **options
    )
    tpurec.save(tmp_path / "saved", ours, optimizer)
    scales = [math.nan, 1.0, 1.0][: options["accumulate"] + 1]
    batches = [(*batch(0), torch.tensor(scale)) for scale in scales]
    for loss in step.run(batches, stale_rows=held_by == "stale_rows"):
        if loss.isnan() and load == "checkpoint":
            tpurec.load(tmp_path / "saved", ours, optimizer)
        elif loss.isnan():
            ours.load_state_dict(stock.state_dict())
    (sum(stock(*batch(0)) for _ in scales[1:]) / len(scales[1:])).backward()
    theirs.step()
    assert_same_weights(ours, stock)


def test_the_norm_is_that_of_the_ids_as_they_were_given():
    stock, theirs, ours, _, step = pair(accumulate=2, max_grad_norm=0.1)
    features, index = batch(0)

    def refilled():
        for ids in ([1, 1, 1], [1, 2, 3]):
            features.values().copy_(torch.tensor(ids))
            yield features, index

    assert step.grad_norm is None
    list(step.run(refilled()))
    (sum(stock(*copy.deepcopy(arguments)) for arguments in refilled()) / 2).backward()
    assert_close(step.grad_norm, nn.utils.clip_grad_norm_(stock.parameters(), 0.1))
    theirs.step()
    assert_same_weights(ours, stock, atol=1e-5)


def test_the_programs_parts_are_named_for_the_profiler():
    *_, step = pair(max_grad_norm=1.0)
    text = step.lower(*batch(0)).as_text(debug_info=True)
    for scope in ("lookup", "jvp(tower)", "clipping", "table_update", "dense_update"):
        assert f"/{scope}/" in text


def test_a_model_that_reads_all_its_attributes_is_not_captured_again_for_each_run(caplog):
    class Reflective(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).sum() * vars(self)["in_features"]

    model = Reflective(2, 1)
    step = tpurec.compile(model, adam(model))
    with caplog.at_level("INFO", "tpurec"):
        for _ in range(2):
            list(step.run([(torch.ones(2, 2),)] * 2, ahead=True))
        step(torch.ones(2, 2))
        assert "changed" not in caplog.text
        model.in_features = 3
        step(torch.ones(2, 2))
        assert "in_features changed" in caplog.text
