"""Eager steps on CPU devices, in which the kernels read the caller's ids and every shard."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from parity import ADAPTIVE, FEATURES, Case, check, placement
from torchrec import DataType, EmbeddingConfig, KeyedJaggedTensor, PoolingType, optim
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    fuse,
    random_bags,
    table,
    twins,
    weight_of,
)

import tpurec
from tpurec.embeddings.kernels.cpu import threads
from tpurec.embeddings.lookup import results
from tpurec.embeddings.lookup.router import Router


@pytest.fixture
def without_programs():
    with mock.patch.object(Router, "pack", side_effect=AssertionError("A program was used.")):
        yield


def drawn_case(seed):
    draw = random.Random(seed)
    devices, pooled = draw.randint(1, 4), draw.random() < 0.75
    weighted, configs, placed, optimizers = pooled and draw.random() < 0.3, [], [], []
    rule = draw.choice(["raise", "wrap", "skip"][: 2 + pooled])
    kind = draw.choice([optim.RowWiseAdagrad, torch.optim.Adam])
    for index in range(draw.randint(1, 5)):
        features, rows = draw.sample(FEATURES, draw.choice([1, 1, 2])), draw.choice([1, 9, 3000])
        if pooled:
            pooling = PoolingType.MEAN if not weighted and draw.random() < 0.3 else PoolingType.SUM
            config = table(f"t{index}", rows, draw.choice([6, 6, 20]), features, pooling=pooling)
            config.data_type = (
                DataType.BF16 if kind is not torch.optim.Adam and index else DataType.FP32
            )
        else:
            config = table(f"t{index}", rows, 6, features, EmbeddingConfig)
        first, width = draw.randrange(devices), config.embedding_dim
        layouts = [
            ("table_wise", width, [range(first, first + 1)]),
            ("table_row_wise", width, [range(first, devices)]),
            ("row_wise", width, [range(devices)]),
            ("data_parallel", width, [range(devices)]),
            ("grid_shard", width // 2, [range(first, devices), range(first + 1)]),
        ]
        configs.append(config)
        placed.append(placement(config, *draw.choice(layouts[: 4 + (kind is torch.optim.Adam)])))
        optimizers.append(("fused" if draw.random() < 0.85 else "frozen", kind, ADAPTIVE))
    sizes = {"batch_size": draw.choice([1, 7, 40]), "longest": draw.choice([1, 3, 24 * pooled + 1])}
    return Case(
        devices, configs, placed, optimizers, weighted, seed=seed, out_of_range=rule, **sizes
    )


@pytest.mark.parametrize("seed", range(40))
def test_drawn_cases_match_torchrec(seed, monkeypatch, without_programs, quick_xla):
    if seed % 2:  # so that threads share tables
        monkeypatch.setattr(threads, "ELEMENTS_PER_PART", 1000)
    check(drawn_case(seed), compiled=False)


def test_every_copy_of_a_replicated_table_is_updated(without_programs):
    stock, ours = twins([table(rows=9)], "data_parallel")
    fuse(torch.optim.SGD, stock, ours, lr=1.0)
    for module in (stock, ours):
        module(bags(f=[[1, 2], [2], [8]])).values().sin().sum().backward()
    (arrays,) = ours.store.materialize()
    copies = [torch.tensor(shard.data.tolist()) for shard in arrays["weight"].addressable_shards]
    torch.testing.assert_close(copies, [weight_of(stock).detach()] * 2)


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_an_id_out_of_range_is_refused_and_changes_nothing(bad, sharding, without_programs):
    stock, ours = twins([table(rows=9)], sharding)
    fuse(torch.optim.SGD, ours, lr=1.0)
    for _ in range(2):  # before and after the tables are laid out
        with pytest.raises(IndexError, match=f"Feature 'f' has id {bad}, but table 't'"):
            ours(bags(f=[[1], [2, bad]]))
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("lookups", [1, 2])
def test_the_batch_s_memory_may_be_reused_before_backward(lookups):
    configs = [table("t", 9, features="f"), table("u", 9, features="g")]
    stock, ours = twins(configs, "row_wise", is_weighted=True)
    fuse(torch.optim.SGD, stock, ours, lr=1.0)
    for module in (stock, ours):
        parts = torch.tensor([1, 2, 3]), torch.tensor([0.5, 2, 3]), torch.tensor([0, 1, 3, 3, 3])
        features = KeyedJaggedTensor(["f", "g"], *parts[:2], offsets=parts[2])
        loss = sum(module(features).values().sin().sum() for _ in range(lookups))
        for part in parts if module is ours else ():
            part.numpy()[:] = 12
        loss.backward()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_memory_of_lengths_and_of_narrow_ids_may_be_reused_too(dtype):
    stock, ours = twins([table(rows=9)], "row_wise")
    fuse(torch.optim.SGD, stock, ours, lr=1.0)
    for module in (stock, ours):
        ids, lengths = torch.tensor([1, 2, 3], dtype=dtype), torch.tensor([2, 1], dtype=dtype)
        loss = module(KeyedJaggedTensor(["f"], ids, lengths=lengths)).values().sin().sum()
        if module is ours:
            ids.numpy()[:] = lengths.numpy()[:] = 12
        loss.backward()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x[1:], lambda x: x.numpy()[1:], torch.from_dlpack]
)
def test_a_large_result_s_memory_is_used_again_only_when_nothing_is_on_it(hold, monkeypatch):
    monkeypatch.setattr(results, "LARGE_RESULT", 1)
    stock, ours = twins([table(rows=9)], "row_wise")
    batches = [bags(f=[[row], [row, 8], []]) for row in range(6)]
    with torch.no_grad():
        held = [hold(ours(batch).values()) for batch in batches]
        for batch, own in zip(batches, held, strict=True):
            assert_close(torch.as_tensor(own), torch.as_tensor(hold(stock(batch).values())))
        del held, own
        with mock.patch.object(results, "aligned_array", side_effect=AssertionError("Not reused.")):
            for batch in batches:
                last = ours(batch).values()  # which lives on during the next lookup
                assert_close(last, stock(batch).values())


def test_inline_steps_and_programs_take_turns_on_the_same_rows():
    stock, ours = twins([table(rows=30)], "row_wise")
    fuse(optim.RowWiseAdagrad, stock, ours, **ADAPTIVE)
    for lookups in (1, 2, 1, 2, 1):  # two in one backward need a program, which moves the arrays
        batches = [bags(f=torch.randint(30, (4, 3)).tolist()) for _ in range(lookups)]
        for module in (stock, ours):
            sum(module(one).values().sin().sum() for one in batches).backward()
        assert_same_weights(ours, stock)


def test_a_chosen_exchange_is_run(monkeypatch, compilations):
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")
    tpurec.EmbeddingBagCollection([table()])(bags(f=[[1], [2]]))
    assert "jit(_lookup)" in compilations


def in_threads(work, count=4):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (start.wait(), work(number))[1], range(count)))


def test_threads_may_make_the_first_lookup_at_once(without_programs):
    tables, features = tpurec.EmbeddingBagCollection([table(rows=100_000)]), bags(f=[[1, 7], [3]])
    results = in_threads(lambda _: tables(features).values())
    assert_close(results, [tpurec.unshard(tables)(features).values()] * 4)


@pytest.mark.parametrize("lookups", [1, 2])
def test_threads_that_train_lose_no_update(lookups, quick_xla):
    stock, ours = twins([table(rows=50, width=16)])
    fuse(torch.optim.SGD, stock, ours, lr=2**-10)
    features = random_bags(size=2000, rows=50, longest=10)

    def train(module, steps):
        for _ in range(steps):
            sum(module(features).values().sum() for _ in range(lookups)).backward()

    train(stock, 40)
    in_threads(lambda _: train(ours, 10))
    assert_same_weights(ours, stock)
