"""How ids and rows travel between the devices of the tensorcore and host engines."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torchrec
from parity import ADAPTIVE, Case, check, placement
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    first_buffers,
    fuse,
    loss_of,
    plan_as,
    random_bags,
    table,
    twins,
)

import tpurec
from tpurec.embeddings.engines.tensorcore import blocks
from tpurec.embeddings.engines.tensorcore.bucketize import Bucketizer
from tpurec.embeddings.engines.tensorcore.strategies import DistinctRows, PartialSums
from tpurec.embeddings.kernels.operands import PADDING

pytestmark = pytest.mark.usefixtures("quick_xla")


@pytest.fixture(autouse=True)
def never_inline(monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")


def test_a_repeated_id_is_sent_once():
    _, ours = twins([table(rows=100, features="fg")])
    strategy = first_buffers(ours, bags(f=[[7], [7, 8], [7], [7]], g=[[7], [8], [9], [7]]))
    assert (strategy.wanted != PADDING).sum(axis=(1, 2)).tolist() == [2, 2]


def test_long_bags_return_as_one_sum():
    _, ours = twins([table(rows=100)], "table_wise")
    strategy = first_buffers(ours, bags(f=[list(range(50)), list(range(50, 100))]))
    assert (strategy.targets != PADDING).sum(axis=(1, 2)).tolist() == [1, 1]


def test_sums_that_are_bucketized_in_one_pass_match_torchrec_as_their_buffers_grow():
    configs = [table("a", 5000, 6, "ab"), table("b", 5000, 6, "c"), table("c", 5000, 6, "a")]
    placed = (
        placement(configs[0], "grid_shard", 3, [range(3), range(1, 3)]),
        placement(configs[1], "table_wise", 6, [range(2, 3)]),
        placement(configs[2], "row_wise", 6, [range(4)]),
    )
    stock = torchrec.EmbeddingBagCollection(configs)
    plan = tpurec.Plan(tpurec.Topology("test", 4, 2**30), placed)
    with tpurec.use_devices(4):
        ours = tpurec.shard(copy.deepcopy(stock), plan)
    fuse(torch.optim.SGD, stock, ours, lr=1e-3)
    with mock.patch.object(Bucketizer, "_partial_sums", side_effect=AssertionError):
        for size, longest in [(1000, 20), (1024, 0), (600, 120), (1021, 1)]:
            features = random_bags("cab", size, 5000, longest)
            assert_close(ours(features).values(), stock(features).values(), atol=1e-4)
            for module in (stock, ours):
                loss_of(module, features).backward()
    assert type(first_buffers(ours, features)) is PartialSums
    assert_same_weights(ours, stock, atol=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
def test_sums_that_the_cpu_kernels_add_up_match_torchrec(monkeypatch, weighted):
    monkeypatch.setattr(blocks, "LARGE_BLOCK", 0)
    monkeypatch.setattr(PartialSums, "output_dist", None)
    configs = [table("a", 5000, 6, "ab"), table("b", 5000, 6, "c")]
    placed = [
        placement(configs[0], "grid_shard", 3, [range(3), range(1, 3)]),
        placement(configs[1], "column_wise", 3, [range(1), range(2, 3)]),
    ]
    optimizers = [("fused", torchrec.optim.RowWiseAdagrad, ADAPTIVE)] * 2
    case = Case(3, configs, placed, optimizers, weighted, batch_size=400, longest=6)
    ours = check(case, compiled=True)
    assert type(first_buffers(ours, random_bags("abc", 400, 5000, 6, weighted))) is PartialSums


@pytest.mark.parametrize(("rows", "expected"), [(90, DistinctRows), (5000, PartialSums)])
def test_the_ragged_exchange_matches_torchrec(rows, expected):
    configs = [table("a", rows, 6, "ab"), table("b", rows, 6, "c")]
    placed = [
        placement(configs[0], "grid_shard", 3, [range(3), range(1, 3)]),
        placement(configs[1], "column_wise", 3, [range(1), range(2, 3)]),
    ]
    optimizers = [("fused", torchrec.optim.RowWiseAdagrad, ADAPTIVE)] * 2
    case = Case(3, configs, placed, optimizers, True, batch_size=400, longest=6, exchange="ragged")
    ours = check(case, compiled=True)
    features = random_bags("abc", 400, rows, 6, weighted=True)
    assert type(first_buffers(ours, features)) is expected
    assert all(engine.comm.ragged for engine in ours.store.layout().engines)


@pytest.mark.parametrize("rows", [4, 500], ids=["distinct rows", "partial sums"])
def test_weights_of_ids_get_their_gradient(rows):
    stock, ours = twins([table(rows=rows)], is_weighted=True)
    features, gradients = random_bags(rows=rows, longest=9, weighted=True), []
    for module in (ours, stock):
        weights = features.weights().requires_grad_()
        gradients += torch.autograd.grad(loss_of(module, features), weights)
    assert_close(*gradients)


def test_bfloat16_on_the_wire_rounds_rows_and_gradients_only():
    stock = torchrec.EmbeddingBagCollection([table(rows=1001)])
    plan = replace(plan_as(stock, "row_wise"), exchange_dtype="bfloat16")
    ours = tpurec.shard(copy.deepcopy(stock), plan)
    weight, gradient = stock.embedding_bags["t"].weight.detach(), torch.randn(2, 4)
    fuse(torch.optim.SGD, ours, lr=1)
    result = ours(bags(f=[[999], [1000]])).values()
    assert torch.equal(result, weight[999:].bfloat16().float())
    result.backward(gradient)
    assert_close(ours.embedding_bags["t"].weight[999:], weight[999:] - gradient.bfloat16())


def test_host_tables_are_in_host_memory():
    configs = [table()]
    plan = plan_as(configs, "row_wise", compute_kernels=["fused_uvm"])
    ours = tpurec.EmbeddingBagCollection(configs, plan=plan)
    eager = torch.optim.Adagrad(ours.parameters())
    loss_of(ours, bags(f=[[1]])).backward()
    eager.step()
    assert {array.sharding.memory_kind for array in ours.store.materialize()[0].values()} == {
        "pinned_host"
    }
