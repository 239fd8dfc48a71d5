"""The sparsecore engine on CPU: the real buffers and layout, with the two calls emulated."""

import copy

import jax
import numpy as np
import pytest
import torch
import torchrec
from parity import ADAPTIVE, FUSED, Case, check, placement
from torchrec import EmbeddingConfig, optim
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    eager_step,
    first_buffers,
    fuse,
    loss_of,
    numbered,
    plan_as,
    random_bags,
    table,
    weight_of,
)

import tpurec

pytest.importorskip("jax_tpu_embedding")

from jax_tpu_embedding.sparsecore.utils.utils import shard_emb_table

from tpurec.embeddings.engines.sparsecore import emulation
from tpurec.embeddings.kernels.operands import PADDING
from tpurec.embeddings.runtime.mesh import on_each_device

pytestmark = pytest.mark.usefixtures("quick_xla")


def plan_on_sparsecore(tables, sharding="row_wise", **options):
    return plan_as(tables, sharding, compute_kernels=["sparsecore"], **options)


def twins_on_sparsecore(stock):
    return stock, tpurec.shard(copy.deepcopy(stock), plan_on_sparsecore(stock))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr("tpurec.planners.spec.sparsecore.MAX_DISTINCT_IDS", 32)


class TestValuesStatedByTheLibrary:
    """The inputs and results of jax-tpu-embedding's tests, which it runs on TPUs."""

    ONE_HOT = [[n] for n in (5, 3, 9, 1, 6, 12, 0, 4, 15, 13, 11, 7, 8, 14, 2, 10)]  # noqa: RUF012

    def tables(self, width=8):
        configs = [table(rows=32, width=width, init_fn=numbered)]
        return tpurec.EmbeddingBagCollection(configs, plan=plan_on_sparsecore(configs))

    def test_ragged_bags_on_two_chips(self):
        ragged = [[5, 4, 2], [3], [9], [1, 9, 16], [6, 12, 1, 10], [12, 19], [0, 15, 2, 25, 25]]
        ragged += [[4, 28, 25], [15, 0], [13], [11], [7, 1], [8, 9], [14] * 3, [2, 28], [10, 16]]
        sums = [11, 3, 9, 26, 29, 31, 67, 57, 15, 13, 11, 8, 17, 42, 30, 26]
        assert self.tables(6)(bags(f=ragged)).values().tolist() == [[n] * 6 for n in sums]

    @pytest.mark.parametrize(
        ("kind", "options", "change"),
        [(torch.optim.SGD, {}, 1e-4), (torch.optim.Adagrad, {"eps": 0}, 1e-2)],
        ids=["sgd", "adagrad"],
    )
    def test_one_hot_step_on_one_chip(self, kind, options, change):
        with tpurec.use_devices(1):
            ours = self.tables()
        fuse(kind, ours, lr=0.01, **options)
        result = ours(bags(f=self.ONE_HOT)).values()
        assert result.tolist() == [bag * 8 for bag in self.ONE_HOT]
        result.backward(torch.full((16, 8), 0.01))
        rows = torch.arange(32.0)[:, None].expand(32, 8)
        torch.testing.assert_close(weight_of(ours), rows - change * (rows < 16), rtol=0, atol=2e-6)

    def test_rows_lie_where_the_library_puts_them(self):
        (arrays,) = self.tables().store.materialize()
        padded = np.zeros(arrays["weight"].shape)
        padded[:32] = np.arange(32)[:, None]
        expected = shard_emb_table(padded, num_devices=2, num_sc_per_device=2)
        np.testing.assert_array_equal(arrays["weight"], expected.reshape(padded.shape))


@pytest.mark.slow
def test_each_fused_optimizer_with_its_own_settings():
    configs = [table(f"t{n}", 9, 3, "ab") for n in range(len(FUSED))]
    placed = [placement(config, "row_wise", 3, [range(2)], "sparsecore") for config in configs]
    check(Case(2, configs, placed, [("fused", *one) for one in FUSED]), compiled=True)


def test_row_wise_adagrad_keeps_one_float_a_row():
    _, ours = twins_on_sparsecore(torchrec.EmbeddingBagCollection([table(rows=2048, width=16)]))
    fuse(optim.RowWiseAdagrad, ours)
    loss_of(ours, bags(f=[[1]])).backward()
    shapes = {slot: array.shape for slot, array in ours.store.materialize()[0].items()}
    assert shapes == {"weight": (2048, 16), "momentum2": (2048,)}


