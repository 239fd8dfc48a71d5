"""What export would silently get wrong is either right, or refused."""

import copy
import random

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from twins import assert_close, assert_same_weights, eager_step, random_bags, sharded_copy, table

import tpurec


class Model(nn.Module):
    def __init__(self, tower):
        super().__init__()
        self.tables = torchrec.EmbeddingBagCollection([table()])
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.small = nn.Embedding(3, 4)
        self.tower, self.temperature = tower, 1.0

    def forward(self, features, extra):
        return self.tower(self, self.tables(features).values(), features, extra).square().mean()


def build(tower):
    stock = Model(tower)
    ours = sharded_copy(stock)
    options = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
    theirs, optimizer = (torch.optim.SGD(model.parameters(), **options) for model in (stock, ours))
    return stock, theirs, ours, tpurec.compile(ours, optimizer)


def without_gradient(m, x, *_):
    with torch.no_grad():
        target = m.b(x)
    return m.a(x) - target


class Reversed(torch.autograd.Function):
    """Turns the gradient of `x` round, and gives `unreached` none."""

    @staticmethod
    def forward(ctx, x, unreached, factor):
        ctx.factor, ctx.mask = factor, x > 0
        ctx.save_for_backward(unreached)
        return x.view_as(x), x.argmax(1, keepdim=True), x + unreached

    @staticmethod
    def backward(ctx, first, _, second):
        return -ctx.factor * first * ctx.mask + second * ctx.saved_tensors[0], None, None


def averaging(m, x, *_):
    mean, seen = m.norm.running_mean, m.norm.running_var.detach()
    mean.data.mul_(0.5).add_(x.detach().mean(0))
    with torch.no_grad():
        m.norm.running_var[1:3] += x[0, :2].square()
        m.norm(x)
    return m.a(x) * mean + seen


def straight_through(m, x, *_):
    y = m.a(x)
    with torch.no_grad():
        y.mul_(4).round_()
    return y + x


@pytest.mark.parametrize(
    "tower",
    [
        lambda m, x, *_: m.a(x) * m.b(x).detach() + m.b.bias.data,
        lambda m, x, *_: m.a(x.relu_().detach()),
        without_gradient,
        lambda m, x, *_: m.a(m.norm(x)) / m.temperature,
        lambda m, x, features, extra: m.small(extra) * x / features.stride(),
        lambda m, x, *_: sum(Reversed.apply(m.a(x), m.b(x), m.temperature)),
        averaging,
        straight_through,
    ],
    ids=[
        *("detach", "detached tables", "no_grad", "batch norm and attribute", "embedding"),
        *("autograd function", "buffers through aliases", "in place without gradient"),
    ],
)
def test_towers_match_eager(tower):
    stock, theirs, ours, step = build(tower)
    for temperature in (1.0, 1.0, 2.0):
        stock.temperature = ours.temperature = temperature
        arguments = (random_bags(), torch.randint(3, (5,)))
        assert_close(step(*arguments), eager_step(stock, theirs, *arguments))
    assert_same_weights(ours, stock)


def test_a_value_in_the_loss_functions_closure_is_followed():
    stock = Model(lambda m, x, *_: x)
    factor, features = 1.0, random_bags()
    step = tpurec.compile(sharded_copy(stock).eval(), loss_fn=lambda m, x: factor * m(x, None))
    assert_close(step(features), stock(features, None))
    factor = 3.0
    assert_close(step(features), 3 * stock(features, None))


def counting(m, x, *_):
    m.temperature += 1
    return x


STORED_APPLY = Reversed.apply
UNREGISTERED = nn.Parameter(torch.ones(4))


@pytest.mark.parametrize(
    ("tower", "message"),
    [
        (lambda m, x, *_: STORED_APPLY(x, x, 1)[0], "stored `apply`"),
        (lambda m, x, *_: x if x.sum() > 0 else -x, r"x.sum\(\) > 0.*on looked-up rows"),
        (lambda m, x, *_: x * m.a.bias[m.a.bias > 0].sum(), "mask selects.*on a parameter"),
        (lambda m, x, *_: x * random.random(), "draws from.*random"),
        (lambda m, x, *_: x * np.random.rand(), "draws from.*np.random"),
        (lambda m, x, *_: x * UNREGISTERED, "never train"),
        (lambda m, x, _, extra: x * extra.add_(1)[:, None], "in place"),
        (lambda m, x, *_: torch.special.i0e(x), "aten.special_i0e"),
        (lambda m, x, features, _: x * features.values().add_(1).sum(), "in place"),
        (counting, "'temperature'"),
    ],
)
def test_what_cannot_be_captured_is_refused(tower, message):
    stock, _, ours, step = build(tower)
    with pytest.raises(NotImplementedError, match=message):
        step(random_bags(), torch.zeros(5))
    assert ours.temperature == 1
    assert_same_weights(ours, stock)


def test_bad_dense_integers_raise_and_change_nothing():
    stock, theirs, ours, step = build(lambda m, x, _, extra: m.norm(m.small(extra) * x))
    features = random_bags()
    with pytest.raises(OverflowError, match=str(2**32 + 1)):
        step(features, torch.full((5,), 2**32 + 1))
    with pytest.raises(IndexError, match="out of range"):
        step(features, torch.full((5,), 3))
    assert_same_weights(ours, stock)
    step(features, torch.arange(5) % 3)
    eager_step(stock, theirs, features, torch.arange(5) % 3)
    assert_same_weights(ours, stock)


def test_parameters_without_an_optimizer_are_announced():
    ours = sharded_copy(Model(lambda m, x, *_: m.a(x)))
    before = copy.deepcopy(ours.tables.state_dict())
    with pytest.warns(UserWarning, match="No optimizer holds table t"):
        tpurec.compile(ours, torch.optim.SGD(ours.a.parameters()))(random_bags(), None)
    assert_close(ours.tables.state_dict(), before)


def test_an_unsharded_collection_and_an_unknown_optimizer_are_named():
    stock = Model(lambda m, x, *_: x)
    with pytest.raises(NotImplementedError, match="Adadelta"):
        tpurec.compile(stock, torch.optim.Adadelta(stock.parameters()))
    with pytest.raises(NotImplementedError, match=r"tpurec.shard\(model\)"):
        tpurec.compile(stock)(random_bags(), None)
