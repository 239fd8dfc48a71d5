"""Real towers train as they do in eager PyTorch, and compile for TPU."""

import copy
import re

import pytest
import torch
from stablehlo import Program
from torch import nn
from towers import TOWERS, assert_trained_alike, dlrm, follow
from twins import assert_close, sharded_copy

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def lower_for_v5p(stock, arguments, lower_only=False):
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=lower_only)):
        model = tpurec.shard(copy.deepcopy(stock))
    return tpurec.compile(model, torch.optim.SGD(model.parameters())).lower(*arguments)


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.slow
def test_a_tower_trains_like_eager_pytorch(name, log):
    stock, draw = TOWERS[name]()
    ours = sharded_copy(stock)
    follow(tpurec.compile(ours, sgd(ours)), stock, sgd(stock), draw)
    assert_trained_alike(ours, stock)
    assert log == ["Compiling the step."]


@pytest.mark.lowered
@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_lowers_for_v5p(name):
    stock, draw = TOWERS[name]()
    program = Program(lower_for_v5p(stock, draw(), lower_only=True).as_text())
    dense = (p for key, p in stock.named_parameters() if "embedding" not in key and p.requires_grad)
    assert {tuple(p.shape) for p in dense} <= {own.shape for own in program.donated}
    assert not any("callback" in name for name in program.counts)


@pytest.mark.libtpu
@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_compiles_for_v5p(name):
    stock, draw = TOWERS[name]()
    memory = lower_for_v5p(stock, draw()).compile().memory_analysis()
    dense = (p for key, p in stock.named_parameters() if "embedding" not in key and p.requires_grad)
    assert memory.alias_size_in_bytes >= sum(p.nbytes for p in dense)  # updated in place


def test_dropout_draws_anew_at_each_step_and_follows_the_seed_and_the_mode():
    model = nn.Sequential(nn.Linear(1, 4000, bias=False), nn.Dropout(0.25))
    nn.init.ones_(model[0].weight)
    step = tpurec.compile(
        model, torch.optim.SGD(model.parameters(), 1), loss_fn=lambda m, x: ((y := m(x)).sum(), y)
    )
    x, kept = torch.ones(1, 1), []
    for seed in (1, None, 1):
        nn.init.ones_(model[0].weight)
        if seed:
            torch.manual_seed(seed)
        y = step(x)[1][0]
        kept.append(y != 0)
        assert kept[-1].float().mean() == pytest.approx(0.75, abs=0.03)
        assert_close(y, kept[-1] / 0.75)
        assert_close(model[0].weight[:, 0], 1 - y)  # backward used the same mask
    assert torch.equal(kept[0], kept[2])
    assert not torch.equal(kept[0], kept[1])
    model.eval()
    assert_close(step(x)[1], model(x))


def test_autocast_is_followed_around_the_step():
    stock, draw = dlrm()
    ours, arguments = sharded_copy(stock), draw()
    step = tpurec.compile(ours, sgd(ours))
    with torch.autocast("cpu", torch.bfloat16):
        results, expected = step(*arguments), stock(*arguments)
    expected[0].backward()
    sgd(stock).step()
    assert results[1][1].dtype == torch.bfloat16
    torch.testing.assert_close(results, expected, rtol=2e-2, atol=2e-3)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=2e-2, atol=2e-3)
    assert "bf16" not in step.lower(*arguments).as_text()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, _ = dlrm()
        self.head = nn.Linear(1, 3)

    def forward(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.model.model(batch.dense_features, batch.sparse_features)
        return self.head(logits.float()).square().sum()


@pytest.mark.parametrize(("setting", "precision"), [("highest", "HIGHEST"), ("high", "HIGH")])
def test_autocast_and_precision_reach_the_program_for_tpu(setting, precision):
    torch.set_float32_matmul_precision(setting)
    try:
        program = lower_for_v5p(Mixed(), dlrm()[1](), lower_only=True).as_text()
    finally:
        torch.set_float32_matmul_precision("highest")
    products = re.findall(r"dot_general.*precision = \[(\w+).*: \(tensor<[\dx]*(\w+)>", program)
    # The head's product and its two gradients are outside the block.
    assert [own for own, dtype in products if dtype == "f32"] == [precision] * 3
    assert sum(dtype == "bf16" for _, dtype in products) >= 9
