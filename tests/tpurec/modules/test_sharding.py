import copy

import pytest
import torch
import torchrec
from torch import nn
from torchrec import DataType, EmbeddingConfig
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    dlrm,
    dlrm_batch,
    eager_step,
    fuse,
    loss_of,
    numbered,
    plan_as,
    random_bags,
    sharded_copy,
    table,
    tables_of,
    twins,
    weight_of,
)

import tpurec
from tpurec.embeddings.engines import row_access
from tpurec.planners.spec.placements import SHARDINGS


def test_shard_in_mid_training_keeps_weights_and_every_optimizer():
    models = [dlrm()]
    models.append(copy.deepcopy(models[0]))
    optimizers = []
    for model in models:
        fuse(RowWiseAdagrad, tables_of(model).embedding_bags["t_a"], lr=0.1)
        optimizers.append(torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4))
    for step in range(4):
        if step == 2:
            assert tpurec.shard(models[1]) is models[1]
        batch = dlrm_batch()
        for model, optimizer in zip(models, optimizers, strict=True):
            eager_step(model, optimizer, batch)
    assert type(tables_of(models[1])) is tpurec.EmbeddingBagCollection
    assert_same_weights(models[1], models[0])


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_pretrained_weights_before_and_after_sharding(sharding):
    stock, before = twins([table(init_fn=numbered)], sharding)
    after = tpurec.EmbeddingBagCollection([table()], plan=plan_as([table()], sharding))
    after(bags(f=[[1], [1]]))
    after.load_state_dict(stock.state_dict())
    for ours in (before, after):
        assert ours(bags(f=[[5], [5]])).values().tolist() == [[5.0] * 4] * 2


@pytest.mark.parametrize("make", [tpurec.EmbeddingBagCollection, tpurec.EmbeddingCollection])
def test_a_seed_gives_torchrecs_own_weights_for_small_collections(make):
    built = []
    for collection in (make.stock_class, make):
        torch.manual_seed(3)
        configs = [table("a", weight_init_max=2.0), table("b", init_fn=nn.init.orthogonal_)]
        built.append(nn.ModuleList([collection(configs), nn.Linear(2, 2)]))
    assert_same_weights(built[1], built[0], atol=0)


@pytest.mark.usefixtures("large_tables")
@pytest.mark.slow
def test_large_tables_are_drawn_on_their_shards_by_seed_not_plan():
    configs = [
        table("a", 301, 10, weight_init_min=1.0, weight_init_max=3.0),
        table("b", 301, 10, init_fn=lambda w: nn.init.normal_(w, 2, 0.5)),
        table("c", 301, 10, init_fn=lambda w: w.data.fill_(3).mul_(2)),
    ]

    def draw(seed, devices, sharding):
        torch.manual_seed(seed)
        with tpurec.use_devices(devices):
            ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, sharding))
        return [weight.detach().clone() for weight in ours.parameters()]

    a, b, c = first = draw(0, 1, "table_wise")
    assert 1 <= a.min() < 1.01 and 2.99 < a.max() <= 3 and len(a.unique()) > 3000
    assert abs(b.mean() - 2) < 0.03 and abs(b.std() - 0.5) < 0.03
    assert (c == 6).all()
    for devices, sharding in [(3, "grid_shard"), (2, "data_parallel")]:
        assert_close(draw(0, devices, sharding), first)
    assert not torch.equal(draw(1, 1, "table_wise")[0], a)


@pytest.mark.parametrize("leave_meta", ["shard", "to_empty", "lookup", "load"])
def test_meta_tables_are_initialised_and_keep_their_optimizer(leave_meta):
    make = torchrec if leave_meta == "shard" else tpurec
    stock = torchrec.EmbeddingBagCollection([table(init_fn=numbered)])
    init = {} if leave_meta == "load" else {"init_fn": numbered}
    ours = make.EmbeddingBagCollection([table(**init)], device=torch.device("meta"))
    assert weight_of(ours).is_meta
    fuse(RowWiseAdagrad, stock, ours, lr=0.1)
    if leave_meta == "shard":
        tpurec.shard(ours)
    elif leave_meta == "to_empty":
        ours.to_empty(device="cpu")
    elif leave_meta == "load":
        ours.load_state_dict(stock.state_dict())
    for module in (stock, ours):
        loss_of(module, bags(f=[[2, 5]])).backward()
    assert ours.device == torch.device("cpu")
    assert_same_weights(ours, stock)


