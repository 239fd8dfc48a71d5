import copy

import pytest
import torch
import torchrec
from torch.utils.checkpoint import checkpoint
from torchrec import DataType, optim
from torchrec.optim import RowWiseAdagrad
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    fuse,
    loss_of,
    numbered,
    random_bags,
    table,
    twins,
    weight_of,
)

import tpurec


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_gradients_are_not_scaled_by_the_device_count(devices):
    with tpurec.use_devices(devices):
        _, ours = twins([table(init_fn=torch.nn.init.zeros_)])
    fuse(torch.optim.SGD, ours, lr=1)
    ours(bags(f=[[0], [1], [2], [3]])).values().backward(torch.full((4, 4), 0.5))
    assert weight_of(ours)[:, 0].tolist() == [-0.5] * 4 + [0] * 4


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_rowwise_adagrad_and_gradients_of_weights(devices, weighted):
    with tpurec.use_devices(devices):
        stock, ours = twins(
            [table(), table("u", features="fg")],
            ["column_wise", "data_parallel"],
            is_weighted=weighted,
        )
    fuse(RowWiseAdagrad, stock, ours, lr=0.1)
    for _ in range(3):
        features = random_bags("fg", weighted=True)
        gradients = []
        for module in (stock, ours):
            own = copy.deepcopy(features)
            own.weights().requires_grad_()
            loss_of(module, own).backward()
            gradients.append(own.weights().grad)
        assert_close(gradients[1], gradients[0])
    assert_same_weights(ours, stock)


def test_a_table_can_be_frozen_and_thawed():
    stock, ours = twins([table(), table("u")])
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1, lr_decay=0.5)
    for trains in (False, True, False):
        before = weight_of(ours).clone()
        for module in (stock, ours):
            weight_of(module).requires_grad_(trains)
            loss_of(module, bags(f=[[1, 2]])).backward()
        assert torch.equal(weight_of(ours), before) != trains
        assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": 1, "max_gradient": 0.1}, 2.9),
        ({"learning_rate": 1, "gradient_clipping": True, "max_gradient": 0.1}, 2.9),
        ({"lr": 1, "gradient_clipping": True}, 2.0),
    ],
)
def test_gradient_clipping(options, expected):
    _, ours = twins([table(init_fn=numbered)])
    fuse(optim.SGD, ours, **options)
    ours(bags(f=[[3]])).values().backward(torch.full((1, 4), 5.0))
    assert weight_of(ours)[3].tolist() == pytest.approx([expected] * 4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (RowWiseAdagrad, {"max_norm": 1.0}, "max_norm"),
        (optim.Adam, {"momentum": 0.5}, "momentum"),
        (torch.optim.Adam, {"amsgrad": True}, "amsgrad"),
        (torch.optim.Adadelta, {}, "no formula for Adadelta"),
        (optim.LarsSGD, {}, "no formula for LarsSGD"),
    ],
)
def test_an_option_is_never_accepted_and_ignored(kind, options, message):
    _, ours = twins()
    fuse(kind, ours, **options)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=message):
            ours(bags(f=[[1]]))


def test_two_optimizers_on_one_table_are_refused():
    _, ours = twins()
    fuse(torch.optim.SGD, ours, ours, lr=0.1)
    with pytest.raises(NotImplementedError, match="2 optimizers"):
        ours(bags(f=[[1]]))


def test_half_batches_before_one_backward_give_the_full_batch_step():
    stock, ours = twins()
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    loss_of(stock, bags(f=[[1, 2], [2, 3]])).backward()
    (loss_of(ours, bags(f=[[1, 2]])) + loss_of(ours, bags(f=[[2, 3]]))).backward()
    assert_same_weights(ours, stock)


def penalised(module, features):
    (loss_of(module, features) + weight_of(module).square().sum()).backward()


def masked_by_hook(module, features):
    hook = weight_of(module).register_hook(lambda gradient: gradient * torch.arange(8)[:, None])
    loss_of(module, features).backward()
    hook.remove()


def checkpointed(module, features):
    checkpoint(lambda: loss_of(module, features), use_reentrant=False).backward()


def only_other_gradients(module, features):
    weights = features.weights().clone().requires_grad_()
    own = torchrec.KeyedJaggedTensor(["f"], features.values(), weights, features.lengths())
    torch.autograd.grad(loss_of(module, own), weights)


def failed_backward(module, features):
    weights = features.weights().clone().requires_grad_()
    values = module(features).values()
    values.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (values.sum() + weights.sum()).backward()


@pytest.mark.parametrize(
    "habit", [penalised, masked_by_hook, checkpointed, only_other_gradients, failed_backward]
)
def test_autograd_habits(habit):
    stock, ours = twins(is_weighted=True)
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    for _ in range(2):
        features = random_bags(weighted=True)
        for module in (stock, ours):
            habit(module, features)
            loss_of(module, features).backward()
    assert weight_of(ours).grad is None
    assert_same_weights(ours, stock)


