"""Tables that a compiled step computes with whole, and ids that the model draws at random."""

import functools
import re

import pytest
import torch
import torchrec
from torch import nn
from torch.nn import functional as F
from torchrec import KeyedJaggedTensor
from twins import (
    assert_close,
    assert_same_weights,
    eager_step,
    fuse,
    plan_as,
    random_bags,
    table,
    twins,
    weight_of,
)

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

ROWS, WIDTH = 37, 8


def models(sharding="row_wise", engine="tensorcore"):
    """The tied table is stacked behind another."""
    configs = [table("other", 13, WIDTH, "g"), table("t", ROWS, WIDTH, "fh")]
    stock, ours = (torchrec.EmbeddingBagCollection(configs) for _ in range(2))
    ours.load_state_dict(stock.state_dict())
    return stock, tpurec.shard(ours, plan_as(ours, sharding, compute_kernels=[engine]))


def tied_softmax(model, features, targets):
    queries = model(features).values().view(-1, 3, WIDTH).sum(1)
    logits = F.linear(queries, F.normalize(weight_of(model)), torch.arange(ROWS).cos())
    return F.cross_entropy(logits, targets, label_smoothing=0.1), logits


def draw():
    return random_bags("fgh", 4, 13), torch.randint(ROWS, [4])


def follow(stock, ours, loss_fn=tied_softmax, make=torch.optim.Adam, **options):
    theirs, optimizer = (make(model.parameters(), lr=0.1, eps=1e-2) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn, **options)
    for _ in range(3):
        batch = draw()
        expected = eager_step(functools.partial(loss_fn, stock), theirs, *batch)
        assert_close(step(*batch), expected, atol=1e-5)
    assert_same_weights(ours, stock, atol=1e-5)


@pytest.mark.parametrize(
    ("sharding", "engine"),
    [
        ("row_wise", "tensorcore"),
        ("table_wise", "tensorcore"),
        ("column_wise", "tensorcore"),
        ("data_parallel", "tensorcore"),
        ("row_wise", "host"),
        pytest.param("row_wise", "sparsecore", marks=pytest.mark.slow),
        pytest.param("grid_shard", "sparsecore", marks=pytest.mark.slow),
    ],
)
def test_a_tied_table_takes_one_step_under_any_plan(sharding, engine, request):
    if engine == "sparsecore":
        request.getfixturevalue("emulated_tpu")
    make = torchrec.optim.RowWiseAdagrad if engine == "tensorcore" else torch.optim.Adam
    follow(*models(sharding, engine), make=make)


def test_any_operator_may_follow():
    def loss_fn(model, features, targets):
        weight = weight_of(model)
        logits = model(features)["f"] @ weight.T
        hidden = logits.scatter(1, targets[:, None], -9.0)[:, 1:]
        others = logits.topk(3)[0], logits.argmax(1), logits.cumsum(1), -weight.unfold(0, 2, 3)
        return hidden.softmax(1).square().sum() + weight.var(0).sum() + weight.mean() + others[
            3
        ].mean(), *others

    follow(*models(), loss_fn)


@pytest.mark.parametrize("padding_idx", [0, 3, -1])
def test_the_padding_row_of_a_computed_table_has_no_gradient(padding_idx):
    def loss_fn(model, *_):
        rows = F.embedding(torch.arange(ROWS), F.normalize(weight_of(model)), padding_idx)
        return rows.cos().sum(), rows

    follow(*models(), loss_fn)


def test_it_is_accumulated_and_clipped():
    stock, ours = models()
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.5) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=tied_softmax, accumulate=2, max_grad_norm=0.1)
    for _ in range(2):
        theirs.zero_grad()
        for batch in (draw(), draw()):
            step(*batch)
            (tied_softmax(stock, *batch)[0] / 2).backward()
        assert_close(step.grad_norm, nn.utils.clip_grad_norm_(stock.parameters(), 0.1))
        theirs.step()
    assert_same_weights(ours, stock)


def test_a_failed_step_leaves_it_alone():
    stock, ours = models()
    fuse(torch.optim.Adam, ours, weight_decay=0.1)
    with pytest.raises(IndexError, match="Nothing was updated"):
        tpurec.compile(ours, loss_fn=tied_softmax)(draw()[0], torch.full([4], ROWS))
    assert_same_weights(ours, stock, atol=0)


