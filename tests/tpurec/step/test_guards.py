"""A step gives eager's result after any change to the Python state that the model reads."""

import collections
import contextvars
import copy
import functools
import itertools
import math
import multiprocessing
import operator
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from twins import assert_close, assert_same_weights, eager_step

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

X = torch.ones(2, 4)


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def local(value):
    holder = threading.local()
    holder.value = value
    return holder


def with_proxy():
    source = {"v": 1.0}
    return Box(source=source, proxy=types.MappingProxyType(source))


def with_reference():
    target = Box(v=1.0)
    return Box(target=target, reference=weakref.ref(target))


def shared_with_numpy():
    array = np.ones(5000, np.float32)
    return Box(array=array, tensor=torch.from_numpy(array))


def cached_settings():
    settings = functools.cache(lambda: Box(v=1.0))
    settings()
    return settings


# Each has what the model holds, what it reads of that, and a change.
CHANGES = {
    "computed name": (
        lambda: Box(gain_0=torch.ones(4)),
        lambda c: getattr(c, f"gain_{0}"),
        lambda c: setattr(c, "gain_0", torch.full((4,), 3.0)),
    ),
    "computed name that is added": (
        Box,
        lambda c: 2 + hasattr(c, f"w_{0}"),
        lambda c: setattr(c, "w_0", None),
    ),
    "vars": (
        lambda: Box(w_0=[1.0]),
        lambda c: vars(c)[f"w_{0}"][0],
        lambda c: c.w_0.insert(0, 3.0),
    ),
    "large tensor by .data": (lambda: torch.ones(70000), lambda c: c[:4], lambda c: c.data.mul_(3)),
    "large tensor by NumPy": (shared_with_numpy, lambda c: c.tensor[:4], lambda c: c.array.fill(3)),
    "item of a large array": (lambda: np.ones(9999), lambda c: float(c[7]), lambda c: c.put(7, 3)),
    "whole large array": (lambda: np.zeros(9999), lambda c: c.sum() + 1, lambda c: c.put(7, 3)),
    "length of a large list": (lambda: [0] * 5000, lambda c: len(c) - 4999, lambda c: c.append(0)),
    "entry of a large dict": (
        lambda: dict.fromkeys(range(5000), 1),
        lambda c: c.get(17),
        lambda c: c.update({17: 3}),
    ),
    "order of a dict": (
        lambda: collections.OrderedDict(a=1.0, b=2.0),
        lambda c: next(iter(c.values())),
        lambda c: c.move_to_end("a"),
    ),
    "sign of zero": (
        lambda: Box(v=0.0),
        lambda c: 2 + math.copysign(1, c.v),
        lambda c: setattr(c, "v", -0.0),
    ),
    "shared value": (
        lambda: multiprocessing.Value("d", 1.0),
        lambda c: c.value,
        lambda c: setattr(c, "value", 3.0),
    ),
    "context variable": (
        lambda: contextvars.ContextVar("v", default=1.0),
        lambda c: c.get(),
        lambda c: c.set(3.0),
    ),
    "thread's own": (lambda: local(1.0), lambda c: c.value, lambda c: setattr(c, "value", 3.0)),
    "proxy": (with_proxy, lambda c: c.proxy["v"], lambda c: c.source.update(v=3.0)),
    "weak reference": (
        with_reference,
        lambda c: c.reference().v,
        lambda c: setattr(c.target, "v", 3.0),
    ),
    "cached result": (cached_settings, lambda c: c().v, lambda c: setattr(c(), "v", 3.0)),
    "attribute of a parameter": (
        lambda: nn.Linear(1, 1),
        lambda c: getattr(c.weight, "gain", 1.0),
        lambda c: setattr(c.weight, "gain", 3.0),
    ),
    "attribute of a module that is not called": (
        lambda: nn.ModuleList([nn.LeakyReLU(1.0)]),
        lambda c: c[0].negative_slope,
        lambda c: setattr(c[0], "negative_slope", 3.0),
    ),
    "length of a module list": (
        lambda: nn.ModuleList([nn.Tanh()]),
        len,
        lambda c: c.append(nn.Tanh()),
    ),
    "all parameters": (
        lambda: nn.Sequential(nn.Sequential(nn.Linear(1, 1))),
        lambda c: len(list(c.parameters())),
        lambda c: c[0][0].register_parameter("more", nn.Parameter(torch.ones(1))),
    ),
    "shape of a parameter": (
        lambda: nn.Linear(1, 1),
        lambda c: len(c.bias),
        lambda c: setattr(c.bias, "data", torch.ones(3)),
    ),
    "frozen parameters": (
        lambda: nn.Linear(1, 1),
        lambda c: sum(p.requires_grad for p in c.parameters()),
        lambda c: c.bias.requires_grad_(False),
    ),
    "buffer of a module outside": (
        lambda: [nn.BCEWithLogitsLoss(pos_weight=torch.ones(4))],
        lambda c: c[0](X, X),
        lambda c: c[0].pos_weight.mul_(5),
    ),
    "weight of a frozen teacher outside": (
        lambda: [nn.ModuleDict({"layer": nn.Linear(4, 4)}).requires_grad_(False)],
        lambda c: c[0].layer(X),
        lambda c: c[0].layer.bias.add_(1),
    ),
    "swapped weight": (
        lambda: nn.Linear(4, 4),
        lambda c: c(X),
        lambda c: torch.utils.swap_tensors(c.bias, nn.Parameter(torch.ones(4))),
    ),
    "attrgetter": (
        lambda: [Box(hidden=1.0), operator.attrgetter("hidden")],
        lambda c: c[1](c[0]),
        lambda c: setattr(c[0], "hidden", 3.0),
    ),
    "view of a dict": (
        lambda: [source := {"v": 1.0}, source.values()][::-1],
        lambda c: sum(c[0]),
        lambda c: c[1].update(v=3.0),
    ),
    "item of a set": (
        lambda: {Box(v=1.0)},
        lambda c: sum(item.v for item in c),
        lambda c: setattr(*c, "v", 3.0),
    ),
    "key of a dict": (
        lambda: {Box(v=1.0): None},
        lambda c: sum(key.v for key in c),
        lambda c: setattr(*c, "v", 3.0),
    ),
    "class": (
        Box,
        lambda c: getattr(c, "v", 1.0),
        lambda c: setattr(c, "__class__", type("Other", (Box,), {"v": 3.0})),
    ),
    "tied anew": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
        lambda c: c(X),
        lambda c: setattr(c[1], "weight", c[0].weight),
    ),
}


