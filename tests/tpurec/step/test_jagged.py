"""Towers that take sequences: padding reaches nothing, and saves compilations where it can."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchrec import KeyedJaggedTensor
from towers import ROWS, WIDTH, assert_trained_alike, follow, pooled, sequences
from twins import assert_close, bags, fuse, random_bags, sharded_copy

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

fbgemm = torch.ops.fbgemm


class Model(nn.Module):
    def __init__(self, tower):
        super().__init__()
        self.items, self.bags = sequences("f", "g", need_indices=True), pooled("f")
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.tower = tower

    def forward(self, features):
        loss, *rest = self.tower(self, self.items(features), features)
        return loss.square().mean(), *rest


def train(tower, draw, log):
    stock = Model(tower)
    ours = sharded_copy(stock)
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.05) for model in (stock, ours))
    follow(tpurec.compile(ours, optimizer), stock, theirs, lambda: (draw(),))
    assert_trained_alike(ours, stock)
    return log[1:]


def row_by_row(m, rows, features):
    """Zeros in the padding would make NaN here, and ones would change the means."""
    f, g = rows["f"], rows["g"]
    x = m.norm(m.linear(f.values() / f.values().norm(dim=1, keepdim=True))).softmax(1)
    x = x + m.linear.bias / g.values().abs().sum() + (m.norm.weight / f.values()).tanh() / 100
    by_id = F.cross_entropy(x, f.weights() % WIDTH)
    odd = F.binary_cross_entropy_with_logits(g.values()[:, 0], (g.weights() % 2).float())
    return x.mean(0) + by_id + odd, x, features["g"].values()


def through_jagged_operators(m, rows, features):
    f, offsets = rows["f"], rows["f"].offsets()
    dense = m.linear(fbgemm.jagged_2d_to_dense(f.values(), offsets, 2))
    back, _ = fbgemm.dense_to_jagged(dense, [offsets])
    places = fbgemm.offsets_range(offsets[:-1], back.shape[0])
    query = rows["g"].to_padded_dense(1)[:, 0].repeat_interleave(f.lengths(), dim=0)
    scores = (back * query * f.values()).sum(1) + places
    ids = features["f"].to_padded_dense(4, -1)
    return fbgemm.jagged_to_padded_dense(scores, [offsets], [3], 0.5), ids, features.lengths()


def building_features(m, rows, features):
    first, second = features.permute([1, 0]).split([1, 1])
    renamed = KeyedJaggedTensor.from_jt_dict({"f": first["g"]})
    shifted = KeyedJaggedTensor(["f"], (second.values() + 5) % ROWS, lengths=second.lengths())
    return (m.bags(renamed).values() - m.bags(shifted).values() + m.bags(second).values() + 1,)


@pytest.mark.parametrize("tower", [row_by_row, through_jagged_operators, building_features])
def test_padding_changes_nothing_and_one_program_serves(tower, log):
    assert train(tower, lambda: random_bags("fg", 6, ROWS), log) == []


@pytest.mark.parametrize(
    ("tower", "reason"),
    [
        (lambda m, rows, _: [rows["f"].values().unfold(0, 2, 1) * 9], "reach aten.unfold"),
        (
            lambda m, rows, _: [rows["f"].values().sum(0) / sum(range(len(rows["f"].values())))],
            "range(len",
        ),
    ],
    ids=["across rows", "length in Python"],
)
def test_where_padding_would_matter_each_length_compiles_and_says_why(tower, reason, log):
    batches = iter([bags(f=[[1], f], g=[[], []]) for f in ([2], [3, 4], [5])])
    (message,) = train(tower, lambda: next(batches), log)
    assert reason in message


def test_features_that_must_be_equally_long_are_checked():
    ours = sharded_copy(Model(lambda m, rows, _: [rows["f"].values() * rows["g"].values()])).eval()
    step = tpurec.compile(ours)
    for features in (bags(f=[[1, 2]], g=[[3, 4]]), bags(f=[[1, 2, 3]], g=[[4]])):
        torch.testing.assert_close(step(features), ours(features))
    with pytest.raises(RuntimeError, match=r"broadcast|size"):
        step(bags(f=[[1, 2, 3]], g=[[4, 5]]))


@pytest.mark.slow
def test_a_thousand_batches_of_varying_lengths_compile_a_few_times(compilations):
    def loss(model, features):
        rows = model(features)
        return sum(rows[key].to_padded_dense(8).square().mean() for key in "fg")

    ours = sharded_copy(sequences("f", "g"))
    fuse(torch.optim.SGD, ours, lr=1e-6)
    longest = (int(torch.randint(1, min(2 + n // 4, 60), ())) for n in range(1000))
    batches = (random_bags("fg", 32, ROWS, own) for own in longest)
    assert all(result.isfinite() for result in tpurec.compile(ours, loss_fn=loss).run(batches))
    assert 1 <= len(compilations) <= 8


def test_ids_beyond_32_bits_may_go_to_a_sequence_lookup():
    stock = sequences("f")
    step = tpurec.compile(
        sharded_copy(stock, out_of_range="wrap").eval(), loss_fn=lambda m, x: m(x)["f"].values()
    )
    rows = stock.embedding_configs()[0].num_embeddings
    assert_close(step(bags(f=[[rows * 2**40 + 1], [2]])), stock(bags(f=[[1], [2]]))["f"].values())
