"""The next-item job: its speed, its growth with items and events, and its accuracy.

DATA has amazon/beauty.csv and movielens/ratings.csv.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn import functional
from torchrec.optim import RowWiseAdagrad
from turns import milliseconds, print_header, print_row, take_turns

import tpurec
from tpurec.training.job import JobSettings, run_job
from tpurec.training.next_item.configs import catalogue_of
from tpurec.training.next_item.data import EventData
from tpurec.training.next_item.model import build_network, build_trainable, next_item_loss
from tpurec.training.next_item.task import NEGATIVES, Sampler

MODELS = ("sasrec", "hstu")


def beauty(data: Path, model: str) -> JobSettings:
    path = str(data / "amazon" / "beauty.csv")
    return JobSettings(model, task="next-item", data=(path,), user="user_id", item="item_id")


def eager_epoch(config: dict, events: EventData, batch_size: int) -> Callable[[object], None]:
    """A row for each history, padded to the limit. Only real events reach the softmax."""
    length, windows = config["arguments"]["max_history"], []
    for part in events.log:
        histories = catalogue_of(config).encode(part.for_training())
        for items in np.split(histories.items, histories.ends[:-1]):
            ends = range(len(items), 1, -length)
            windows += [items[max(0, end - length - 1) : end] for end in ends]
    padded = torch.full((len(windows), length + 1), -1)
    for row, window in zip(padded, windows, strict=True):
        row[: len(window)] = torch.from_numpy(window)
    model = build_network(config)
    dense = [weight for weight in model.parameters() if weight is not model.items.weight]
    optimizers = torch.optim.Adam(dense, fused=True), RowWiseAdagrad([model.items.weight], 0.05)

    def epoch(_: object) -> None:
        for batch in padded[torch.randperm(len(padded))].split(batch_size):
            model.zero_grad()
            is_real = batch[:, 1:] >= 0
            logits = model(batch[:, :-1].clamp(min=0))[is_real] @ model.items.weight.T
            functional.cross_entropy(logits, batch[:, 1:][is_real]).backward()
            for optimizer in optimizers:
                optimizer.step()

    return epoch


def speed(data: Path) -> None:
    print_header("An epoch on Beauty", "tpurec", "Eager PyTorch", "Speed-up")
    for model in MODELS:
        events = EventData(settings := beauty(data, model), None, None)
        task = events.task(config := events.begin()["config"])

        def ours(_: object, task=task) -> None:
            batches = task.batches(range(task.steps_per_epoch))
            collections.deque(task.step.run(batches, ahead=True), maxlen=0)

        contenders = {"ours": ours, "eager": eager_epoch(config, events, settings.batch_size)}
        own, eager = take_turns(contenders, int, steps=3, warm_up=1).values()
        print_row(model, f"{own:.1f} s", f"{eager:.1f} s", f"**{eager / own:.1f}x**")


def items(data: Path) -> None:
    """Beauty's model and shape of batch, with uniform ids, of which a large table caches fewest."""
    events = EventData(beauty(data, "sasrec"), None, None)
    task = events.task(config := events.begin()["config"])
    (_, positions, _), _ = next(task.batches(range(1)))

    def step_of(rows: int) -> Callable[[int], object]:
        tables = [config["tables"][0] | {"num_embeddings": rows}]
        model, optimizer = build_trainable(config | {"tables": tables}, None)
        step = tpurec.compile(model, optimizer, loss_fn=next_item_loss)
        sampler, random = Sampler(np.ones(rows)), np.random.default_rng(0)

        def train(_: int) -> object:
            ids, targets = torch.randint(rows, (2, *positions.shape), dtype=torch.int32)
            return step((ids, positions, None), targets, *sampler.draw(NEGATIVES, random))

        return train

    seconds = take_turns({f"{n:,}": step_of(n) for n in (100_000, 10_000_000)}, int, 300)
    print_header("Items", "Step with a sampled softmax", "Relative")
    for name, own in seconds.items():
        print_row(name, milliseconds(own), f"{own / seconds['100,000']:.2f}x")


JOB = """
import sys
from tpurec.training.job import JobSettings, run_job
columns = {"user": "user", "item": "item", "time": "at"}
run_job(JobSettings(task="next-item", data=(sys.argv[1],), max_steps=20, **columns))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def memory(_: Path) -> None:
    """Whole jobs of 20 steps, on shuffled events of 2,000 items, 100 for a user on average."""
    print_header("Events", "Peak memory", "Time")
    for count in (3_000_000, 30_000_000):
        with tempfile.TemporaryDirectory() as folder:
            random, sizes = np.random.default_rng(0), {"user": count // 100, "item": 2000}
            for part in range(count // 10**6):
                columns = {name: random.integers(size, size=10**6) for name, size in sizes.items()}
                table = pa.table(columns | {"at": random.integers(10**9, size=10**6)})
                pq.write_table(table, f"{folder}/{part}.parquet")
            started = time.perf_counter()
            peak = int(subprocess.check_output([sys.executable, "-c", JOB, folder])) / 2**10
        print_row(f"{count:,}", f"{peak:,.0f} MiB", f"{time.perf_counter() - started:.0f} s")


def accuracy(data: Path) -> None:
    ratings = {"data": (str(data / "movielens" / "ratings.csv"),), "time": "timestamp"}
    ratings |= {"user": "userId", "item": "movieId"}
    print_header("Data", "Model", "Seed", "HR@10", "NDCG@10", "MRR@10", "Popular", "Steps", "Time")
    for name, seeds, changes in (("Beauty", 3, {}), ("MovieLens", 1, ratings)):
        for model, seed in ((model, seed) for model in MODELS for seed in range(seeds)):
            started = time.perf_counter()
            result = run_job(replace(beauty(data, model), seed=seed, **changes))
            own = (f"{result[metric]:.4f}" for metric in result["popular"])
            popular = " / ".join(f"{value:.4f}" for value in result["popular"].values())
            seconds = f"{time.perf_counter() - started:.0f} s"
            print_row(name, model, seed, *own, popular, result["steps"], seconds)


def main() -> None:
    parts = {part.__name__: part for part in (speed, items, memory, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    given = parser.parse_args()
    parts[given.part](given.data)


if __name__ == "__main__":
    main()
