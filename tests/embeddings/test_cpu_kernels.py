"""The paths of large tables and batches: kernels for one width, in parts, on several threads."""

import numba
import pytest
import torch
from parity import ADAPTIVE, Case, check, placement
from torchrec import EmbeddingConfig, optim
from twins import bags, fuse, table

import tpurec
from tpurec.embeddings.kernels.cpu import threads


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch, quick_xla):
    monkeypatch.setattr("tpurec.embeddings.kernels.cpu.LARGE_ELEMENTS", 0)
    monkeypatch.setattr(threads, "ELEMENTS_PER_PART", 1000)


def on_one_device(configs, **fields):
    placed = [placement(one, "table_wise", one.embedding_dim, [range(1)]) for one in configs]
    optimizers = [("fused", optim.RowWiseAdagrad, ADAPTIVE)] * len(configs)
    return Case(1, configs, placed, optimizers, **{"batch_size": 30, "longest": 40} | fields)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.slow
def test_bags_in_two_stacks_match_torchrec(weighted, compiled):
    configs = [table("s", 5000, 8, "a"), table("wide", 3000, 131, "b"), table("t", 700, 8, "c")]
    check(on_one_device(configs, weighted=weighted), compiled)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(optim.RowWiseAdagrad, {}), (optim.PartialRowWiseLAMB, {"weighted": True, "lookups": 2})],
)
def test_column_shards_share_their_rows_sums(kind, fields):
    configs = [table(name, rows, 8, name) for name, rows in zip("abc", (5000, 7, 90), strict=True)]
    placed = [placement(one, "column_wise", 4, [range(1), range(1, 2)]) for one in configs]
    optimizers = [("fused", kind, ADAPTIVE)] * 2 + [("frozen", None, None)]
    check(Case(2, configs, placed, optimizers, batch_size=30, longest=40, **fields), compiled=False)


def test_only_an_ordinary_optimizer_moves_the_other_rows_of_a_stack(monkeypatch):
    monkeypatch.setattr("tpurec.embeddings.kernels.cpu._ROWS_AT_ONCE", 97)
    configs = [table(name, rows, 8, name) for name, rows in zip("abc", (500, 301, 77), strict=True)]
    placed = [placement(one, "row_wise", 8, [range(2)]) for one in configs]
    adam = torch.optim.Adam, ADAPTIVE | {"weight_decay": 0.1}
    optimizers = [(mode, *adam) for mode in ("ordinary", "fused", "ordinary")]
    check(Case(2, configs, placed, optimizers, batch_size=30), compiled=True)


def test_a_moment_decays_to_zero_and_not_to_a_subnormal_number():
    tables = tpurec.EmbeddingBagCollection([table()])
    fuse(torch.optim.SGD, tables, lr=0.1, momentum=0.5)
    for scale in (1e-37, 0, 0, 0, 0):
        (scale * tables(bags(f=[[1]])).values()).sum().backward()
    (state,) = tables.fused_optimizer.state_dict()["state"].values()
    assert not state["momentum_buffer"].any()


def test_an_untouched_weight_decays_to_zero_too():
    tables = tpurec.EmbeddingBagCollection(
        [table(init_fn=lambda w: torch.nn.init.constant_(w, 1e-37))]
    )
    optimizer = torch.optim.SGD(tables.parameters(), lr=1, weight_decay=0.5)
    for _ in range(5):
        tables(bags(f=[[0]])).values().sum().backward()
        optimizer.step()
    assert not tables.embedding_bags["t"].weight[1:].any()


def test_sequences_match_torchrec():
    configs = [table(name, 5000, 8, name, EmbeddingConfig) for name in "ab"]
    check(on_one_device(configs, longest=5), compiled=False)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    features, weights = bags(f=(torch.rand(500, 9) ** 4 * 5000).long().tolist()), []
    for count in (1, 2):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", count)
        torch.manual_seed(0)
        with tpurec.use_devices(1):
            tables = tpurec.EmbeddingBagCollection([table(rows=5000)])
        fuse(optim.RowWiseAdagrad, tables)
        tables(features).values().sin().sum().backward()
        weights.append(tables.embedding_bags["t"].weight.clone())
    assert torch.equal(*weights)


@pytest.mark.parametrize("devices", [1, 3])
def test_eager_steps_compile_nothing_for_a_new_batch_size(devices, compilations):
    with tpurec.use_devices(devices):
        tables = tpurec.EmbeddingBagCollection([table(rows=100)])
    fuse(optim.RowWiseAdagrad, tables)
    tables(bags(f=[[1]])).values().sum().backward()
    compilations.clear()
    for size in (0, 3, 700):
        result = tables(bags(f=[[1, 2]] * size)).values()
        result.sum().backward()
        assert len(result) == size
    assert not compilations


@pytest.mark.parametrize("team", [threads.openmp_team, lambda: threads.share_of_cores(1)])
def test_an_error_in_any_thread_reaches_the_caller_after_the_other_parts(team):
    done = []
    with pytest.raises(ZeroDivisionError):
        threads.run_in_parts(lambda part: done.append(1 / (part - 5)), 8, team())
    assert len(done) == 7
