"""What the TPU compiler shows of a step of the tables, beside a plain use of jax-tpu-embedding.

Both look up all features side by side, and then apply Adagrad from a given gradient. The figures
are for one device. An exchange sends only the ids and rows that there are, up to its buffer.
"""

import argparse
import math
import re

import mlperf
import torch
from plain_sparsecore import PlainSparseCore, as_matrices
from turns import print_header, print_row

import tpurec
from tpurec.embeddings.diagnostics.verification import lower_tables
from tpurec.embeddings.runtime.mesh import make_mesh


def costs(compiled) -> dict[str, float]:
    program = compiled.as_text()
    sent = re.findall(r'= \(\([sf]32\[([\d,]+)\].*target="AllToAllDynamic"', program)
    words = sum(math.prod(map(int, shape.split(","))) for shape in sent)
    return {
        "Exchange buffers of a SparseCore, MiB": 4 * words / 2**20,
        "Exchanges": len(sent),
        "Temporaries, MiB": compiled.memory_analysis().temp_size_in_bytes / 2**20,
        "SparseCore calls": mlperf.count_calls(program)["sparsecore"],
        "TensorCore kernels": len(
            re.findall(r" (?:fusion|copy|reshape|broadcast)\(", _main(program))
        ),
    }


def _main(program: str) -> str:
    return program.partition("\nENTRY ")[2].partition("\n}")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", help="mlperf_dlrm_dcnv2.json")
    parser.add_argument("slices", nargs="*", default=["v5p-32", "v6e-32", "tpu7x-32"])
    parser.add_argument("--batch-size", type=int, default=65_536)
    given = parser.parse_args()
    tables = mlperf.read_tables(given.tables)
    configs, constraints = mlperf.configs_of(tables), mlperf.constraints_of(tables)
    features = mlperf.make_features(tables, given.batch_size)
    ids = as_matrices(tables, features, "values", torch.int32)
    for name in given.slices:
        devices = tpurec.describe_tpu(name)
        plan = tpurec.plan(
            configs, name, constraints, batch_size=given.batch_size, optimizer="adagrad"
        )
        plain = PlainSparseCore(tables, plan.topology, ids).lower(make_mesh(devices), ids)
        ours, theirs = costs(lower_tables(plan, devices).compile()), costs(plain.compile())
        print_header(name, "tpurec", "jax-tpu-embedding", "Ratio")
        for cost, own in ours.items():
            print_row(cost, f"{own:,.0f}", f"{theirs[cost]:,.0f}", f"{own / theirs[cost]:.2f}x")


if __name__ == "__main__":
    main()
