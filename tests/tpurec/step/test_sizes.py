"""Sizes that vary stay symbolic: one program serves them all, with eager's values and gradients."""

import math
import re
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import assert_close, assert_same_weights, eager_step, sharded_copy

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

fbgemm = torch.ops.fbgemm

SAMPLES, LONGEST, WIDTH = 4, 12, 6


class Model(nn.Module):
    """Its idiom gets x [sample, n, width], jagged rows [total, width], and their lengths."""

    def __init__(self, idiom):
        super().__init__()
        self.x = nn.Parameter(torch.rand(SAMPLES, LONGEST, WIDTH) + 0.5)
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.conv, self.idiom = nn.Conv1d(WIDTH, 2, 3, 2, padding=2), idiom

    def forward(self, lengths):
        rows = self.x[torch.arange(LONGEST) < lengths[:, None]]
        results = self.idiom(self, self.x[:, : int(lengths.max())] * 1, rows, lengths)
        floats = (own for own in results if torch.is_tensor(own) and own.is_floating_point())
        return sum((own * ramp(own)).sum() for own in floats), *results


def ramp(x):
    return torch.arange(x.numel()).view(x.shape).cos()


def offsets(lengths):
    return fbgemm.asynchronous_complete_cumsum(lengths)


def arithmetic(m, x, rows, lengths):
    n, total = x.shape[1], int(lengths.sum().item())
    if n == 1 or not isinstance(n, int):
        return [x]
    scaled = x / n + math.sqrt(n) + n**-0.5 + float(total) / len(rows), x * (n // 2 + total % 3)
    return *scaled, torch.full((n,), total), torch.arange(n, 0, -2), n, total / 2


def nan_in_the_padding(m, x, rows, lengths):
    logs = m.linear(x.log() / x.sum(2, keepdim=True)) * m.linear.bias / x
    return (
        logs,
        m.linear.weight[0] / rows,
        lengths[:, None].expand(-1, x.shape[1]) // (x[..., 0] > 0),
    )


def reductions(m, x, rows, lengths):
    extremes = (-x).amax(1), x.amin((0, 1)), *(-rows).max(0), x.argmin(1), (x < 0).any(1)
    spreads = x.mean(1), rows.var(0), *torch.std_mean(x, (0, 1)), x.norm(dim=1), x.prod(1)
    return *extremes, *spreads, x.softmax(1), rows.log_softmax(0), x.logsumexp(1), (x > 0).all()


def orders(m, x, rows, lengths):
    ranks = *x.sort(1), *(-rows).sort(0, descending=True), *(-x).topk(2, 1)
    return *ranks, x.cumsum(1), x.flatten(0, 1).cumsum(0), x.flip(1), x.roll(2, 1)


def shapes(m, x, rows, lengths):
    n = x.shape[1]
    moved = x.transpose(1, 2).reshape(SAMPLES, n, -1), x.reshape(n, -1), rows.view(-1, 3)
    joined = torch.cat([x, m.x[:, :2], x[:, 1:]], 1), torch.cat([rows, x.flatten(0, 1), rows])
    padded = F.pad(x, (1, 0, 2, LONGEST - n), value=3), x.repeat(1, 2, 1), m.x[0, 0].tile(n, 1)
    return *moved, *joined, *padded, *x.split([n - 2, 2], 1), torch.stack([rows, rows]).squeeze()


def indexing(m, x, rows, lengths):
    last, flat = lengths - 1, x.flatten(0, 1)
    slices = (
        x[:, -1],
        x[:, -2:],
        x[:, 1::2],
        rows[3],
        -m.x[:, -x.shape[1] :],
        -m.x[:, : lengths.max()],
    )
    picks = x[torch.arange(SAMPLES), last], flat[-lengths], rows.index_select(0, last)
    order = (-x.detach()).argsort(1)
    return *slices, *picks, x.gather(1, order), F.embedding(order, rows), x[:, order[0, :, 0]]


def writing(m, x, rows, lengths):
    y, is_real = x.clone(), torch.arange(x.shape[1]) < lengths[:, None]
    y[:, :2], y[:, -1, 0], y[:, 1::3, 1] = 5, m.x[:, 0, 0], 7
    spread, hidden = torch.zeros_like(x), x.clone()
    spread[is_real], hidden[x > 1] = rows, 0
    bags = torch.repeat_interleave(lengths)
    sums = rows.new_zeros(SAMPLES, WIDTH).index_add(0, bags, rows)
    most = (-m.x[:, 0]).scatter_reduce(0, bags[:, None].expand_as(rows), -rows, "amax")
    return y, spread, hidden, sums, most, x.scatter(1, x.detach().argsort(1), x * 2)


def layers(m, x, rows, lengths):
    n = x.shape[1]
    scores = (x @ x.mT).masked_fill(~torch.ones(n, n).tril().bool(), -math.inf) + torch.eye(n)
    attended = scores.softmax(-1) @ x, F.scaled_dot_product_attention(x, x, x, is_causal=True)
    norms = m.norm(rows), F.layer_norm(x, [WIDTH]), F.group_norm(rows, 2, m.linear.bias)
    chances = F.binary_cross_entropy((x / 2).clamp(max=0.9), (x > 1).float())
    return *attended, *norms, m.conv(x.mT), rows.T @ rows, chances


def jagged_operators(m, x, rows, lengths):
    n, ends = x.shape[1], offsets(lengths)
    padded = fbgemm.jagged_to_padded_dense(rows, [ends], [n - 1], 2.0)
    picked = fbgemm.jagged_index_select(rows, lengths, torch.tensor([2, 0, 2]))
    return padded, fbgemm.dense_to_jagged(x[:, 1:], [ends], len(rows))[0], *picked


def jagged_arithmetic(m, x, rows, lengths):
    ends, matrices = offsets(lengths), m.x[:, :WIDTH].contiguous()
    x = x.contiguous()
    return (
        fbgemm.jagged_dense_elementwise_add(rows, [ends], x),
        fbgemm.jagged_dense_elementwise_mul(rows, [ends], x)[0],
        fbgemm.jagged_dense_elementwise_add_jagged_output(rows, [ends], x)[0],
        fbgemm.jagged_dense_dense_elementwise_add_jagged_output(rows, [ends], x, x * x)[0],
        fbgemm.jagged_softmax(rows, ends, LONGEST)[0],
        fbgemm.jagged_jagged_bmm(rows, rows * rows, ends, LONGEST),
        fbgemm.jagged_dense_bmm(rows, ends, matrices, LONGEST)[0],
        fbgemm.batched_dense_vec_jagged_2d_mul(x[..., 0].contiguous(), rows, ends),
    )


def distinct_values(m, x, rows, lengths):
    values, inverse, counts = lengths.unique(return_inverse=True, return_counts=True)
    return m.x[0, values] * counts[:, None], inverse


def train(idiom, batches):
    stock, ours = Model(idiom), Model(idiom)
    ours.load_state_dict(stock.state_dict())
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 1e-4) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer)
    for lengths in map(torch.tensor, batches):
        before = ours.x.detach().clone()
        assert_close(step(lengths), eager_step(stock, theirs, lengths), atol=2e-3)
        assert_close((before - ours.x) / 1e-4, stock.x.grad, atol=5e-3)
    assert_close(ours.state_dict(), stock.state_dict())


