"""Runs the benchmarks behind the manual's figures, one after another, and draws the README's chart.

It takes about an hour on 2 cores, and needs 20 GiB of memory and a machine that is otherwise idle.
The group "serving" adds a quarter of an hour, and needs `pip install mlcommons-loadgen`. The group
"next-item" adds half an hour, and "semantic-ids" an hour.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from chart import draw_chart

HERE = Path(__file__).parent
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def commands(data: Path) -> dict[str, list[list[object]]]:
    """Python's arguments, by group."""
    tables, criteo = data / "tables", data / "criteo" / "criteo.tsv"
    mlperf = tables / "mlperf_dlrm_dcnv2.json"
    run = HERE.parent / "build" / "semantic-ids"
    flags = ([], ["--seed", 1], ["--seed", 2], ["--model", "dcn"])
    return {
        "chart": [["speed.py"], ["whole_step.py", tables], [*TORCHRUN, "two_processes.py"]],
        "shapes": [["shapes.py"], ["two_devices.py"], ["scaling.py"], ["host_time.py"]],
        "loops": [["other_loops.py"]],
        "ids": [["evictions.py"]],
        "costs": [["first_step.py"], ["memory.py"], ["checkpoint.py", "--gib", 8]],
        "jobs": [
            ["reading.py"],
            ["kills.py"],
            *(["-m", "tpurec", "train", "--data", criteo, "--devices", 2, *own] for own in flags),
        ],
        "tpu": [
            ["tpu_costs.py", mlperf],
            ["mlperf.py", mlperf],
            *(["preprocessing.py", mlperf, "--topology", name] for name in ("v5p-32", "v6e-16")),
        ],
        "planner": [
            ["planner.py", part, tables]
            for part in ("memory", "margins", "speed", "activations", "published")
        ],
        "next-item": [
            ["next_item.py", part, data] for part in ("speed", "items", "memory", "accuracy")
        ],
        "semantic-ids": [["semantic_ids.py", part, data, run] for part in ("accuracy", "speed")],
        "serving": [["serving.py", criteo], ["soak.py", criteo]],
    }


def run(arguments: list[object]) -> list[str]:
    words = list(map(str, arguments))
    print("\n$ python", *words, flush=True)
    offline = {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, *words], cwd=HERE, env=os.environ | offline, capture_output=True, text=True
    )
    print(done.stdout, end="", flush=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with criteo/criteo.tsv and the lists in tables/")
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(commands(HERE))}; all by default")
    given = parser.parse_args()
    by_group = commands(given.data.resolve())
    if unknown := set(given.groups) - by_group.keys():
        parser.error(f"there is no group {unknown.pop()}")
    for group in given.groups or by_group:
        lines = [line for arguments in by_group[group] for line in run(arguments)]
        if group == "chart":
            draw_chart(lines, HERE.parent / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
