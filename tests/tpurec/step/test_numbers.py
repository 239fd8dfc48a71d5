"""Timestamps and hashes keep their digits."""

import copy
import warnings

import pytest
import torch
import torchrec
from torch import nn
from twins import assert_close, assert_same_weights, bags, eager_step, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

SECONDS = torch.tensor([1, 2, 3, 44]) + 1_700_000_000
LIMIT = torch.iinfo(torch.int64).max

EXACT = {
    "age": lambda t: (1_700_000_045.0 - t.double()).float(),
    "float64 result": lambda t: t.double() / 3,
    "milliseconds": lambda t: (t * 1000 - (t * 1000).min()).float(),
    "hash": lambda t: (t * 2654435761 >> 7) % 1009,
    "largest as a filler": lambda t: t.masked_fill(t % 2 == 0, LIMIT).min(),
    "index_add": lambda t: t.new_zeros(1).index_add(0, t * 0, t),
    "matrix product": lambda t: t.view(2, 2) @ torch.ones(2, 2, dtype=t.dtype),
    "just past 2^31": lambda t: t + (2**31 - 1_700_000_000),
    "large constant": lambda t: (t + torch.tensor(2**40)) % 1000,
}


@pytest.mark.filterwarnings("error:.*float64")
@pytest.mark.parametrize("function", EXACT.values(), ids=EXACT)
def test_what_follows_from_the_arguments_is_exact(function):
    step = tpurec.compile(nn.Identity().eval(), loss_fn=lambda _, t: function(t))
    torch.compiler.reset()
    for compiled in (step, torch.compile(function, backend="tpurec")):
        for times in (SECONDS - 1_700_000_000, SECONDS, SECONDS * 1000):
            torch.testing.assert_close(compiled(times), function(times), rtol=0, atol=0)


class Recency(nn.Module):
    def __init__(self):
        super().__init__()
        self.buckets, self.norm = nn.Embedding(7, 2), nn.BatchNorm1d(2)
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, times):
        self.seen += times.sum()
        rows = self.norm(self.buckets(times * 1000 % 7))
        return (rows * (times % 5)[:, None] + 1e-12 * self.seen).square().mean()


@pytest.mark.parametrize("way", ["calls", "run", "ahead"])
def test_training_goes_on_exactly_when_integers_outgrow_32_bits(way):
    stock = Recency()
    ours = copy.deepcopy(stock)
    theirs, optimizer = (torch.optim.Adam(m.parameters(), eps=1e-3) for m in (stock, ours))

    def batches(own):
        times = torch.zeros(4, dtype=torch.int64)  # refilled, as a loader may do
        for number, origin in enumerate((0, 0, 10**8, 10**8, 10**12)):
            own.param_groups[0]["lr"] = 0.1 / (1 + number)
            yield times.copy_(torch.arange(4) * (1 + number) + origin)

    step = tpurec.compile(ours, optimizer)
    given = batches(optimizer)
    losses = list(map(step, given) if way == "calls" else step.run(given, ahead=way == "ahead"))
    assert_close(losses, [eager_step(stock, theirs, times) for times in batches(theirs)])
    assert ours.seen == stock.seen
    assert_same_weights(ours, stock, atol=1e-5)
    assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"], atol=1e-5)


def test_times_in_a_sequence_are_exact_for_any_number_of_them(log):
    def forward(items, features):
        times = features["when"].values()
        ages = (1_700_000_100_000 - times).float()[:, None]
        return (items(features)["f"].values() * ages).sum(0)

    stock = torchrec.EmbeddingCollection([table(config=torchrec.EmbeddingConfig)])
    step = tpurec.compile(sharded_copy(stock).eval(), loss_fn=lambda m, x: forward(m, x))
    for ids in ([1, 2, 3], [4, 5]):
        features = bags(f=[ids], when=[[1_700_000_099_990 + id for id in ids]])
        assert_close(step(features), forward(stock, features), atol=1e-4)
    assert len(log) == 1


def test_float64_with_weights_warns_once_and_an_int64_that_would_wrap_raises():
    model = nn.Linear(1, 1).eval()
    step = tpurec.compile(model, loss_fn=lambda m, x: m(x).double().exp())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in (1, 1, 2):
            assert_close(step(torch.ones(size, 1)), model(torch.ones(size, 1)).double().exp())
    (message,) = [str(one.message) for one in seen if "float64" in str(one.message)]
    assert "m(x).double()" in message

    step = tpurec.compile(model, loss_fn=lambda m, t: (m.bias * 0 + 3).long() * t)
    with pytest.raises(IndexError, match=r"more than 32 bits.*\.long\(\) \* t"):
        step(SECONDS)
    with pytest.raises(OverflowError, match="subtracting an origin"):
        step(SECONDS * 1000)


def test_a_large_integer_in_a_buffer_is_exact_and_one_that_meets_weights_names_its_line():
    model, ids = nn.Linear(1, 2).eval(), torch.tensor([70_000, 90_001])
    model.register_buffer("factor", torch.tensor(2**40 + 1))
    step = tpurec.compile(model, loss_fn=lambda m, ids: ids * m.factor % 7)
    assert torch.equal(step(ids), ids * model.factor % 7)
    step = tpurec.compile(model, loss_fn=lambda m, ids: ids.gather(0, m.bias.argsort()))
    with pytest.raises(OverflowError, match=r"return their positions.*ids.gather"):
        step(ids * 2**32)


def test_a_batch_that_was_predicted_is_not_trained_on_when_it_is_run_again():
    def batches():
        yield from torch.tensor([[3], [100_000]])
        model.train()

    model = nn.Linear(1, 1).eval()
    optimizer, before = torch.optim.SGD(model.parameters()), model.bias.item()
    step = tpurec.compile(model, optimizer, loss_fn=lambda m, t: m.bias * (t * t % 7))
    with pytest.raises(IndexError, match="pass this batch again"):
        list(step.run(batches()))
    assert model.bias.item() == before


class Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * (1 + 2j)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - 2j)


def test_gradients_pass_through_complex_numbers_and_a_complex_parameter_is_refused():
    def loss_fn(model, x):
        z = torch.fft.rfft(model(x))
        return torch.fft.irfft(Turn.apply(z) * z.detach()).square().mean()

    stock, x = nn.Linear(4, 4), torch.randn(3, 4)
    ours = copy.deepcopy(stock)
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.01) for model in (stock, ours))
    tpurec.compile(ours, optimizer, loss_fn=loss_fn)(x)
    eager_step(lambda: loss_fn(stock, x), theirs)
    assert_same_weights(ours, stock, atol=1e-5)
    model = nn.ParameterList([torch.ones(1, dtype=torch.complex64)])
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(NotImplementedError, match="is complex"):
        tpurec.compile(model, optimizer, loss_fn=lambda m: torch.view_as_real(m[0]).sum())()
