"""Peak memory of training, beyond the interpreter and libraries, over tables plus optimizer state.

Each contender runs in a fresh process. The baseline is the resident memory after the imports
and one step on a tiny table, which loads the compilers. Linux only.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from contenders import CONTENDERS
from workload import Workload, parse_workload


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def train(name: str, optimizer: str, workload: Workload, steps: int) -> None:
    tables, gradient = CONTENDERS[name](workload, optimizer), workload.gradient()
    for seed in range(steps):
        tables.train(gradient, workload.features(seed))


def peak_bytes(name: str, optimizer: str, workload: Workload, steps: int) -> int:
    train(name, optimizer, replace(workload, rows=(8,) * len(workload.rows), batch_size=2), 1)
    baseline = resident_bytes("VmRSS")
    train(name, optimizer, workload, steps)
    return resident_bytes("VmHWM") - baseline


def main() -> None:
    workload, steps = parse_workload(__doc__)
    for optimizer, state_floats in {"SGD": 0, "row-wise Adagrad": 1}.items():
        needed = 4 * sum(workload.rows) * (workload.width + state_floats)
        print(f"{optimizer}: tables and state are {needed / 2**20:,.0f} MiB")
        for name in ("tpurec", "FBGEMM"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_bytes, name, optimizer, workload, steps).result()
            print(f"  {name:<10}{peak / 2**20:8,.0f} MiB  {peak / needed:.2f}x")


if __name__ == "__main__":
    main()
