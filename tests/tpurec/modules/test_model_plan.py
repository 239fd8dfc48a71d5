"""One plan for all collections, on an emulated v5e whose devices have 8 MiB."""

import copy
import json
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
import torchrec
from torch import nn
from twins import assert_same_weights, bags, eager_step, fuse, table

import tpurec
from tpurec.embeddings import model_plan
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.runtime import processes
from tpurec.optim.rules import _RULES
from tpurec.planners.sizing import traffic
from tpurec.planners.spec.plans import DoesNotFitError
from tpurec.planners.spec.topologies import slice_topology

pytestmark = pytest.mark.usefixtures("quick_xla")

HBM = 2**23
TOPOLOGY = replace(
    slice_topology("v5e-4"), num_devices=2, devices_per_host=2, hbm_bytes=HBM, headroom_bytes=0
)
BATCH = {"f": [[1, 2], [3]]}


@pytest.fixture(autouse=True)
def small_devices(monkeypatch):
    for module in ("embeddings.model_plan", "modules.sharding.planning"):
        monkeypatch.setattr(f"tpurec.{module}.topology_of", lambda mesh: TOPOLOGY)


class Towers(nn.Module):
    """Each collection takes this share of the devices' memory."""

    def __init__(self, *shares, kind=torchrec.EmbeddingBagCollection):
        super().__init__()
        configs = (table(rows=int(share * 2 * HBM / 512), width=128) for share in shares)
        self.towers = nn.ModuleList(kind([config]) for config in configs)
        self.head = nn.Linear(128, 1)

    def forward(self, features):
        return self.head(sum(tower(features).values() for tower in self.towers)).square().sum()


def engines(model):
    return [tower.store.layout().engines[0].stack.kind.engine for tower in model.towers]


