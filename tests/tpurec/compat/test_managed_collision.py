"""What `compat.managed_collision` takes for granted, on TorchRec's modules alone."""

import copy

import torch
import torchrec
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from tpurec.compat import managed_collision as mch


def mapping(device="cpu"):
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    return mc_modules.MCHManagedCollisionModule(8, torch.device(device), policy, 3)


def rows(module, seed):
    ids = torch.randint(100, 112, (6,), generator=torch.Generator().manual_seed(seed))
    features = {"f": torchrec.JaggedTensor(ids, lengths=torch.tensor([6]))}
    return module(features)["f"].values().tolist()


def run(module, seeds):
    return [rows(module, seed) for seed in seeds]


def test_a_wrapper_tells_its_parts():
    configs = [torchrec.EmbeddingBagConfig(8, 4, "t", feature_names=["f"])]
    bags, module = torchrec.EmbeddingBagCollection(configs), mapping()
    collisions = mc_modules.ManagedCollisionCollection({"t": module}, configs)
    wrapper = ManagedCollisionEmbeddingBagCollection(bags, collisions)
    assert getattr(wrapper, mch.TABLES) is bags and mch.collisions_of(wrapper) is collisions
    assert mch.mappings_of(collisions) == {"t": module} and not mch.allows_in_place_update(wrapper)
    mch.check_mappings(collisions, "The wrapper")


def test_a_longer_mapping_takes_a_saved_one_under_the_keys_that_a_model_has():
    configs = [torchrec.EmbeddingConfig(12, 4, "t", feature_names=["f"])]
    old, new = mapping(), mapping().rebuild_with_output_id_range((0, 12), [0, 12])
    collisions = mc_modules.ManagedCollisionCollection({"t": new}, configs)
    model = ManagedCollisionEmbeddingCollection(torchrec.EmbeddingCollection(configs), collisions)
    ((table, keys),) = mch.state_keys(model)
    assert table in model.state_dict() and model.get_submodule(keys.collisions) is collisions
    run(old, range(6))
    saved = old.state_dict(prefix=keys.prefix)
    saved |= mch.grown_state(keys, saved, model.state_dict())
    assert model.load_state_dict(saved, strict=False) == ([table], [])
    assert rows(new.eval(), 0) == [11 if row == 7 else row for row in rows(old.eval(), 0)]
    assert new.open_slots() == 4 and (new._mch_sorted_raw_ids[7:] == mch.FREE).all()
    assert not new._mch_counts[7:].any()


def test_a_mapping_tells_its_progress():
    module, versions = mapping(), set()
    for seen in range(7):
        assert mch.batches_seen(module) == seen and mch.room_in_history(module) >= 6
        will_evict = mch.evicts_next(module)
        versions.add(mch.version(module))
        rows(module, seen)
        assert will_evict == (seen % 3 == 2) == ("history" not in mch.hidden_state(module))
    assert len(versions) == 7


def test_a_fork_takes_a_batch_in_place_of_its_original():
    module, oracle = mapping(), mapping()
    for seed in range(8):
        before, clone = copy.deepcopy(module.state_dict()), mch.fork(module)
        assert rows(clone, seed) == rows(oracle, seed)
        torch.testing.assert_close(module.state_dict(), before)
        mch.take_state(module, clone)
        mch.bring_to_host(module)
        torch.testing.assert_close(module.state_dict(), oracle.state_dict())


def test_the_state_dict_and_the_hidden_state_are_all_that_a_mapping_has():
    trained, fresh = mapping(), mapping("meta")
    run(trained, range(4))
    mch.bring_to_host(fresh)
    fresh.load_state_dict(trained.state_dict())
    mch.load_hidden_state(fresh, mch.hidden_state(trained))
    assert run(fresh, range(4, 12)) == run(trained, range(4, 12))
