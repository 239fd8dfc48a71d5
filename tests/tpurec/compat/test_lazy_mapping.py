"""What `compat.lazy_mapping` takes for granted, on TorchRec's modules alone."""

import copy
from unittest import mock

import pytest
import torch
import torchrec
from torchrec.modules import mc_modules

from tpurec.compat import lazy_mapping


def mapping(policy):
    return mc_modules.MCHManagedCollisionModule(8, torch.device("cpu"), policy, 2)


def features(*ids):
    return {"f": torchrec.JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))}


@pytest.mark.parametrize(
    ("policy", "exponent", "counts", "last_access"),
    [
        (mc_modules.LFU_EvictionPolicy(), 1, [2, 1, 1], None),
        (mc_modules.LRU_EvictionPolicy(2.0), 2, None, [2, 2, 1]),
        (mc_modules.DistanceLFU_EvictionPolicy(0.5), 0.5, [2, 1, 1], [2, 2, 1]),
    ],
)
def test_the_history_is_what_an_eviction_puts_in_the_columns(policy, exponent, counts, last_access):
    module = mapping(policy)
    buffers = lazy_mapping.buffers_of(module)
    module(features(9, 3))
    twin, writes = copy.deepcopy(module), lazy_mapping.writes(buffers)
    history = lazy_mapping.end_interval(twin, features(3, 5))
    assert (history.ids.tolist(), history.counts.tolist(), history.now) == ([3, 5, 9], [2, 1, 1], 2)
    assert last_access is None or history.last_access.tolist() == last_access
    assert twin.open_slots() == 7 and twin.evict() is None
    columns = lazy_mapping.columns(buffers)
    module(features(3, 5))
    found = [x if x is None else x[:3].tolist() for x in columns]
    assert found[0] == [3, 5, 9] and found[2:] == [counts, last_access]
    assert found[1] == module.remap(features(3, 5, 9))["f"].values().tolist()
    assert lazy_mapping.writes(buffers) != writes
    assert lazy_mapping.decay_exponent(module) == exponent


@pytest.mark.parametrize(
    "read",
    [
        lambda module: module.state_dict(),
        lambda module: module.load_state_dict({}, strict=False),
        lambda module: module.remap(features(1)),
        lambda module: module(features(1)),
        lambda module: module.open_slots(),
        lambda module: module.cpu(),
        lambda module: [x.data for x in module.buffers()],
        lambda module: torch.cat(tensors=list(module.buffers())),
        copy.deepcopy,
    ],
)
def test_a_read_asks_for_a_sort_and_a_batch_for_the_history_does_not(read):
    module = mapping(mc_modules.DistanceLFU_EvictionPolicy())
    module.__class__, module.index = lazy_mapping.LazyMapping, mock.Mock(open_slots=lambda: None)
    columns = lazy_mapping.tensors(lazy_mapping.buffers_of(module))
    module.index.sort.side_effect = lambda: lazy_mapping.watch(columns, None)
    lazy_mapping.watch(columns, module.index)
    module.profile(features(1, 2)), list(module.buffers())
    assert not module.index.sort.called
    read(module)
    assert module.index.sort.called
    assert all(type(x) is torch.Tensor and not vars(x) for x in columns)


@pytest.mark.parametrize("exponent", [0.5, 1.0, 2.0])
def test_these_powers_do_not_depend_on_their_place_in_the_tensor(exponent):
    ages = torch.arange(1, 3000) * 7919
    assert ages.pow(exponent).equal(torch.cat([few.pow(exponent) for few in ages.split(3)]))