def next_item(items, ids):
    return F.cross_entropy(items(ids) @ items.weight.T, ids)


def large_step():
    with torch.device("meta"):
        items = nn.Embedding(2**22 + 1, 128)
    tpurec.shard(items, plan_as(items, "row_wise"))
    return tpurec.compile(items, torch.optim.SGD(items.parameters()), loss_fn=next_item)


def test_neither_its_rows_nor_its_logits_travel():
    text = large_step().lower(torch.arange(8)).compile().as_text()
    exchanges = re.findall(
        r"= (.*?) (?:all-\w+(?:-all)?|collective-permute|reduce-scatter)\(", text
    )
    assert exchanges and not any(re.search(r"[\[,]\d{6}", shape) for shape in exchanges)


@pytest.mark.lowered
@pytest.mark.parametrize("topology", ["v5p-8", "v5e-4"])
def test_it_lowers_for_tpu(topology):
    with tpurec.use_devices(tpurec.describe_tpu(topology, lower_only=True)):
        assert "stablehlo.dot_general" in large_step().lower(torch.arange(8)).as_text()


def sampled(model, queries):
    """The number of queries is random too."""
    is_kept = torch.rand(len(queries)) < 0.7
    used_last = torch.randint(8, [3])
    ids = torch.multinomial(torch.ones(8), 5, replacement=True)
    kept = queries[is_kept]
    rows = model(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))).values()
    more = weight_of(model)[torch.randint(8, (kept.shape[0], 2))]
    return (kept @ rows.T).square().sum() + (more * kept[:, None]).sum() + ids.sum(), ids, used_last


def test_random_ids_are_those_that_eager_mode_draws(log):
    stock, ours = twins()
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.01) for model in (stock, ours))
    batches = list(torch.randn(4, 16, 4))
    torch.manual_seed(1)
    expected = [(eager_step(sampled, theirs, stock, x), torch.rand(())) for x in batches]
    torch.manual_seed(1)
    results = tpurec.compile(ours, optimizer, loss_fn=sampled).run(batches)
    assert_close([(result, torch.rand(())) for result in results], expected, atol=1e-5)
    assert_same_weights(ours, stock)
    assert len(log) == 1


def test_sparse_adam_moves_just_the_rows_that_were_drawn():
    stock, ours = (
        nn.Embedding.from_pretrained(torch.ones(50, 2), False, sparse=True) for _ in "ab"
    )

    def loss_fn(model):
        return model(torch.randint(50, [6])).square().sum()

    theirs, optimizer = (torch.optim.SparseAdam(model.parameters(), 0.1) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn)
    for seed in range(3):
        torch.manual_seed(seed)
        step()
        torch.manual_seed(seed)
        eager_step(loss_fn, theirs, stock)
    assert_same_weights(ours, stock)


def test_ids_that_repeat_many_times_are_looked_up_once():
    def loss_fn(model, ids):
        rows = model(ids)
        unit = rows / rows.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        return (unit * rows.sum(2, keepdim=True).cos() + rows.sum(1, keepdim=True) / 99).mean()

    stock, ours = (
        nn.Embedding.from_pretrained(torch.arange(36.0).view(9, 4), False, 3) for _ in "ab"
    )
    with tpurec.use_devices(1):
        tpurec.shard(ours)
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 10) for model in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn)
    for rows in (8, 5):
        ids = torch.randint(rows, (2**12, 16))
        assert_close(step(ids), eager_step(loss_fn, theirs, stock, ids))
    assert_same_weights(ours, stock, atol=1e-3)
    assert not re.search(r"sqrt.*4096x16", step.lower(ids).as_text())
    with pytest.raises(IndexError, match="id 9"):
        step(ids + 5)


def test_the_gradients_of_repeated_ids_are_summed_in_float32():
    def loss_fn(model, ids):
        return model(ids).bfloat16().float().sum()

    table = nn.Embedding.from_pretrained(torch.zeros(2, 4), freeze=False)
    with tpurec.use_devices(1):
        tpurec.shard(table)
    step = tpurec.compile(table, torch.optim.SGD(table.parameters(), 1), loss_fn=loss_fn)
    step(torch.arange(2**16) % 2)
    assert_close(table.weight.detach().cpu()[:], torch.full((2, 4), -(2.0**15)))
