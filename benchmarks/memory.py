"""Peak memory of training, beyond the interpreter and libraries, over tables plus optimizer state.

Each contender runs in a fresh process. The baseline is the resident memory after the imports
and one step on a tiny table, which loads the compilers. Linux only.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import workload

CONTENDERS = {"tpurec": workload.tpurec_step, "FusedEmbeddingBagCollection": workload.fbgemm_step}


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def train(name: str, optimizer: str, size: argparse.Namespace) -> None:
    step, gradient = CONTENDERS[name](size, optimizer), workload.make_gradient(size)
    for seed in range(size.steps):
        step(workload.make_batch(size, seed), gradient)


def peak_bytes(name: str, optimizer: str, size: argparse.Namespace) -> int:
    train(
        name, optimizer, argparse.Namespace(**vars(size) | {"rows": 8, "batch_size": 2, "steps": 1})
    )
    baseline = resident_bytes("VmRSS")
    train(name, optimizer, size)
    return resident_bytes("VmHWM") - baseline


def main() -> None:
    size = workload.argument_parser(__doc__).parse_args()
    for optimizer in workload.OPTIMIZERS:
        state_floats = 1 if optimizer == "rowwise_adagrad" else 0
        needed = 4 * size.tables * size.rows * (size.width + state_floats)
        print(f"{optimizer}: tables and state are {needed / 2**20:,.0f} MiB")
        for name in CONTENDERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_bytes, name, optimizer, size).result()
            print(f"  {name:<30}{peak / 2**20:8,.0f} MiB  {peak / needed:.2f}x")


if __name__ == "__main__":
    main()
