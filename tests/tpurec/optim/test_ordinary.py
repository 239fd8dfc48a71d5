import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torchrec import DataType, optim
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    fuse,
    loss_of,
    random_bags,
    table,
    twins,
    weight_of,
)

import tpurec
from tpurec.tensors.gradient import RowGradient
from tpurec.tensors.sources import Constant
from tpurec.tensors.stored import StoredRows


def accumulated(module, optimizer, batches):
    optimizer.zero_grad(set_to_none=False)
    for features in batches:
        loss_of(module, features).backward()
    optimizer.step()


def never_zeroed(module, optimizer, batches):
    loss_of(module, batches[0]).backward()
    optimizer.step()


def after_backward(change):
    def habit(module, optimizer, batches):
        module.zero_grad()
        sum(loss_of(module, features) for features in batches).backward()
        result = change(list(module.parameters()))
        optimizer.step()
        return result

    return habit


def with_closure(module, optimizer, batches):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(module, batches[0])
        loss.backward()
        return loss

    return optimizer.step(closure)


def scaled(module, optimizer, batches):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for features, factor in zip(batches, (1, float("inf")), strict=True):  # the second is skipped
        optimizer.zero_grad()
        scaler.scale(loss_of(module, features) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def scheduled(module, optimizer, batches):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accumulated(module, optimizer, batches)
    scheduler.step()


def keyed(module, optimizer, batches):
    wrapper = optim.KeyedOptimizerWrapper(dict(module.named_parameters()), lambda _: optimizer)
    wrapper.init_state()
    clipping = optim.GradientClippingOptimizer(wrapper, optim.GradientClipping.NORM, 0.5)
    accumulated(module, optim.CombinedOptimizer([clipping]), batches)


def halve_in_place(parameters):
    for parameter in parameters:
        parameter.grad.data.div_(2)
        parameter.grad = parameter.grad / 2


SPARSE_HABITS = {
    "accumulated": accumulated,
    "never zeroed": never_zeroed,
    "norm": after_backward(lambda p: clip_grad_norm_(p, 0.5)),
    "foreach norm": after_backward(lambda p: clip_grad_norm_(p, 0.5, foreach=True)),
    "max norm": after_backward(lambda p: clip_grad_norm_(p, 0.5, float("inf"))),
    "value": after_backward(lambda p: clip_grad_value_(p, 0.5)),
    "foreach value": after_backward(lambda p: clip_grad_value_(p, 0.5, foreach=True)),
    "halved": after_backward(halve_in_place),
    "closure": with_closure,
    "scaler": scaled,
    "scheduler": scheduled,
    "keyed": keyed,
}
DENSE_HABITS = {
    "row zeroed": after_backward(lambda p: p[0].grad[2].zero_().sum()),
    "noise": after_backward(lambda p: p[0].grad.add_(0.5).sum()),
    "replaced": after_backward(lambda p: setattr(p[0], "grad", torch.ones(8, 4))),
}


def train_both(make_optimizer, habit):
    stock, ours = twins([table(), table("u", features="fg")])
    optimizers = [make_optimizer(module.parameters()) for module in (stock, ours)]
    for _ in range(3):
        batches = [random_bags("fg", size=2) for _ in range(2)]
        expected, result = (
            habit(module, optimizer, batches)
            for module, optimizer in zip((stock, ours), optimizers, strict=True)
        )
        assert_close(result, expected)
    assert_same_weights(ours, stock)
    return stock, ours, *optimizers


@pytest.mark.parametrize("name", [*SPARSE_HABITS, *DENSE_HABITS])
def test_habits(name, monkeypatch):
    if name in SPARSE_HABITS:
        for source in (RowGradient, Constant):
            monkeypatch.setattr(source, "read", lambda _: pytest.fail("made a table-sized tensor"))
    habit = (SPARSE_HABITS | DENSE_HABITS)[name]
    train_both(lambda p: torch.optim.SGD(p, lr=0.02, momentum=0.5), habit)


@pytest.mark.usefixtures("large_tables")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, optim.RowWiseAdagrad])
def test_state_is_torchs_and_reloads(kind):
    stock, ours, theirs, optimizer = train_both(
        lambda p: kind(p, lr=0.1, weight_decay=0.1), accumulated
    )
    assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])
    assert_close(weight_of(ours).grad, weight_of(stock).grad, atol=1e-4)
    saved = copy.deepcopy(theirs.state_dict())
    for module, own in ((stock, theirs), (ours, optimizer)):
        accumulated(module, own, [bags(f=[[1]], g=[[2]])])
        own.load_state_dict(copy.deepcopy(saved))
        accumulated(module, own, [bags(f=[[1]], g=[[3]])])
    assert_same_weights(ours, stock)