def holding(held):
    model = nn.ModuleDict({"linear": nn.Linear(4, 4)})
    model.held = held
    return model.eval()


@pytest.mark.parametrize(("make", "read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_and_nothing_else_compiles(make, read, change, log):
    def forward(model, x):
        return (model.linear(x) * read(model.held)).square().sum()

    model = holding(make())
    step = tpurec.compile(model, loss_fn=forward)
    before = [step(X) for _ in range(3)][-1]
    assert_close(before, forward(model, X))
    change(model.held)
    after = [step(X) for _ in range(2)][-1]
    assert_close(after, forward(model, X))
    assert not torch.isclose(before, after)
    assert len(log) <= 2


@pytest.mark.parametrize("make", [lambda: itertools.count(1), lambda: (n for n in range(1, 9))])
def test_an_iterator_gives_each_step_its_next_item(make):
    step = tpurec.compile(holding(make()), loss_fn=lambda model, x: x.mean() * next(model.held))
    assert [int(step(X)) for _ in range(3)] == [1, 2, 3]


def test_an_iterator_that_a_loop_advances_does_too():
    scales = itertools.cycle([1, 2, 3])
    step = tpurec.compile(holding(None), loss_fn=lambda _, x: x.sum() * dict(zip("a", scales))["a"])  # noqa: B905
    assert [int(step(X)) for _ in range(4)] == [8, 16, 24, 8]


def test_what_the_model_writes_in_python_is_written_at_every_call():
    def forward(model, x):
        model.held.turn = 1 - model.held.turn
        return x.mean() * model.held.turn

    step = tpurec.compile(holding(Box(turn=0)), loss_fn=forward)
    assert [int(step(X)) for _ in range(4)] == [1, 0, 1, 0]


def test_weights_and_buffers_may_be_reached_through_a_closure(log):
    stock = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    ours, x = copy.deepcopy(stock), torch.randn(3, 4)

    def loss_of(model):
        held = [*model.parameters(), model[0].running_mean]
        return lambda *_: model(x).square().sum() + sum(own.square().sum() for own in held)

    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_of(ours))
    for _ in range(3):
        assert_close(step(), eager_step(loss_of(stock), theirs))
    assert len(log) == 1


def test_changes_that_the_model_cannot_see_compile_nothing(log):
    idle = nn.ModuleList([nn.Linear(1, 1)])
    model = holding(Box(scale=0.5, sizes=[1, 2], vocabulary=list(range(5000))))
    model.idle = idle
    step = tpurec.compile(
        model, loss_fn=lambda m, x: x * m.held.scale * m.held.sizes[1] + len(m.held.vocabulary)
    )
    step(X)
    model.held.scale, model.held.sizes, model.held.vocabulary[3] = 1 / len(X), [1, 2], -1
    idle.append(nn.Tanh())
    assert_close(step(X), X + 5000)
    assert len(log) == 1
    model.held.sizes[1] = 4
    assert_close(step(X), 2 * X + 5000)


def test_the_model_sees_the_callers_gradient_mode_and_default_dtype():
    def forward(model, x):
        y = model.linear(x)
        return y.sum() * (1 + torch.is_grad_enabled() + 2 * y.requires_grad), torch.ones(1)

    model = holding(None)
    step = tpurec.compile(model, loss_fn=forward)
    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(step(X), forward(model, X))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert step(X)[1].dtype == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_that_is_passed_twice_is_one_tensor():
    step = tpurec.compile(nn.Identity().eval(), loss_fn=lambda _, a, b: a + (a is b))
    assert [step(X, other).mean() for other in (X, X.clone(), X)] == [2, 1, 2]


def width(x):
    return x.shape[1]


torch.fx.wrap("width")


def test_a_function_given_to_fx_wrap_compiles_once(log):
    step = tpurec.compile(nn.Identity().eval(), loss_fn=lambda _, x: x.sum() / width(x))
    assert [step(X) for _ in range(3)] == [2] * 3
    assert len(log) == 1


def nothing(*_):
    return None


HOOKS = {
    "tensor": lambda model, _: model.weight.register_hook(nothing),
    "after accumulation": lambda model, _: model.weight.register_post_accumulate_grad_hook(nothing),
    "backward": lambda model, _: model.register_full_backward_hook(nothing),
    "global backward": lambda *_: nn.modules.module.register_module_full_backward_pre_hook(nothing),
    "before a step": lambda _, optimizer: optimizer.register_step_pre_hook(nothing),
    "before any step": lambda *_: register_optimizer_step_pre_hook(nothing),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_hook_that_would_not_be_called_is_refused_until_it_is_removed(register):
    stock = nn.Linear(4, 1)
    ours = copy.deepcopy(stock)
    theirs, optimizer = (torch.optim.Adam(model.parameters()) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer)
    for _ in range(2):
        assert_close(step(X[0]), eager_step(stock, theirs, X[0]))
        step(X[0]), eager_step(stock, theirs, X[0])
        with register(ours, optimizer), pytest.raises(NotImplementedError, match="hook"):
            step(X[0])
    assert_same_weights(ours, stock)


def test_forward_hooks_and_hooks_after_a_step_act_from_when_they_are_added():
    model, seen = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = tpurec.compile(model, optimizer)
    plain = [step(X[0]) for _ in range(2)][-1]
    with (
        nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if m is model else y),
        optimizer.register_step_post_hook(lambda *_: seen.append(1)),
    ):
        assert_close(step(X[0]), 2 * plain)
    assert_close(step(X[0]), plain)
    assert seen == [1]


def test_recompiling_warns_once_it_has_cost_time(monkeypatch):
    monkeypatch.setattr("tpurec.step.program.programs.WARN_AFTER_SECONDS", 0)
    model = holding(0)
    step = tpurec.compile(model, loss_fn=lambda m, x: x * m.held)
    with pytest.warns(UserWarning, match="3 times, because model.held changed from 2 to 3") as seen:
        for model.held in range(6):
            step(X)
    assert len(seen) == 1