def train_both(ours, stock, make_optimizer):
    for model in (ours, stock):
        optimizer = make_optimizer(model.parameters(), lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            model(bags(**BATCH)).backward()
            optimizer.step()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("is_large", [False, True])
def test_collections_that_fit_only_apart_share_the_memory(is_large, monkeypatch):
    if is_large:  # then each is placed as its weights arrive, inside `shard`
        monkeypatch.setattr("tpurec.embeddings.store.SMALL_ELEMENTS", 0)
    stock = Towers(0.55, 0.55)
    ours = tpurec.shard(copy.deepcopy(stock))
    train_both(ours, stock, torch.optim.SGD)
    assert sorted(engines(ours)) == ["host", "tensorcore"]
    plan = ours.towers[0].plan
    assert plan is ours.towers[1].plan and plan.hbm_bytes <= HBM
    assert [one.table.path for one in plan.tables] == ["towers.0.t", "towers.1.t"]
    assert plan.memory.reserved == 4 * 129 * 4
    assert tpurec.shard(ours).towers[0].plan is plan


@pytest.mark.parametrize("is_in_use", [False, True])
def test_compile_joins_collections_that_were_built_as_ours(is_in_use):
    model = Towers(0.55, 0.55, kind=tpurec.EmbeddingBagCollection)
    if is_in_use:
        model.towers[0](bags(**BATCH))
    tpurec.compile(model, torch.optim.SGD(model.parameters()))
    assert sorted(engines(model)) == ["host", "tensorcore"]


def test_a_part_of_a_model_stays_under_the_model_s_plan():
    model = tpurec.shard(Towers(0.55, 0.55))
    tpurec.shard(model.towers[0]), tpurec.compile(model.towers[1])
    assert sorted(engines(model)) == ["host", "tensorcore"]


def test_collections_that_were_built_with_one_plan_grow_together():
    configs = [table(name, int(0.3 * HBM / 512), 128) for name in "ab"]
    model, plan = Towers(), tpurec.plan(configs, batch_size=2)
    model.towers.extend(tpurec.EmbeddingBagCollection([own], plan=plan) for own in configs)
    with pytest.raises(DoesNotFitError, match="optimizer='adam'"):
        tpurec.compile(model, torch.optim.Adam(model.parameters()))(bags(**BATCH))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_plans_for_the_collections_that_it_has(duplicate):
    model = tpurec.shard(Towers(0.55, 0.55))
    twin = duplicate(model)
    assert sorted(engines(twin)) == ["host", "tensorcore"]
    assert not model.towers[0].store.model_plan.is_in_use
    assert [one.engine for one in duplicate(model.towers[1]).plan.tables] == ["tensorcore"]


def test_a_later_optimizer_moves_only_the_collection_that_no_longer_fits():
    stock = Towers(0.1, 0.3)
    ours = tpurec.shard(copy.deepcopy(stock))
    train_both(ours, stock, torch.optim.SGD)
    assert engines(ours) == ["tensorcore", "tensorcore"]
    train_both(ours, stock, torch.optim.Adam)
    assert engines(ours) == ["tensorcore", "host"]
    plan = ours.towers[0].plan
    assert plan.hbm_bytes <= HBM and {one.table.optimizer for one in plan.tables} == {"adam"}


def test_a_given_plan_refuses_an_optimizer_that_does_not_fit_and_keeps_the_weights():
    stock = Towers(0.4)
    ours = tpurec.shard(copy.deepcopy(stock), tpurec.plan(stock, batch_size=2))
    train_both(ours, stock, torch.optim.SGD)
    with pytest.raises(DoesNotFitError, match=r"planned for sgd .* optimizer='adam'"):
        train_both(ours, stock, torch.optim.Adam)
    assert_same_weights(ours, stock)
    tpurec.shard(ours, tpurec.plan(ours, batch_size=2, optimizer="adam"))
    train_both(ours, stock, torch.optim.Adam)
    assert engines(ours) == ["host"]


def test_a_sequence_collection_is_planned_for_the_ids_that_it_gets():
    history = torchrec.EmbeddingCollection([table("seen", config=torchrec.EmbeddingConfig)])
    model = tpurec.shard(nn.ModuleList([torchrec.EmbeddingBagCollection([table()]), history]))
    for collection in model:
        collection(bags(f=[[1] * 30, [2] * 10]))
    assert [one.table.pooling_factors for one in history.plan.tables] == [(1,), (20,)]


def test_all_collections_count_against_the_memory_that_is_there(monkeypatch):
    stock = Towers(0.3, 0.3)
    model = tpurec.shard(stock, tpurec.plan(stock))
    monkeypatch.setattr(model_plan, "device_memory_bytes", lambda mesh: HBM // 2)
    with pytest.raises(DoesNotFitError, match=r"need 4\.8 MiB on each device"):
        model(bags(**BATCH))


def test_properties_allocate_nothing_and_ask_no_process(monkeypatch):
    monkeypatch.setattr("tpurec.embeddings.store.SMALL_ELEMENTS", 0)
    stock = Towers(0.1)
    fuse(torchrec.optim.RowWiseAdagrad, stock.towers, lr=0.1)
    (collection,) = tpurec.shard(stock).towers
    for owner, name in [(Engine, "allocate"), (Engine, "write_rows"), (processes, "gather")]:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"It called {name}."))
    for owner in (collection, collection.store):
        for name in dir(type(owner)):
            if isinstance(getattr(type(owner), name), property):
                getattr(owner, name)
    assert collection.plan.tables[0].table.optimizer == "rowwise_adagrad"