def test_a_half_precision_tables_state_loads_without_loss():
    _, ours = twins([table(data_type=DataType.FP16)])
    first, second = (torch.optim.Adam(ours.parameters()) for _ in range(2))
    (1e-4 * loss_of(ours, bags(f=[[3]]))).backward()
    first.step()
    saved = copy.deepcopy(first.state_dict())
    second.load_state_dict(saved)
    assert saved["state"][0]["exp_avg_sq"][3].all()
    assert_close(second.state_dict()["state"], saved["state"], atol=0)


def test_optimizers_taking_turns_keep_their_own_state():
    stock, ours = twins()
    batches = [random_bags() for _ in range(6)]
    for module in (stock, ours):
        kinds = (torch.optim.Adam, torch.optim.Adam, torch.optim.Adagrad)
        optimizers = [kind(module.parameters(), lr=0.1) for kind in kinds]
        for optimizer, features in zip(optimizers * 2, batches, strict=True):
            accumulated(module, optimizer, [features])
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    "make",
    [torch.optim.Adadelta, lambda p: torch.optim.Adam(p, amsgrad=True, foreach=True)],
)
def test_other_optimizers_run_on_the_host_with_a_warning(make):
    with pytest.warns(UserWarning, match="copies each to the host"):
        train_both(make, accumulated)


def test_fused_and_frozen_tables_are_skipped():
    stock, ours = twins([table(), table("u"), table("v")])
    for module in (stock, ours):
        fuse(torch.optim.SGD, module.embedding_bags["t"], lr=0.1)
        weight_of(module, "u").requires_grad_(False)
        accumulated(module, torch.optim.AdamW(module.parameters(), lr=0.1), [bags(f=[[1, 2]])])
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("fused", [False, True])
def test_four_ids_change_four_rows_of_a_large_table(fused, monkeypatch):
    zeros = {"init_fn": torch.nn.init.zeros_}
    ours = tpurec.EmbeddingBagCollection([table(rows=2**20 + 1, width=16, **zeros)])
    with monkeypatch.context() as patch:
        for source in (RowGradient, Constant, StoredRows):
            patch.setattr(source, "read", lambda _: pytest.fail("made a table-sized tensor"))
        if fused:
            fuse(torch.optim.Adagrad, ours, lr=0.1)
        optimizer = torch.optim.Adagrad(ours.parameters(), lr=0.1)
        accumulated(ours, optimizer, [bags(f=[[0, 5], [70_000, 2**20]])])
    assert weight_of(ours).any(dim=1).nonzero().ravel().tolist() == [0, 5, 70_000, 2**20]


@pytest.mark.parametrize("g", [[[], [], []], [[], [2, 2], []], [[7], [], [0]]], ids=str)
def test_gradients_of_features_with_few_ids_or_none(g):
    stock, ours = twins([table(features="gf"), table("u", features="g")])
    for module in (stock, ours):
        loss_of(module, bags(f=[[], [], [2, 1]], g=g)).backward()
    for name in "tu":
        assert_close(weight_of(ours, name).grad, weight_of(stock, name).grad)
