"""Times our host work for SparseCore, taking turns with jax-tpu-embedding's preprocessor alone.

Ours runs from a `KeyedJaggedTensor` to the call's buffers: checks, limits and our own sort.
The peer gets its fastest input, int32 matrices, with its tables stacked and its limits set.
"""

import argparse
import statistics
import time

import mlperf
import torch
from plain_sparsecore import PlainSparseCore, as_matrices
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner.types import ParameterConstraints

import tpurec


def ours(tables, topology, weighted):
    configs = mlperf.configs_of(tables)
    on_sparsecore = {c.name: ParameterConstraints(compute_kernels=["sparsecore"]) for c in configs}
    plan = tpurec.plan(configs, topology, on_sparsecore)
    with tpurec.use_devices(tpurec.describe_tpu(topology, lower_only=True)):
        collection = tpurec.EmbeddingBagCollection(configs, weighted, plan=plan)
    router = collection.store.layout().router(collection.query)
    return lambda features: router.pack(collection.read_batch(features)[0], exact=True), plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", help="mlperf_dlrm_dcnv2.json")
    parser.add_argument("--topology", default="v5p-32")
    parser.add_argument("--batch-size", type=int, default=65_536)
    parser.add_argument("--steps", type=int, default=7)
    arguments = parser.parse_args()
    tables = mlperf.read_tables(arguments.tables)
    plain = mlperf.make_features(tables, arguments.batch_size)
    ids, count = as_matrices(tables, plain, "values", torch.int32), len(plain.values())
    for weights in (None, torch.rand(count)):
        features = KeyedJaggedTensor(plain.keys(), plain.values(), weights, plain.lengths())
        pack, plan = ours(tables, arguments.topology, weights is not None)
        preprocess = PlainSparseCore(tables, plan.topology, ids).preprocess
        gains = None if weights is None else as_matrices(tables, features, "weights", torch.float32)
        seconds = []
        for _ in range(1 + arguments.steps):
            times = [time.perf_counter()]
            pack(features)
            times.append(time.perf_counter())
            assert not any(preprocess(ids, gains)[1].id_drop_counters.values())
            seconds.append((times[1] - times[0], time.perf_counter() - times[1]))
        mine, theirs = map(statistics.median, zip(*seconds[1:], strict=True))
        print(
            f"{count:,} ids {'without' if weights is None else 'with'} weights: tpurec "
            f"{mine * 1e3:.0f} ms, the peer {theirs * 1e3:.0f} ms, {mine / theirs:.2f}x"
        )


if __name__ == "__main__":
    main()