IDIOMS = [arithmetic, nan_in_the_padding, reductions, orders, shapes, indexing, writing, layers]


@pytest.mark.parametrize("idiom", [*IDIOMS, jagged_operators, jagged_arithmetic, distinct_values])
def test_the_second_program_serves_all_sizes(idiom, log):
    train(idiom, [[4, 2, 3, 1], [3, 6, 2, 5], [11, 7, 7, 9], [1, 1, 5, 2]])
    assert len(log) == 2


def test_a_branch_on_a_size_has_a_program_for_each_side(log):
    def idiom(m, x, rows, lengths):
        return [
            x.sum(1) if x.shape[1] > 5 else x.prod(1),
            x[:, :5],
            x[:, -6:],
            x[:1, :, 0].squeeze(),
            torch.squeeze(dim=1, input=x),
        ]

    train(idiom, [[n, 1, 1, 1] for n in (4, 7, 9, 3, 8, 2, 6, 5, 1)])
    assert len(log) == 5 and "a comparison of sizes" in log[2] and "x.shape[1] > 5" in log[2]


def forgiving(function):
    def call(n):
        try:
            return function(n)
        except TypeError:
            return 7

    return call


def by_pattern(n):
    match n:
        case int():
            return 2
    return 3


@pytest.mark.parametrize(
    "needs_value",
    [
        lambda n: sum(range(n)),
        lambda n: {"4": 1, "6": 2}.get(f"{n}", 3),
        lambda n: {4: 1, 6: 2}.get(n, 3),
        lambda n: len(f"{n:>{n}}"),
        lambda n: 1 + (type(n) is int) + isinstance(n, type) + math.log(n),
        lambda n: 1 + np.isscalar(n),
        by_pattern,
        forgiving(lambda n: {4: 1, 6: 2, 9: 3}[n]),
        forgiving(lambda n: torch.sum(torch.ones(1), 0, keepdim=n > 1).dim()),
        lambda n: types.SimpleNamespace(info={"6": 2}).info.get(str(n), 1),
    ],
    ids=["range", "text", "key", "format", "type", "isscalar", "match", "caught", "flag", "info"],
)
def test_python_that_needs_the_number_itself_gets_it(needs_value):
    train(lambda m, x, *_: [x * needs_value(x.shape[1])], [[n, 1, 1, 1] for n in (4, 6, 9)])
    assert not {"int", "type", "len", "float", "isinstance"} & globals().keys()


def test_the_text_of_a_jagged_size_is_its_number():
    def idiom(m, x, rows, lengths):
        return [rows * len(f"{len(rows)}") * len(str(rows.shape))]

    train(idiom, [[n, 1, 1, 1] for n in (4, 6, 9)])