@pytest.mark.parametrize(
    ("compiled", "config", "lookups"),
    [(False, torchrec.EmbeddingBagConfig, 2), (True, EmbeddingConfig, 1)],
    ids=["eager bags twice", "compiled sequences"],
)
@pytest.mark.slow
def test_split_batches_match_torchrec(small_limit, compiled, config, lookups):
    configs = [table(f"t{n}", 900, 10, "ab"[n:], config) for n in range(2)]
    placed = [placement(c, "grid_shard", 6, [range(2)] * 2, "sparsecore") for c in configs]
    optimizers = [("fused", torch.optim.Adam, ADAPTIVE)] * 2
    weighted = config is not EmbeddingConfig
    case = Case(
        2, configs, placed, optimizers, weighted, batch_size=13, longest=60, lookups=lookups
    )
    check(case, compiled)


def test_limits_grow_and_split_when_every_id_falls_on_one_partition():
    stock, ours = twins_on_sparsecore(torchrec.EmbeddingBagCollection([table(rows=40_000)]))
    fuse(optim.RowWiseAdagrad, stock, ours, lr=0.1)
    one_partition = list(range(0, 40_000, 4))
    sizes = []
    for bag_list in ([[1], [2]], [one_partition[:900], []], [one_partition, [0] * 300]):
        features = bags(f=bag_list)
        results = [module(features).values() for module in (ours, stock)]
        assert_close(*results, atol=1e-3)
        for result in results:
            result.sum().backward()
        call = first_buffers(ours, features)
        sizes.append((len(call.pointers), call.limits.distinct_ids))
    assert_same_weights(ours, stock)
    assert sizes[0] < sizes[1] < sizes[2]
    assert sizes[2][0] >= 3
    assert sizes[2][1] <= 4096


def test_the_emulation_rejects_a_call_beyond_its_limits_or_without_its_padding():
    _, ours = twins_on_sparsecore(torchrec.EmbeddingBagCollection([table(rows=64)]))
    call = first_buffers(ours, bags(f=[[0, 4, 8], [1]]))

    def look_up(distinct_ids, gap=PADDING):
        limits = type(call.limits)(**vars(call.limits) | {"distinct_ids": distinct_ids})
        own = jax.tree.map(jax.numpy.ravel, ours.store.layout().engines[0].input_dist(call))
        filled = jax.numpy.where(own.entries.bags == PADDING, gap, own.entries.bags)
        own = own._replace(entries=own.entries._replace(bags=filled))
        program = jax.jit(on_each_device(emulation.lookup, ours.store.mesh))
        return program(own._replace(limits=limits), ours.store.materialize()[0]["weight"])

    assert not np.isnan(look_up(3)).any()
    assert np.isnan(look_up(2)).any()
    assert np.isnan(look_up(3, gap=0)).any()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_weights_of_ids_learn(small_limit, compiled):
    tables = torchrec.EmbeddingBagCollection([table(rows=500)], is_weighted=True)
    positions = PositionWeightedModuleCollection({"f": 150})
    stock, ours = twins_on_sparsecore(FeatureProcessedEmbeddingBagCollection(tables, positions))
    theirs, mine = (torch.optim.SGD(module.parameters(), 1e-3) for module in (stock, ours))
    step = tpurec.compile(ours, mine, loss_fn=loss_of)
    features = random_bags(rows=500, longest=150)
    for _ in range(2):
        eager_step(lambda batch: loss_of(stock, batch), theirs, features)
        step(features) if compiled else eager_step(lambda b: loss_of(ours, b), mine, features)
    assert_same_weights(ours, stock, atol=2e-5)


def test_tables_are_drawn_by_seed_not_engine(large_tables):
    configs = [table("a", 37, 5), table("b", 3, 5), table("c", 700, 5)]
    weights = []
    for engine in ("tensorcore", "sparsecore", "host"):
        torch.manual_seed(1)
        plan = plan_as(configs, "row_wise", compute_kernels=[engine])
        weights.append(tpurec.EmbeddingBagCollection(configs, plan=plan).state_dict())
    assert_close(weights[1], weights[0], atol=0)
    assert_close(weights[2], weights[0], atol=0)


def test_what_sparsecore_cannot_do_is_refused_at_planning():
    on_sparsecore = plan_on_sparsecore([table()], "grid_shard")
    with pytest.raises(ValueError, match="row_wise and grid_shard only"):
        plan_on_sparsecore([table()], "table_wise")
    with pytest.raises(ValueError, match="float32 only"):
        plan_on_sparsecore([table(data_type=torchrec.DataType.FP16)])
    with tpurec.use_devices(3), pytest.raises(ValueError, match="power of two"):
        plan_on_sparsecore([table()])
    split = tpurec.EmbeddingBagCollection([table()], plan=on_sparsecore)
    fuse(optim.RowWiseAdagrad, split)
    with pytest.raises(ValueError, match="cannot run rowwise_adagrad on a row that is split"):
        split(bags(f=[[1]]))
