"""A mapping with an index gives TorchRec's rows, evictions and state, on seeded random streams."""

import copy
import functools

import numpy as np
import pytest
import torch
import torchrec
from torch.optim.swa_utils import AveragedModel
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from twins import table

import tpurec
from tpurec.compat.managed_collision import FREE
from tpurec.modules.managed_collision import index, victims
from tpurec.modules.managed_collision.remap import Remapping

pytestmark = pytest.mark.filterwarnings("ignore:The history of table")

LFU, LRU = mc_modules.LFU_EvictionPolicy, mc_modules.LRU_EvictionPolicy
DISTANCE = mc_modules.DistanceLFU_EvictionPolicy
POLICIES = {
    "lfu": LFU,
    "lru": LRU,
    "distance": DISTANCE,
    "filtered lfu": functools.partial(LFU, mc_modules.average_threshold_filter),
    "lru, whole exponent": functools.partial(LRU, 2),
    "lru, root": functools.partial(LRU, 0.5),
    "distance, square": functools.partial(DISTANCE, 2.0),
    "distance, root": functools.partial(DISTANCE, 0.5),
    "distance, other power": functools.partial(DISTANCE, 0.7),
    "lru, other power": functools.partial(LRU, 1.3),
}


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(index, "FEWEST_ROWS", 0)
    monkeypatch.setattr(victims, "_SMALLEST_POOL", 2)


def twins(rows, policy, interval=1):
    """Our collection of one mapping, that mapping, and the oracle."""
    stock = mc_modules.MCHManagedCollisionModule(rows, torch.device("cpu"), policy(), interval)
    tables, mapping = [table("t", rows)], copy.deepcopy(stock)
    ours = mc_modules.ManagedCollisionCollection({"t": mapping}, tables)
    ManagedCollisionEmbeddingBagCollection(tpurec.EmbeddingBagCollection(tables), ours)
    ours.on_eviction = "keep"
    return ours, mapping, stock


def keyed(ids):
    return torchrec.KeyedJaggedTensor(["f"], torch.tensor(ids), lengths=torch.tensor([len(ids)]))


def remapping(ours, ids):
    return Remapping(ours, keyed(ids), is_share=False)


def step(ours, stock, ids, between=lambda: None):
    found = remapping(ours, ids)
    between()
    found.apply()
    assert found.features.values().equal(stock(keyed(ids).to_dict())["f"].values())
    if (evicted := stock.evict()) is not None and found._updates["t"].indexed:
        assert found._updates["t"].indexed[1].rows.tolist() == evicted.tolist()
    return found


def assert_same(mapping, stock):
    torch.testing.assert_close(mapping.state_dict(), stock.state_dict(), rtol=0, atol=0)


def fill(random, modules, rows, now):
    """A state from long training. Large numbers make ties that come from rounding alone."""
    state, held = modules[0].state_dict(), random.integers(rows // 2, rows)
    state["_current_iter_tensor"][0] = now
    ids = np.sort(random.choice(4 * rows, held, replace=False)) - rows
    state["_mch_sorted_raw_ids"][:held] = torch.from_numpy(ids)
    state["_mch_remapped_ids_mapping"][:-1] = torch.from_numpy(random.permutation(rows - 1))
    for name, low in (("counts", random.choice([1, 5000, 2**25])), ("last_access_iter", 1)):
        if f"_mch_{name}" in state:
            values = low + random.integers(random.choice([1, 4, 50]), size=held)
            state[f"_mch_{name}"][:held] = torch.from_numpy(values)
    for module in modules[1:]:
        module.load_state_dict(state)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(6))
