"""Times our host work for SparseCore, taking turns with jax-tpu-embedding's preprocessor alone.

Ours runs from a `KeyedJaggedTensor` to the call's buffers: checks, limits and the preprocessor.
The peer gets its fastest input, int32 matrices, with its tables stacked and its limits set.
"""

import argparse
import statistics
import time

import mlperf
import torch
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner.types import ParameterConstraints

import tpurec


def ours(tables, topology, weighted):
    configs = mlperf.configs_of(tables)
    on_sparsecore = {c.name: ParameterConstraints(compute_kernels=["sparsecore"]) for c in configs}
    plan = tpurec.plan(configs, topology, on_sparsecore)
    with tpurec.use_devices(tpurec.describe_tpu(topology)):
        collection = tpurec.EmbeddingBagCollection(configs, weighted, plan=plan)
    router = collection.store.layout().router(collection.query)
    return lambda features: router.pack(collection.read_batch(features)[0], exact=True), plan


def as_matrices(tables, features, field, dtype):
    parts = (getattr(features[table["feature_names"][0]], field)() for table in tables)
    return [part.reshape(features.stride(), -1).to(dtype).numpy() for part in parts]


def peer(tables, topology, first_ids):
    sizes = {"global_device_count": topology.num_devices, "num_sc_per_device": topology.sparsecores}
    optimizer, specs = embedding_spec.SGDOptimizerSpec(), []
    for table, ids in zip(tables, first_ids, strict=True):
        spec = embedding_spec.TableSpec(
            name=table["name"],
            vocabulary_size=table["num_embeddings"],
            embedding_dim=table["embedding_dim"],
            initializer=None,
            optimizer=optimizer,
            combiner="sum",
        )
        shapes = {"input_shape": ids.shape, "output_shape": (len(ids), table["embedding_dim"])}
        specs.append(embedding_spec.FeatureSpec(name=table["name"], table_spec=spec, **shapes))
    embedding.auto_stack_tables(specs, **sizes, activation_mem_bytes_limit=2**40)
    embedding.prepare_feature_specs_for_training(specs, **sizes)

    def preprocess(ids, weights=None, **options):
        return embedding.preprocess_sparse_dense_matmul_input(
            ids, weights, specs, topology.num_devices, **sizes, batch_number=1, **options
        )

    stats = preprocess(first_ids, allow_id_dropping=True)[1]
    for by_stack in (stats.max_ids_per_partition, stats.max_unique_ids_per_partition):
        by_stack.update({name: 2 * counts for name, counts in by_stack.items()})
    needed = stats.required_buffer_size_per_sc
    needed.update({name: sizes * 9 // 8 for name, sizes in needed.items()})
    embedding.update_preprocessing_parameters(specs, stats, topology.sparsecores)
    return preprocess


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
        preprocess = peer(tables, plan.topology, ids)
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
