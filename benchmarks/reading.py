"""Reading and hashing Criteo rows, against TorchRec's reader, and the memory that it takes.

The rows are generated, in Criteo's layout. tpurec counts them, infers the columns, and yields
shuffled batches of table rows and scaled numbers. TorchRec's `criteo_kaggle` only yields a dict
of integers and strings for each row. Linux only.

One thread infers the columns and joins the batches. Its share of the CPU time is printed beside the
serial share that Amdahl's law gives for the speed-up, which also has the waits for Python's lock
and for memory.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.fitting import fit
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.shuffling import ShuffledBatches

DISTINCT_ROWS, BATCH_SIZE, BUCKETS = 50_000, 2048, 1_000_000


def write_rows(path: Path, rows: int) -> Path:
    random, count = np.random.default_rng(0), min(rows, DISTINCT_ROWS)
    numbers = np.exp(random.normal(2, 2, (count, 13))).astype(int).astype(str)
    values = np.char.mod("%08x", random.zipf(1.1, (count, 26)) * 2654435761 % 2**32)
    cells = np.where(random.random((count, 39)) < 0.14, "", np.c_[numbers, values])
    table = np.c_[random.integers(2, size=count).astype(str), cells]
    lines = ["\t".join(row) + "\n" for row in table.tolist()]
    with path.open("w") as file:
        for start in range(0, rows, count):
            file.writelines(lines[: rows - start])
    return path


def with_tpurec(path: Path, learns_vocabularies: bool = False) -> int:
    data = open_dataset([path])
    columns = infer_columns(data, Choices(hash_buckets=None if learns_vocabularies else BUCKETS))
    encoding = Encoding(columns, np.zeros(13, np.float32), np.ones(13, np.float32), [[]] * 26)
    if learns_vocabularies:
        encoding = fit(data, columns).encoding
    batches = ShuffledBatches(data, encoding, BATCH_SIZE, seed=0)
    return sum(map(len, batches.read(range(batches.steps_per_epoch))))


def with_torchrec(path: Path) -> int:
    from torchrec.datasets.criteo import criteo_kaggle

    return sum(1 for _ in criteo_kaggle(str(path)))


def rates(read: Callable[[Path], int], path: Path) -> np.ndarray:
    """Rows for a second on the clock, and for a second of CPU time in all threads."""
    started = np.array([time.perf_counter(), time.process_time()])
    rows = read(path)
    return rows / (np.array([time.perf_counter(), time.process_time()]) - started)


def on_cores(cores: list[int], path: Path) -> tuple[float, float]:
    """Rows for a second on the clock, and the share of the CPU time in the calling thread."""
    os.sched_setaffinity(0, cores)  # which the threads that start from now on inherit
    own, everyone = time.thread_time(), time.process_time()
    rate = rates(with_tpurec, path)[0]
    return rate, (time.thread_time() - own) / (time.process_time() - everyone)


def print_scaling(path: Path, rounds: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    counts = sorted({min(2**n, len(cores)) for n in range(len(cores).bit_length() + 1)})
    turns = [[on_cores(cores[:count], path) for count in counts] for _ in range(rounds)]
    medians = np.median(turns, axis=0)
    print(f"{'Cores':<16}{'rows a second':>14}{'speed-up':>14}{'one thread':>14}{'by Amdahl':>14}")
    for count, (rate, share) in zip(counts, medians, strict=True):
        gain = rate / medians[0, 0]
        serial = f"{(count / gain - 1) / (count - 1):14.0%}" if count > 1 else ""
        print(f"  {count:<14}{rate:14,.0f}{gain:13.2f}x{share:14.0%}{serial}")


def peak_bytes(path: Path, rows: int) -> int:
    assert with_tpurec(path, learns_vocabularies=True) == rows
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    rows, rounds = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as folder:
        few, path = write_rows(Path(folder, "few"), 100), write_rows(Path(folder, "rows"), rows)
        assert with_tpurec(few) == with_torchrec(few)  # loads libraries and kernels
        turns = [[rates(with_tpurec, path), rates(with_torchrec, path)] for _ in range(rounds)]
        ours, peer = np.median(turns, axis=0)
        print(f"{'Rows a second':<16}{'by the clock':>14}{'of CPU time':>14}")
        for name, rate in {"tpurec": ours, "criteo_kaggle": peer}.items():
            print(f"  {name:<14}{rate[0]:14,.0f}{rate[1]:14,.0f}")
        print(f"  {'ratio':<14}{ours[0] / peer[0]:13.1f}x{ours[1] / peer[1]:13.1f}x")
        print_scaling(path, rounds)
        print("Peak memory of a process that learns vocabularies, then reads an epoch")
        for count in (rows, 10 * rows):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_bytes, write_rows(path, count), count).result()
            print(f"  {count:>12,} rows {peak / 2**20:8,.0f} MiB")


if __name__ == "__main__":
    main()
