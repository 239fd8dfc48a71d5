"""Compiles the whole MLPerf DLRM-DCNv2 step for TPU slices, from shapes alone."""

import argparse
import json
import re
import time
from pathlib import Path

import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from workload import MLPERF_TOWER, NUM_DENSE

import tpurec
from tpurec.embeddings.diagnostics.verification import device_bytes


def read_tables(path):
    return json.loads(Path(path).read_text())["tables"]


def configs_of(tables):
    fields = ("num_embeddings", "embedding_dim", "name", "feature_names")
    return [EmbeddingBagConfig(**{field: table[field] for field in fields}) for table in tables]


def constraints_of(tables):
    return {t["name"]: ParameterConstraints(pooling_factors=t["pooling_factors"]) for t in tables}


def make_features(tables, batch_size):
    """Uniform ids, in bags of exactly the pooling factor, as in the benchmark's data."""
    keys, ids, lengths = [], [], []
    for table in tables:
        for feature, factor in zip(table["feature_names"], table["pooling_factors"], strict=True):
            keys.append(feature)
            ids.append(torch.randint(table["num_embeddings"], (batch_size * factor,)))
            lengths.append(torch.full((batch_size,), factor, dtype=torch.int32))
    return KeyedJaggedTensor(keys, torch.cat(ids), lengths=torch.cat(lengths))


def lower_step(tables, topology, batch_size, tower=MLPERF_TOWER, lower_only=False):
    """The lowered step and its plan."""
    collection = EmbeddingBagCollection(configs_of(tables), device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.004})
    model = DLRMTrain(DLRM_DCN(collection, NUM_DENSE, *tower))
    plan = tpurec.plan(model, topology, constraints_of(tables), batch_size=batch_size)
    with tpurec.use_devices(tpurec.describe_tpu(topology, lower_only=lower_only)):
        tpurec.shard(model, plan)
    dense = [p for name, p in model.named_parameters() if "embedding_bags" not in name]
    step = tpurec.compile(model, torch.optim.Adagrad(dense, lr=0.004))
    features, labels = make_features(tables, batch_size), torch.randint(2, (batch_size,))
    return step.lower(Batch(torch.randn(batch_size, NUM_DENSE), features, labels)), plan


def count_calls(program):
    """In a compiled program's text."""
    patterns = {
        "sparsecore": r"sparse-core-call[\w.]*call-done[\w.]* = ",
        "pallas": r'custom_call_target="tpu_custom_call"',
        "ragged": r" ragged-all-to-all(?:-start)?\(",
    }
    return {name: len(re.findall(pattern, program)) for name, pattern in patterns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", help="mlperf_dlrm_dcnv2.json")
    parser.add_argument(
        "slices", nargs="*", default=["v5p-32", "v6e-16", "tpu7x-32", "v5e-16", "v4-32"]
    )
    parser.add_argument("--batch-size", type=int, default=65_536)
    parser.add_argument("--precision", default="medium", help="of torch's matrix products")
    arguments = parser.parse_args()
    torch.set_float32_matmul_precision(arguments.precision)
    print("slice     GiB: all  in place  temporary   compile  calls")
    for name in arguments.slices:
        lowered, _ = lower_step(read_tables(arguments.tables), name, arguments.batch_size)
        started = time.perf_counter()
        compiled = lowered.compile()
        seconds, memory = time.perf_counter() - started, compiled.memory_analysis()
        sizes = device_bytes(compiled), memory.alias_size_in_bytes, memory.temp_size_in_bytes
        figures = "".join(f"{size / 2**30:10.2f}" for size in sizes)
        print(f"{name:<9}{figures}{seconds:8.0f} s  {count_calls(compiled.as_text())}", flush=True)


if __name__ == "__main__":
    main()
