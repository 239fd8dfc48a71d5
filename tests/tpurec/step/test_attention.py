"""Attention goes by blocks, and activation checkpoints keep only their inputs."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import assert_close, eager_step

import tpurec
from tpurec.dense import blocks

pytestmark = pytest.mark.usefixtures("quick_xla")

fbgemm = torch.ops.fbgemm

HEADS, WIDTH = 2, 4


class Model(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.linear, self.attend = nn.Linear(WIDTH, 3 * HEADS * WIDTH), attend
        self.attention = nn.MultiheadAttention(3 * HEADS * WIDTH, HEADS, batch_first=True)
        self.bias = nn.Parameter(torch.randn(8))

    def forward(self, x, lengths):
        result = self.attend(self, self.linear(x), lengths)
        return result.sin().mean(), result


def heads(x):
    return x.unflatten(2, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)


def hstu(m, x, lengths):
    """Jagged, with a learned bias, and with the longest history in its arithmetic."""
    n, offsets = int(lengths.max()), [fbgemm.asynchronous_complete_cumsum(lengths)]
    rows = fbgemm.dense_to_jagged(x, offsets)[0]
    q, k, v = (
        fbgemm.jagged_to_padded_dense(own, offsets, [n]).view(-1, n, HEADS, WIDTH)
        for own in rows.chunk(3, 1)
    )
    times = torch.arange(n) * lengths[:, None]
    buckets = (times[:, :, None] - times[:, None]).abs().clamp(max=7)
    bias = m.bias.index_select(0, buckets.view(-1)).view(-1, 1, n, n)
    order = torch.arange(n).expand(n, n)
    weights = F.silu(torch.einsum("bnhd,bmhd->bhnm", q, k) + bias) / n * (order <= order.T)
    return fbgemm.dense_to_jagged(torch.einsum("bhnm,bmhd->bnhd", weights, v).flatten(2), offsets)[
        0
    ]


def causal(m, x, lengths):
    return F.scaled_dot_product_attention(*heads(x), is_causal=True)


def masked(m, x, lengths):
    """The longest history varies, and one sample's queries may attend to nothing."""
    x = x[:, : lengths.max()]
    is_real = torch.arange(x.shape[1]) < lengths[:, None]
    return F.scaled_dot_product_attention(*heads(x), is_real[:, None, None])


def multihead(m, x, lengths):
    return m.attention(x, x, x, torch.arange(x.shape[1]) > lengths[:, None])[0]


FORMS = [hstu, causal, masked, multihead]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "ON_CPU", blocks.BlockSize(8, 2, 64))
    monkeypatch.setattr(blocks, "MIN_QUERIES", 0)
    monkeypatch.setattr(blocks, "MIN_SCORES", 0)


def step_of(model):
    return tpurec.compile(model, torch.optim.SGD(model.parameters(), 0.5))


def follow(attend, samples=8):
    stock = Model(attend)
    step, theirs = step_of(ours := copy.deepcopy(stock)), torch.optim.SGD(stock.parameters(), 0.5)
    for longest in (17, 20, 13):
        lengths = torch.cat([torch.tensor([0, longest]), torch.randint(longest, [samples - 2])])
        batch = torch.randn(samples, 21, WIDTH), lengths
        assert_close(step(*batch), eager_step(stock, theirs, *batch), atol=1e-5)
    assert_close(ours.state_dict(), stock.state_dict(), atol=1e-5)
    return step.lower(*batch).as_text()


@pytest.mark.parametrize("samples", [8, 3], ids=["shared by the devices", "odd"])
@pytest.mark.parametrize("attend", FORMS)
def test_attention_by_blocks_is_eager_s(attend, samples, small_blocks):
    assert follow(attend, samples).count("stablehlo.while") == 2


def test_weights_that_the_model_also_returns_are_computed_at_once(small_blocks):
    def attend(m, x, lengths):
        result, weights = m.attention(x, x, x)
        return result + weights.square().sum(2, keepdim=True)

    assert "stablehlo.while" not in follow(attend)


def test_dropout_in_blocks_and_checkpoints_is_the_same_in_the_gradient(small_blocks):
    """The loss is linear in the values, so with one mask a step takes from it what it predicts."""

    def loss_fn(values, x):
        def attend(v):
            return F.dropout(F.scaled_dot_product_attention(x, x, v, dropout_p=0.5))

        result = checkpoint(attend, values.weight.view(x.shape), use_reentrant=False)
        return result.sum(), result

    values, x = nn.Linear(32, 4, bias=False), torch.zeros(4, 1, 32, 1)
    nn.init.ones_(values.weight)
    loss, result = tpurec.compile(values, torch.optim.SGD(values.parameters(), 1), loss_fn=loss_fn)(
        x
    )
    assert_close((1 - values.weight).sum(), loss, atol=1e-3)
    assert len(result.unique()) > 8 and len(result.count_nonzero((1, 2, 3)).unique()) > 1


def test_a_random_mask_that_samples_share_is_drawn_once(small_blocks):
    def loss_fn(model, x):
        y = model(x)
        return ((y @ y.mT) * (torch.rand(32, 32) < 0.5)) @ y

    result = tpurec.compile(nn.Linear(2, 2).eval(), loss_fn=loss_fn)(torch.ones(8, 32, 2))
    assert_close(result, result[:1].expand(8, -1, -1))


def test_a_bad_index_in_a_block_is_named(small_blocks):
    def attend(m, x, lengths):
        places = torch.arange(x.shape[1])
        return (x @ x.mT + m.bias[places[:, None] * places]) @ x

    with pytest.raises(IndexError, match=r"size 8.*places\[:, None\]"):
        step_of(Model(attend))(torch.randn(4, 21, WIDTH), None)


def temporaries(model, *batch):
    with tpurec.use_devices(1):
        return step_of(model).lower(*batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("attend", FORMS)
def test_attention_s_memory_is_linear_in_the_length(attend):
    short, long = (
        temporaries(Model(attend), torch.randn(2, n, WIDTH), torch.tensor([n, 5]))
        for n in (1024, 4096)
    )
    assert long <= 5 * short and long < 4096**2 * 4


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_save_memory_and_change_no_result(use_reentrant):
    def deep(wrap, depth):
        def block(x):
            for _ in range(depth):
                x = (x @ x.new_ones(x.shape[-1], x.shape[-1]).tril() / 9).tanh()
            return x

        def attend(m, x, lengths):
            x = x[:, : lengths.max()]
            for _ in range(depth):
                x = x + wrap(block, x)
            return x

        return attend

    checkpointed = functools.partial(checkpoint, use_reentrant=use_reentrant)
    follow(deep(checkpointed, 2))
    kept, spared = deep(lambda f, x: f(x), 8), deep(checkpointed, 8)
    batch = torch.randn(64, 64, WIDTH), torch.tensor([64])
    assert temporaries(Model(spared), *batch) < 0.5 * temporaries(Model(kept), *batch)


@pytest.mark.lowered
@pytest.mark.parametrize("attend", [hstu, causal])
def test_blocks_lower_for_tpu_in_plain_xla(attend):
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        lowered = step_of(Model(attend)).lower(torch.randn(8, 4096, WIDTH), torch.full([8], 4096))
    text = lowered.as_text()
    assert "stablehlo.while" in text and "4096x4096" not in text and "tpu_custom_call" not in text