@pytest.mark.usefixtures("large_tables")
def test_an_optimizer_attached_later_restacks_the_tables():
    stock, ours = twins([table(rows=50), table("u", rows=50)])
    fuse(torch.optim.Adagrad, stock.embedding_bags["u"], ours.embedding_bags["u"], lr=0.1)
    for module in (stock, ours):
        loss_of(module, bags(f=[[1, 49]])).backward()
        weight_of(module).grad = None
        fuse(torch.optim.Adagrad, module.embedding_bags["t"], lr=0.3)
        loss_of(module, bags(f=[[1, 2]])).backward()
    assert len(ours.store.layout().engines) == 1
    assert_same_weights(ours, stock)


def warm_up(fused):
    stages = [optim.WarmupStage(optim.WarmupPolicy.LINEAR, max_iters=4, value=0.1)]
    wrapper = optim.WarmupOptimizer(optim.CombinedOptimizer([fused]), stages, lr=0.5)
    return wrapper, lambda: None


def decay(fused):
    combined = optim.CombinedOptimizer([fused])
    return combined, torch.optim.lr_scheduler.ExponentialLR(combined, 0.5).step


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("schedule", [warm_up, decay])
def test_learning_rates_change_without_a_recompile(schedule, compiled, compilations, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")  # so that eager steps have programs too
    stock, ours = twins()
    fuse(RowWiseAdagrad, ours, lr=0.5)
    plain = optim.KeyedOptimizerWrapper(
        dict(stock.named_parameters()), lambda p: RowWiseAdagrad(p, 0.5)
    )
    (theirs, advance_theirs), (fused, advance) = schedule(plain), schedule(ours.fused_optimizer)
    step = tpurec.compile(ours, fused, loss_fn=loss_of)
    for index in range(4):
        features = random_bags()
        theirs.zero_grad()
        loss_of(stock, features).backward()
        theirs.step()
        advance_theirs()
        if compiled:
            step(features)
        else:
            loss_of(ours, features).backward()
            fused.step()
        advance()
        if index == 0:
            compilations.clear()
    assert not compilations
    assert_same_weights(ours, stock)
    key = "embedding_bags.t.weight"
    assert_close(fused.state_dict()["state"][key], theirs.state_dict()["state"][key])


def test_fused_state_and_learning_rate_load_under_another_plan():
    _, ours = twins(sharding="column_wise")
    with tpurec.use_devices(3):
        _, resumed = twins()
    fuse(optim.PartialRowWiseAdam, ours, resumed, lr=0.1)
    loss_of(ours, bags(f=[[1, 2]])).backward()
    ours.fused_optimizer.param_groups[0]["lr"] = 0.01
    for module in (ours, resumed):
        module.fused_optimizer.save_param_groups(True)
    resumed.load_state_dict(ours.state_dict())
    resumed.fused_optimizer.load_state_dict(copy.deepcopy(ours.fused_optimizer.state_dict()))
    for module in (ours, resumed):
        loss_of(module, bags(f=[[2, 3]])).backward()
    assert_same_weights(resumed, ours)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize(("data_type", "gap"), [(DataType.FP16, 2**-10), (DataType.BF16, 2**-7)])
def test_stochastic_rounding_keeps_small_updates_on_average(data_type, gap, kernels, monkeypatch):
    monkeypatch.setenv("TPUREC_KERNELS", kernels)
    ones = {"data_type": data_type, "init_fn": torch.nn.init.ones_}
    ours = tpurec.EmbeddingBagCollection([table(name, 64, 64, **ones) for name in "tu"])
    fuse(optim.SGD, ours.embedding_bags["t"], lr=gap / 8)
    fuse(optim.SGD, ours.embedding_bags["u"], lr=gap / 8, stochastic_rounding=False)
    for _ in range(4):
        (-ours(bags(f=[[row] for row in range(64)])).values()).sum().backward()
    steps = (weight_of(ours).float() - 1) / gap
    assert steps.mean().item() == pytest.approx(0.5, abs=0.04)
    assert steps.std().item() == pytest.approx((4 * 7 / 64) ** 0.5, abs=0.05)  # independent draws
    assert (weight_of(ours, "u") == 1).all()


def test_betas_that_an_optimizer_has_no_use_for_are_warned_of():
    stock, ours = twins()
    fuse(torchrec.optim.RowWiseAdagrad, stock, ours, lr=0.1, beta1=0.9, beta2=0.5)
    with pytest.warns(UserWarning, match="no use for beta1 and beta2"):
        for tables in (stock, ours):
            loss_of(tables, bags(f=[[1, 2]])).backward()
    assert_same_weights(ours, stock)