def test_messages_and_large_divisors_need_no_program_of_their_own(log):
    def idiom(m, x, rows, lengths):
        n = x.shape[1]
        torch._assert(x.dim() == 3, f"expected 3 axes, got {x.shape} for {len(rows)} rows")
        x = x * (torch.compiler.is_compiling() | True)
        halves = (x.detach().half() * 9000 / (n * 20000)).float()
        return x / (n * 10**9) * 1e10, halves, F.embedding(lengths + 4, x.flatten(0, 1), 7)

    train(idiom, [[n, 3, 1, 1] for n in (4, 6, 9, 5)])
    assert len(log) == 2


def test_a_matrix_times_a_batch_is_one_product():
    def idiom(m, x, *_):
        return m.linear.weight @ x.mT, torch.ones(x.shape[1], x.shape[1]).tril() @ x

    train(idiom, [[n, 1, 1, 1] for n in (4, 6, 9)])
    lowered = tpurec.compile(Model(idiom).eval()).lower(torch.tensor([4, 1, 1, 1]))
    assert "batching_dims" not in re.sub(r"\w+_batching_dims", "", lowered.as_text())


def test_an_integer_beyond_32_bits_names_its_line():
    step = tpurec.compile(Model(lambda m, x, *_: [x.argmax(2) < x.shape[1] * 2**28]).eval())
    step(torch.tensor([4, 1, 1, 1]))
    step(torch.tensor([5, 1, 1, 1]))
    with pytest.raises(OverflowError, match=r"argmax.*float\(\)"):
        step(torch.tensor([9, 1, 1, 1]))


def test_an_operator_that_needs_the_longest_length_leaves_the_total_free(log):
    def idiom(m, x, rows, lengths):
        return (x @ x.mT).diagonal(0, 1, 2), rows

    train(idiom, [[6, 6, 6, 6], [7, 6, 5, 5], [6, 1, 2, 3], [7, 1, 1, 2], [6, 5, 1, 1]])
    assert len(log) == 2


def test_an_index_into_the_padding_is_out_of_range():
    step = tpurec.compile(Model(lambda m, x, rows, lengths: [x[:, lengths[1:] * 2]]).eval())
    for lengths in ([5, 1, 1, 1], [6, 1, 1, 2]):
        step(torch.tensor(lengths))
    with pytest.raises(IndexError, match=r"out of range.*lengths\[1:\]"):
        step(torch.tensor([6, 1, 1, 3]))


def test_arguments_that_are_padded_to_their_longest_history_share_a_program(log):
    def loss_fn(model, ids, weights, values, lengths):
        rows = model(ids) * weights[..., None] / ids.shape[1]
        jagged = fbgemm.jagged_to_padded_dense(model(values), [offsets(lengths)], [rows.shape[1]])
        return (rows * jagged).sum(), rows

    stock = nn.Embedding(9, 2)
    ours = sharded_copy(stock)
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn)
    for n in (3, 5, 7, 4, 9, 2, 11):
        ids, lengths = torch.randint(9, (4, n)), torch.tensor([n, 1, 0, 2])
        batch = ids, torch.rand(4, n), torch.randint(9, [n + 3]), lengths
        assert_close(step(*batch), eager_step(loss_fn, theirs, stock, *batch), atol=1e-5)
    assert_same_weights(ours, stock, atol=1e-5)
    assert len(log) == 3


def test_a_short_batch_does_not_pay_for_a_long_one(log):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval()
    step = tpurec.compile(model)
    for n in (32, 100, 1000, 32, 20, 30, 32, 100, 25, 900, 950):
        assert_close(step(x := torch.randn(4, 2, n)), model(x))
    assert len(log) == 6
    assert "x32xf32" in step.lower(torch.zeros(4, 2, 32)).as_text()
    assert not re.search(r"x\d{3,}xf32", step.lower(torch.zeros(4, 2, 25)).as_text())


def test_jagged_arguments_vary_after_a_short_batch(log):
    model = nn.Linear(1, 1).eval()
    step = tpurec.compile(model, loss_fn=lambda m, values, lengths: m(values).sum() * lengths)
    for n, samples in ((9, 4), (3, 2), (10, 4), (12, 4), (11, 4), (8, 4)):
        values, lengths = torch.randn(n, 1), torch.arange(samples)
        assert_close(step(values, lengths), model(values).sum() * lengths, atol=1e-5)
    assert len(log) == 4


def test_a_model_that_caches_by_length_gets_plain_numbers():
    masks = {}

    def loss_fn(model, x):
        n = x.shape[1]
        return model(x * masks.setdefault(n, torch.arange(n))[:, None])

    step = tpurec.compile(model := nn.Linear(1, 1).eval(), loss_fn=loss_fn)
    for x in (torch.randn(2, n, 1) for n in (2, 3, 4, 5, 3)):
        assert_close(step(x), loss_fn(model, x))
    assert list(map(type, masks)) == [int] * 4
