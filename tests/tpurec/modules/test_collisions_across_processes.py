"""Run as a program, this file is one process of the test's cluster."""

import functools
import sys

import pytest
import torch
from cluster import run_cluster
from dynamic_ids import (
    FEATURES,
    Model,
    assert_same_results,
    assert_same_state,
    mappings_of,
    reset_as_sharded_torchrec,
    stream,
)
from torchrec.modules import mc_modules
from twins import assert_close, bags, fuse, sharded_copy

import tpurec
from tpurec.modules.managed_collision import index

BATCHES = stream(18)
EAGER, COMPILED, RESUMED = BATCHES[:5], BATCHES[5:11], BATCHES[11:]


def twins():
    stock = Model()
    ours = sharded_copy(stock)
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    reset_as_sharded_torchrec(stock)
    return stock, ours


def train(model, batch, scale=1):
    result = model(batch)
    (scale * result[0]).backward()
    return result


def samples(batch, own):
    by_feature = {f: [bag.tolist() for bag in batch[f].to_dense()[own]] for f in FEATURES}
    return bags(**by_feature)


def main(path):
    tpurec.init()
    index.FEWEST_ROWS = 0
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    stock, ours = twins()

    for batch, cut in zip(EAGER, (3, 2, 0, 3, 4), strict=True):
        own = slice(cut, None) if rank else slice(cut)
        with pytest.raises(KeyError, match="lacks feature"):
            ours(batch.permute([0, 1]) if rank else batch)
        # Tables take the mean of the processes' gradients.
        assert_close(train(ours, samples(batch, own), 2)[1], train(stock, batch)[1][own])

    own = slice(3 * rank, 3 * rank + 3)
    results = tpurec.compile(ours).run(samples(batch, own) for batch in COMPILED)
    for batch, (loss, values, _) in zip(COMPILED, results, strict=True):
        expected = train(stock, batch)
        assert_close((loss, values), (expected[0], expected[1][own]), atol=1e-5)
    assert_same_state(tpurec.unshard(ours), stock)
    tpurec.save(path, ours)

    lottery = functools.partial(mc_modules.probabilistic_threshold_filter, per_id_probability=0.5)
    policy = functools.partial(mc_modules.LRU_EvictionPolicy, 1.0, lottery)
    drawn = mappings_of(tpurec.shard(Model(policy=policy), on_eviction="keep"))
    for batch in BATCHES:
        drawn(samples(batch, own))
    print([tensor.tolist() for tensor in drawn.state_dict().values()])
    drawn._managed_collision_modules["t"].train(bool(rank))
    with pytest.raises(ValueError, match="whether their id mappings train"):
        drawn(BATCHES[0])


@pytest.mark.slow
def test_processes_share_torchrecs_mapping_and_one_resumes_it(tmp_path, quick_xla):
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    printed = run_cluster(__file__, tmp_path / "checkpoint", devices=1, env=quick)
    first, second = (output.splitlines()[-1] for output in printed)
    assert first == second
    stock, ours = twins()
    for batch in EAGER + COMPILED:
        train(stock, batch)
    tpurec.load(tmp_path / "checkpoint", ours)
    for batch in RESUMED:
        assert_same_results(train(ours, batch), train(stock, batch))


if __name__ == "__main__":
    main(sys.argv[1])
