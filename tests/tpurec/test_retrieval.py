"""`tpurec.top_k`, against torch's `topk` of all scores."""

import pytest
import torch
from torch import nn
from torchrec import JaggedTensor
from twins import assert_close, plan_as, random_bags

import tpurec
from tpurec.embeddings.lookup import ranking

pytestmark = pytest.mark.usefixtures("quick_xla")

ROWS, WIDTH = 701, 16


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ranking, "BLOCK_SCORES", 64 * WIDTH)


def tables(sharding="row_wise", engine="tensorcore", dtype=torch.float32):
    """The ranked table is stacked behind another, and its scores are mostly negative."""
    model = nn.ModuleList([nn.Embedding(13, WIDTH), nn.Embedding(ROWS, WIDTH)]).to(dtype)
    model[1].weight.data -= 1
    weight = model[1].weight.detach().float().clone()
    return tpurec.shard(model, plan_as(model, sharding, compute_kernels=[engine])).eval(), weight


def expected(queries, weight, k, exclude=None):
    scores = queries @ weight.T
    for row, ids in zip(scores, exclude.to_dense() if exclude else (), strict=False):
        row[ids] = -torch.inf
    return tuple(scores.topk(k))


def some_of_the_best(queries, weight):
    lengths = torch.randint(6, [len(queries)])
    best = expected(queries, weight, 5)[1]
    return JaggedTensor(best[torch.arange(5) < lengths[:, None]], lengths=lengths)


@pytest.mark.parametrize(
    ("sharding", "engine", "dtype"),
    [
        ("row_wise", "tensorcore", torch.float32),
        ("table_wise", "tensorcore", torch.bfloat16),
        ("column_wise", "tensorcore", torch.float32),
        ("data_parallel", "tensorcore", torch.float32),
        ("row_wise", "host", torch.float32),
        pytest.param("row_wise", "sparsecore", torch.float32, marks=pytest.mark.slow),
        pytest.param("grid_shard", "sparsecore", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_it_finds_the_best_rows_under_any_plan(sharding, engine, dtype, request):
    if engine == "sparsecore":
        request.getfixturevalue("emulated_tpu")
    model, weight = tables(sharding, engine, dtype)
    queries = torch.rand(5, WIDTH)
    with torch.no_grad():
        for k, exclude in ((3, some_of_the_best(queries, weight)), (ROWS, None)):
            scores, ids = tpurec.top_k(queries, model[1].weight, k, exclude=exclude)
            assert_close(scores, expected(queries, weight, k, exclude)[0], atol=1e-5)
            assert_close(scores, (queries @ weight.T).gather(1, ids), atol=1e-5)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_in_a_compiled_step_it_follows_training_and_bags_of_any_length(is_sharded, log):
    def loss_fn(model, queries, seen):
        exclude = seen["f"]
        return model[1](exclude.values()).sum(), tpurec.top_k(
            queries, model[1].weight, 4, exclude=exclude
        )

    model = tables()[0].train()
    model = model if is_sharded else tpurec.unshard(model)
    step = tpurec.compile(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn=loss_fn)
    for _ in range(3):
        queries, seen = torch.rand(5, WIDTH), random_bags(rows=ROWS)
        weight = model[1].weight.detach().clone()
        seen.values()[: seen.lengths()[0]] = expected(queries, weight, 1)[1][0]
        assert_close(step(queries, seen)[1], expected(queries, weight, 4, seen["f"]), atol=1e-5)
    assert len(log) <= 2


def test_eager_scores_have_gradients_and_a_compiled_loss_may_not_need_them():
    model, weight = tables()
    queries, gradients = torch.rand(3, WIDTH, requires_grad=True), []
    for own in (model[1].weight, weight.requires_grad_()):
        gradients.append(
            torch.autograd.grad(tpurec.top_k(queries, own, 2)[0].sum(), (queries, own))
        )
    assert_close(*gradients, atol=1e-5)
    step = tpurec.compile(
        model.train(),
        torch.optim.SGD(model.parameters()),
        loss_fn=lambda m, x: tpurec.top_k(x, m[1].weight, 2)[0].sum(),
    )
    with pytest.raises(NotImplementedError, match="scores of top_k have no gradient"):
        step(queries.detach())


def test_missing_results_and_bad_arguments():
    weight = tpurec.shard(nn.Embedding.from_pretrained(torch.eye(3))).weight
    queries, seen = torch.ones(1, 3), JaggedTensor(torch.tensor([0, 2]), lengths=torch.tensor([2]))
    for own in (weight, torch.eye(3)):
        scores, ids = tpurec.top_k(queries, own, 2, exclude=seen)
        assert (scores.tolist(), ids.tolist()) == ([[1, -torch.inf]], [[1, -1]])
    with pytest.raises(ValueError, match="k is 4"):
        tpurec.top_k(queries, weight, 4)
    with pytest.raises(ValueError, match="1 bags for 2 queries"):
        tpurec.top_k(torch.ones(2, 3), weight, 1, exclude=seen)
    seen.values()[1] = 3
    with pytest.raises(IndexError, match="exclude has id 3"):
        tpurec.top_k(queries, weight, 1, exclude=seen)


@pytest.mark.lowered
@pytest.mark.parametrize(("name", "engine"), [("v5p-8", "sparsecore"), ("v5e-4", "tensorcore")])
def test_it_lowers_for_tpu_with_no_score_for_every_row(name, engine):
    with tpurec.use_devices(tpurec.describe_tpu(name, lower_only=True)):
        model = tables("row_wise", engine)[0]
    step = tpurec.compile(model, loss_fn=lambda m, x: tpurec.top_k(x, m[1].weight, 4))
    text = step.lower(torch.rand(8, WIDTH)).as_text()
    assert "all_gather" in text and f"8x{ROWS}x" not in text