@pytest.mark.parametrize("kind", _RULES, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_an_optimizer_with_default_options_is_planned_for_as_it_trains(kind):
    stock = torchrec.EmbeddingBagCollection([table()])
    by_class = tpurec.plan(stock, optimizer=kind).tables[0].table.optimizer
    fuse(kind, stock, lr=0.1)
    attached, ours = tpurec.plan(stock).tables[0].table.optimizer, tpurec.shard(stock)
    ours(bags(f=[[1]])).values().sum().backward()
    assert by_class == attached == ours.store.tables["t"].optimizer


@pytest.mark.parametrize("compiled", [False, True])
def test_a_refused_optimizer_changes_nothing_and_a_smaller_one_goes_on(compiled):
    stock = Towers(0.05, 0.4)
    ours = tpurec.shard(copy.deepcopy(stock), tpurec.plan(stock, batch_size=2))
    adam = torch.optim.Adam(ours.parameters())
    with pytest.raises(DoesNotFitError):
        (tpurec.compile(ours, adam) if compiled else partial(eager_step, ours, adam))(bags(**BATCH))
    assert_same_weights(ours, stock)
    train_both(ours, stock, torch.optim.SGD)


def test_a_refused_dtype_leaves_the_weights_readable():
    stock = Towers(1.2).bfloat16()
    ours = tpurec.shard(copy.deepcopy(stock), tpurec.plan(stock, batch_size=2))
    ours.towers[0](bags(**BATCH))
    with pytest.raises(DoesNotFitError, match="smaller dtype"):
        ours.float()(bags(**BATCH))
    assert_same_weights(ours, stock.float())


def test_a_table_is_rounded_on_its_way_through_half_precision():
    stock = Towers(0.01)
    ours = tpurec.shard(copy.deepcopy(stock))
    ours(bags(**BATCH))
    assert_same_weights(ours.half().float(), stock.half().float(), atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_another_collection_makes_way_for_a_later_optimizer(compiled, monkeypatch):
    cramped = replace(TOPOLOGY, host_bytes=HBM // 2)
    monkeypatch.setattr(model_plan, "topology_of", lambda mesh: cramped)
    stock = Towers(0.4, 0.2)
    ours = tpurec.shard(copy.deepcopy(stock))
    train_both(ours, stock, torch.optim.SGD)
    for model in (ours, stock):
        model.towers[0].requires_grad_(False)
        adam = torch.optim.Adam(model.parameters(), eps=1e-3)
        is_compiled = compiled and model is ours
        step = tpurec.compile(model, adam) if is_compiled else partial(eager_step, model, adam)
        step(bags(**BATCH)), step(bags(**BATCH))
    assert engines(ours) == ["host", "tensorcore"]
    assert_same_weights(ours, stock)


@pytest.fixture
def room_for_a_batch_of_512(monkeypatch):
    for module in ("embeddings.model_plan", "modules.sharding.planning"):
        roomier = replace(TOPOLOGY, hbm_bytes=3 * HBM)
        monkeypatch.setattr(f"tpurec.{module}.topology_of", lambda mesh, own=roomier: own)


def lookups_of_three_sizes(device=None):
    """Wide tables with a batch of 8, and narrow ones that get 200 times as many bags or ids."""
    wide = [table(f"t{n}", width=128) for n in range(16)]
    collections = {
        "history": torchrec.EmbeddingCollection([table(config=torchrec.EmbeddingConfig)], device),
        "ads": torchrec.EmbeddingBagCollection([table()], device=device),
        "users": torchrec.EmbeddingBagCollection(wide, device=device),
    }
    batches = {"history": [[1] * 200] * 8, "ads": [[1]] * 1600, "users": [[1]] * 8}
    return tpurec.shard(nn.ModuleDict(collections)), {k: bags(f=v) for k, v in batches.items()}


@pytest.mark.usefixtures("room_for_a_batch_of_512")
def test_each_collection_is_planned_for_its_own_batch_whichever_comes_first():
    estimates = []
    for order in (
        ["users", "ads", "history"],
        ["history", "ads", "users"],
        ["ads", "users", "history"],
    ):
        model, batches = lookups_of_three_sizes()
        for name in order:
            model[name](batches[name])
        plan = model.users.plan
        ids = {one.table.collection: traffic.ids(one.table, plan.batch_size) for one in plan.tables}
        assert ids == {"history": 1600, "ads": 1600, "users": 8}
        assert tpurec.Plan._from_dict(json.loads(json.dumps(plan.to_dict()))).tables == plan.tables
        estimates.append(plan.hbm_bytes)
    assert max(estimates) < 1.1 * min(estimates)


@pytest.mark.usefixtures("room_for_a_batch_of_512")
def test_a_checkpoint_gives_each_collection_its_own_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("tpurec.embeddings.store.SMALL_ELEMENTS", 0)
    (model, batches), (resumed, _) = map(lookups_of_three_sizes, [torch.device("meta")] * 2)
    for name, batch in batches.items():
        model[name](batch)
    tpurec.save(tmp_path, model)
    tpurec.load(tmp_path, resumed)
    plan = resumed.users.plan
    ids = {one.table.collection: traffic.ids(one.table, plan.batch_size) for one in plan.tables}
    assert ids == {"history": 1600, "ads": 1600, "users": 8}
