"""What a model does besides returning tensors is repeated at each step, or refused by line."""

import collections
import copy
import functools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from twins import assert_close, assert_same_weights, bags, eager_step, loss_of, twins

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

X = torch.ones(4, 4)


def test_a_cached_constant_keeps_its_value_for_eager_use_too():
    mask, cache = functools.lru_cache(lambda n: torch.ones(n, n).tril()), {}

    def forward(model, x):
        return model(x) * mask(4) + cache.setdefault("steps", torch.arange(4.0))

    model = nn.Linear(4, 4).eval()
    step = tpurec.compile(model, loss_fn=forward)
    expected = model(X) * torch.ones(4, 4).tril() + torch.arange(4.0)
    assert_close([step(X), step(X), forward(model, X)], [expected] * 3)


def test_a_kept_activation_has_each_call_s_value_and_a_refusal_leaves_none_behind():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), {}
    model[0].register_forward_hook(lambda _, __, out: seen.update(out=out))
    step = tpurec.compile(model, loss_fn=lambda m, x: m(x) + seen["out"])
    with pytest.warns(UserWarning, match=r"keeps a tensor.*test_side_effects.py"):
        found = [(step(n * X), seen["out"]) for n in (1, 2)]
    assert_close(found, [(model(n * X) + seen["out"], seen["out"]) for n in (1, 2)])
    seen.clear()
    with pytest.raises(NotImplementedError):
        tpurec.compile(model, loss_fn=lambda m, x: x * m(x).sum().item())(X)
    assert not seen


def test_an_object_that_the_model_stores_in_its_batch_is_left_out_with_a_warning():
    def forward(model, batch):
        batch["normal"] = torch.distributions.Normal(model(batch["x"]), 1, validate_args=False)
        batch["normal"].loc.retain_grad()
        return batch["normal"].log_prob(batch["x"])

    model = nn.Linear(4, 4).eval()
    with pytest.warns(UserWarning, match="stores a Normal as 'normal'"):
        assert_close(tpurec.compile(model, loss_fn=forward)({"x": X}), forward(model, {"x": X}))


def caught(model, x):
    try:
        return x / model(x).sum().item()
    except Exception:
        return x


def remembering(model, x):
    model.last = 1
    return x


@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (caught, r"model\(x\).sum\(\).item"),
        (remembering, "model.last = 1"),
        (lambda _, x: x * float(x.numpy().sum()), r"x.numpy\(\)"),
        (lambda _, x: torch.rand(2, generator=torch.Generator()), "torch.rand"),
        (lambda _, x: x * random.random(), "random.random"),
        (lambda m, x: x * bool(m(x).grad_fn), "grad_fn"),
        (lambda _, x: x[0].zero_(), "zero_"),
        (lambda m, x: x * m.weight.data.clamp_(0, 1), "clamp_"),
    ],
)
def test_a_refusal_names_the_line(forward, line):
    with pytest.raises(NotImplementedError, match=rf"\(at .*test_side_effects.py:\d+: .*{line}"):
        tpurec.compile(nn.Linear(4, 4).eval(), loss_fn=forward)(X)


def test_an_assertion_fails_the_step_by_line():
    def forward(model, x):
        torch._assert_async(model(x).isfinite().all(), "not finite.")
        return x

    step = tpurec.compile(nn.Linear(4, 4).eval(), loss_fn=forward)
    step(X)
    with pytest.raises(IndexError, match=r"not finite.*_assert_async"):
        step(X / 0)


def test_changes_to_the_arguments_containers_reach_the_caller():
    def forward(model, batch):
        batch["scores"].append(model(batch.pop("x")))
        batch["features"] = batch["features"].permute([1, 0])
        return collections.defaultdict(float, total=batch["scores"][-1].sum())

    model = nn.Linear(4, 4).eval()
    step = tpurec.compile(model, loss_fn=forward)
    for n in (1, 2):
        batch = {"x": n * X, "scores": (scores := [X]), "features": bags(f=[[n]], g=[[5] * n])}
        result = step(batch)
        assert list(batch) == ["scores", "features"]
        assert batch["scores"] is scores and scores[0] is X
        assert_close(scores[1], model(n * X))
        assert batch["features"].values().tolist() == [5] * n + [n]
        assert_close(result["total"], scores[1].sum())
        assert result["absent"] == 0


def test_parameters_on_one_memory_train_if_apart_and_are_refused_if_not():
    def make():
        torch.manual_seed(0)
        model, flat = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 8)
        model[0].weight.data, model[1].weight.data = flat.chunk(2, dim=1)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def loss_fn(model, x):
        return model(x).square().mean()

    (stock, theirs), (ours, optimizer) = make(), make()
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn)
    for _ in range(2):
        assert_close(step(X), eager_step(loss_fn, theirs, stock, X))
    assert_same_weights(ours, stock)
    ours[1].weight.data = ours[0].weight.data.t()
    with pytest.raises(NotImplementedError, match=r"0.weight and .*1.weight.*same memory"):
        step(X)


def test_an_array_stays_the_memory_of_the_parameter_that_was_made_from_it():
    model, array = nn.Linear(4, 1, bias=False), np.ones((1, 4), np.float32)
    model.weight = nn.Parameter(torch.from_numpy(array))
    step = tpurec.compile(model, torch.optim.SGD(model.parameters(), lr=0.5))
    step(X[0])
    assert array.tolist() == [[0.5] * 4]
    array.fill(3)
    assert step(X[0]) == 12


def test_a_result_that_is_a_weight_is_a_copy():
    stock = nn.Linear(4, 1)
    ours = copy.deepcopy(stock).eval()
    with tpurec.use_devices(1):
        step = tpurec.compile(ours, loss_fn=lambda m, x: m.weight)
        step(X).zero_()
        assert_close(step(X), stock.weight)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)


def in_threads(work, count):
    results = []
    threads = [threading.Thread(target=lambda: results.append(work())) for _ in range(count)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == count
    return results


def test_another_threads_work_is_left_alone_during_a_capture():
    def work():
        features = bags(f=[[1]], g=[[2, 3]]).sync()
        normed = nn.LayerNorm(4)(X).sum().item()
        return features.length_per_key_or_none(), Double.apply(X).sum().item(), normed

    def forward(model, x):
        assert in_threads(work, 1) == [([1, 2], 32, 0)]
        assert not any(in_threads(lambda: bool(torch.compiler.is_compiling()), 1))
        return Double.apply(x)

    assert_close(tpurec.compile(nn.Identity().eval(), loss_fn=forward)(X), 2 * X)


def test_threads_share_a_step_that_predicts():
    stock, ours = twins()
    step, features = tpurec.compile(ours.eval(), loss_fn=loss_of), bags(f=[[1, 2], [3]])
    results = in_threads(lambda: [step(features) for _ in range(30)], 4)
    assert_close(results, [[loss_of(stock, features)] * 30] * 4)
    assert "aliasing_output" not in (text := step.lower(features).as_text())
    assert "buffer_donor" not in text


def test_a_profilers_label_is_ignored_and_a_module_may_stand_in_two_places():
    def forward(model, x):
        with torch.profiler.record_function("tower"):
            return torch.view_as_real(torch.polar(x, model(x))).sum()

    layer = nn.Linear(4, 4)
    stock = nn.Sequential(layer, nn.Sequential(layer))
    ours = copy.deepcopy(stock)
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours))
    loss = tpurec.compile(ours, optimizer, loss_fn=forward)(X)
    assert_close(loss, eager_step(functools.partial(forward, stock), theirs, X))
    assert_same_weights(ours, stock)