class TwoCollections(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooled = torchrec.EmbeddingBagCollection([table()])
        self.history = torchrec.EmbeddingCollection([table(rows=20, config=EmbeddingConfig)])

    def forward(self, features):
        return loss_of(self.pooled, features) * self.history(features)["f"].values().sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_collections_may_share_a_table_name_under_one_plan(compiled, tmp_path):
    stock = TwoCollections()
    plan_as(stock, ["column_wise", "row_wise"]).save(tmp_path / "plan.json")
    ours = tpurec.shard(copy.deepcopy(stock), tpurec.Plan.load(tmp_path / "plan.json"))
    fuse(torch.optim.SGD, stock, ours, lr=0.01)
    features = random_bags()
    stock(features).backward()
    tpurec.compile(ours)(features) if compiled else ours(features).backward()
    assert_same_weights(ours, stock)
    assert ours.pooled.store.layout().engines[0].stack.kind.split_columns
    assert list(tpurec.fused_optimizer(ours).params) == list(stock.state_dict())


class Derived(torchrec.EmbeddingBagCollection):
    pass


def tied():
    collection = torchrec.EmbeddingBagCollection([table(), table("u", features="g")])
    collection.embedding_bags["u"].weight = weight_of(collection)
    return collection


def padded():
    collection = torchrec.EmbeddingBagCollection([table()])
    collection.embedding_bags["t"].padding_idx = 0
    return collection


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Derived([table()]), "other is a Derived"),
        (
            lambda: FusedEmbeddingBagCollection([table()], torch.optim.SGD, {"lr": 0.1}),
            "other is a FusedEmbeddingBagCollection",
        ),
        (tied, "tied"),
        (padded, "padding_idx=0"),
    ],
)
def test_what_cannot_be_sharded_is_named_and_the_model_left_alone(make, message):
    model = nn.ModuleDict({"plain": torchrec.EmbeddingBagCollection([table()]), "other": make()})
    with pytest.raises(NotImplementedError, match=message):
        tpurec.shard(model)
    assert type(model["plain"]) is torchrec.EmbeddingBagCollection


def test_unshard_gives_an_independent_stock_model_that_quantises():
    stock = dlrm()
    ours = sharded_copy(stock, "column_wise")
    plain, batch = tpurec.unshard(ours), dlrm_batch()
    assert [type(m) for m in plain.modules()] == [type(m) for m in stock.modules()]
    assert {type(p) for p in plain.parameters()} == {nn.Parameter}
    eager_step(ours, torch.optim.SGD(ours.parameters(), lr=1), batch)
    assert_same_weights(plain, stock)
    quantised = quantize_inference_model(plain.model).sparse_arch.embedding_bag_collection
    assert isinstance(quantised, torchrec.quant.EmbeddingBagCollection)


def test_unshard_keeps_bfloat16():
    ours = tpurec.EmbeddingBagCollection([table(data_type=DataType.BF16, init_fn=numbered)])
    plain = tpurec.unshard(ours)
    assert weight_of(plain).dtype == torch.bfloat16
    assert plain(bags(f=[[2, 3]])).values().tolist() == [[5.0] * 4]


def test_fill_programs_are_launched_in_one_order(large_tables, monkeypatch):
    """A pod halts if its hosts differ in it, and each process hashes strings differently."""
    launched, program = [], row_access._program

    def noting(function, *arguments):
        launched.extend(arguments[1:] if function is row_access._fill else ())
        return program(function, *arguments)

    monkeypatch.setattr(row_access, "_program", noting)
    tables = tpurec.EmbeddingBagCollection([table("a"), table("b", init_fn=nn.init.normal_)])
    tables(bags(f=[[1]]))
    assert launched == ["normal", "uniform"]