def test_random_streams(seed, policy):
    random = np.random.default_rng([seed, list(POLICIES).index(policy)])
    rows, size = [(1, 3), (9, 30), (300, 6), (700, 12), (2000, 20), (1500, 40)][seed % 6]
    ours, mapping, stock = twins(rows, POLICIES[policy], interval=random.choice([1, 1, 3]).item())
    if seed % 6 > 3:
        fill(random, [stock, mapping], rows, now=random.choice([60, 2**26]))
    for number in range(100):
        spread = random.choice([size, rows, 4 * rows, 2**62])
        ids = random.integers(-spread, spread, random.integers(size + 1) if number else size)
        ids[random.random(len(ids)) < 0.01] = FREE
        ids[random.random(len(ids)) < 0.005] = ~FREE
        event = random.random()
        if event < 0.08:  # a batch that is taken back, maybe after a read
            refused = remapping(ours, ids[::-1] // 2 if number else ids)
            undoers = refused.undoers()
            refused.apply()
            if event < 0.02:
                mapping.state_dict()
            for undo in reversed(undoers):
                undo()
        read = functools.partial(assert_same, mapping, stock) if event > 0.98 else lambda: None
        update = step(ours, stock, ids, between=read)._updates["t"]
        assert update.indexed or not update.after
        assert mapping.open_slots().equal(stock.open_slots())
        if 0.5 < event < 0.52:
            assert_same(mapping, stock)
    assert_same(mapping, stock)


@pytest.mark.parametrize("policy", ["lfu", "lru", "distance"])
@pytest.mark.parametrize("start", ["empty", "all equal"])
def test_evictions_score_few_slots_and_sort_none(policy, start, monkeypatch):
    rows, size, steps = 40_000, 50, 200
    ours, *_ = twins(rows, POLICIES[policy])
    random, scored, scores = np.random.default_rng(0), [], victims.Policy.scores
    if start == "all equal":
        ours(keyed(random.integers(2**62, size=rows)))
    monkeypatch.setattr(
        victims.Policy, "scores", lambda *args: (scored.append(len(args[1].ids)), scores(*args))[1]
    )
    monkeypatch.setattr(index, "_sort", lambda _: pytest.fail("sorted"))
    for _ in range(steps):
        ours(keyed(random.integers(2**62, size=size).repeat(2)))
        ours.open_slots(), list(ours.buffers())
    assert sum(scored) < 60 * size * steps


@pytest.mark.parametrize("way", ["itself", "copy", "buffers", "earlier state dict"])
def test_the_mapping_is_whole_and_current_however_it_is_read(way):
    ours, mapping, stock = twins(50, DISTANCE)
    random, earlier = np.random.default_rng(0), mapping.state_dict()
    for _ in range(20):
        step(ours, stock, random.integers(200, size=10))
    if way == "copy":
        mapping = copy.deepcopy(mapping)
        assert type(mapping) is type(stock) and vars(mapping).keys() == vars(stock).keys()
    elif way != "itself":
        state = dict(mapping.named_buffers()) if way == "buffers" else earlier
        mapping = twins(50, DISTANCE)[2]
        mapping.load_state_dict(state, strict=False)
    every = keyed(np.arange(200)).to_dict()
    assert mapping.remap(every)["f"].values().equal(stock.remap(every)["f"].values())
    assert_same(mapping, stock)


def buffers(module):
    return [x for name, x in module.named_buffers() if "_mch_" in name]


@pytest.mark.parametrize("way", ["averaged", "data", "held", "earlier state dict"])
def test_a_mapping_that_is_copied_tensor_by_tensor_gives_the_same_rows(way):
    ours, mapping, stock = twins(50, LFU)
    twin, its_mapping, plain = (x.eval() for x in twins(50, LFU))
    random, every = np.random.default_rng(0), keyed(np.arange(200))
    held, earlier = buffers(mapping), mapping.state_dict()
    average = AveragedModel(torch.nn.Sequential(plain, torch.nn.Linear(1, 1)))
    for _ in range(3):
        for _ in range(5):
            step(ours, stock, random.integers(200, size=10))
        if way == "averaged":
            average.update_parameters(torch.nn.Sequential(mapping, torch.nn.Linear(1, 1)))
            rows = average.module[0](every.to_dict())["f"]
        elif way == "earlier state dict":
            for key, own in its_mapping.state_dict().items():
                own.copy_(earlier[key])
            rows = twin(every)
        else:
            sources = held if way == "held" else buffers(mapping)
            for own, source in zip(buffers(plain), sources, strict=True):
                own.data.copy_(source.data)
            rows = plain(every.to_dict())["f"]
        assert rows.values().equal(stock.remap(every.to_dict())["f"].values())


def test_buffers_that_are_put_back_through_data_count():
    ours, mapping, stock = twins(50, LFU)
    random, kept = np.random.default_rng(0), []
    for number in range(30):
        step(ours, stock, random.integers(200, size=10))
        if number == 10:
            kept = [x.clone() for x in buffers(stock)]
        for module in (mapping, stock) if number == 20 else ():
            for own, before in zip(buffers(module), kept, strict=True):
                own.data.copy_(before)
    assert_same(mapping, stock)


@pytest.mark.parametrize("policy", ["distance", "distance, other power"])
def test_a_prepared_batch_outlasts_the_repeat_of_the_one_before(policy):
    """As when `step.run` takes a step again with 64-bit integers."""
    ours, mapping, stock = twins(50, POLICIES[policy])
    for first, second in np.random.default_rng(0).integers(200, size=(10, 2, 10)):
        failed = remapping(ours, first)
        undoers = failed.undoers()
        failed.apply()
        mapping.state_dict()
        early = remapping(ours, second)
        for undo in reversed(undoers):
            undo()
        step(ours, stock, first)
        assert not early.is_stale()
        early.apply()
        assert early.features.values().equal(stock(keyed(second).to_dict())["f"].values())
        stock.evict()
    assert_same(mapping, stock)


def test_what_is_loaded_or_written_from_outside_counts(log):
    ours, mapping, stock = twins(300, DISTANCE)
    random = np.random.default_rng(0)
    for number in range(120):
        step(ours, stock, random.integers(900, size=10))
        if number == 40:
            for module in (mapping, stock):
                module._mch_counts[:20] = 0
        if number == 60:  # with last accesses in the future, which TorchRec's own code gets
            other = twins(300, DISTANCE)[2]
            fill(random, [other], 300, now=0)
            other._mch_last_access_iter[:9] = 70
            for module in (mapping, stock):
                module.load_state_dict(other.state_dict())
    assert_same(mapping, stock)
    assert len([line for line in log if "last accesses in the future" in line]) == 1


class OwnPolicy(LFU):
    pass


@pytest.mark.parametrize("policy", [OwnPolicy, functools.partial(DISTANCE, 0.0)])
def test_other_policies_are_announced_and_left_to_torchrec(policy, log):
    ours, mapping, stock = twins(30, policy)
    random = np.random.default_rng(0)
    for _ in range(20):
        assert not step(ours, stock, random.integers(99, size=10))._updates["t"].indexed
    assert_same(mapping, stock)
    assert len([line for line in log if "sorts the whole mapping of table 't'" in line]) == 1
