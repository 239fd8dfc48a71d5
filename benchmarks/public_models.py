"""Trains public models on `nn.Embedding` through `tpurec.compile`, and compares with eager PyTorch.

    python benchmarks/public_models.py RECHUB_CHECKOUT DLRM_CHECKOUT DATA [NAME...] [--speed]

The models' code is unchanged, and their samples are MovieLens ratings with the user's history.
Their tables are row-wise over 2 devices, and each step is also lowered for v5p. With --speed they
are larger, and are timed on 1 device. The checkouts need scikit-learn, pandas and tqdm.
"""

import argparse
import copy
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import torch
from sequence_models import read_ratings
from torch.nn.functional import binary_cross_entropy, pad
from torchrec.distributed.planner import ParameterConstraints
from turns import milliseconds, print_header, print_row, take_turns

import tpurec

SIZE, WIDTH, HIDDEN = (8192, 64, 512) if "--speed" in sys.argv else (64, 16, 32)
ROWS, LONGEST = 10_000, 20


def draw_ratings(ratings: pd.DataFrame) -> tuple[dict[str, torch.Tensor], ...]:
    """Some ratings, and for each the user's latest before it, with zeros where there are none."""
    columns = {name: torch.tensor(ratings[name].to_numpy()) for name in ratings}
    rows = torch.randint(len(ratings), [SIZE])
    earlier = rows[:, None] - 1 - torch.arange(LONGEST)
    is_own = columns["userId"][earlier] == columns["userId"][rows, None]
    now = {name: own[rows] for name, own in columns.items()}
    return now, {name: own[earlier] * is_own for name, own in columns.items()}


def rechub_models() -> dict[str, Callable[[], torch.nn.Module]]:
    from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
    from torch_rechub.basic.initializers import RandomNormal
    from torch_rechub.models import matching, multi_task, ranking

    def sparse(*names):
        return [SparseFeature(n, ROWS, WIDTH, initializer=RandomNormal(0, 0.3)) for n in names]

    def history(pooling):
        return [SequenceFeature("history", ROWS, WIDTH, pooling, shared_with="item", padding_idx=0)]

    def every():
        return [*sparse("user", "item", "hour"), DenseFeature("mood")]

    mlp = {"dims": [HIDDEN, HIDDEN // 2]}
    return {
        "DeepFM": lambda: ranking.DeepFM(own := every(), own[:3], mlp),
        "DCNv2": lambda: ranking.DCNv2(every(), 2, mlp, low_rank=4),
        "DIN": lambda: ranking.DIN(sparse("user"), history("concat"), sparse("item"), mlp, mlp),
        "MMoE": lambda: multi_task.MMOE(every(), ["classification"] * 2, 3, mlp, [mlp, mlp]),
        "DSSM": lambda: matching.DSSM(sparse("user") + history("mean"), sparse("item"), mlp, mlp),
    }


def rechub_batch(ratings: pd.DataFrame) -> tuple[object, ...]:
    now, before = draw_ratings(ratings)
    x = {"user": now["userId"], "item": now["movieId"], "hour": now["timestamp"] // 3600 % 24}
    x |= {"mood": before["rating"].float().mean(1), "history": before["movieId"]}
    return (now["rating"] > 3).float(), x


def dlrm() -> torch.nn.Module:
    from dlrm_s_pytorch import DLRM_Net

    layers = map(np.array, ([ROWS] * 4, [13, HIDDEN, WIDTH], [WIDTH + 10, HIDDEN, 1]))
    return DLRM_Net(WIDTH, *layers, arch_interaction_op="dot", sigmoid_top=1)


def dlrm_batch(ratings: pd.DataFrame) -> tuple[object, ...]:
    """A bag for each number of stars from 2 to 5."""
    now, before = draw_ratings(ratings)
    masks = [before["rating"] == stars for stars in range(2, 6)]
    ends, ids = torch.stack(masks).sum(2).cumsum(1), [before["movieId"][own] for own in masks]
    return (now["rating"] > 3).float(), before["rating"][:, :13] / 5, pad(ends[:, :-1], [1, 0]), ids


def loss_fn(model: torch.nn.Module, labels: torch.Tensor, *inputs: object) -> torch.Tensor:
    scores = model(*inputs).view(SIZE, -1)
    return binary_cross_entropy(scores, labels[:, None].expand_as(scores))


def step_of(model: torch.nn.Module) -> Callable[..., torch.Tensor]:
    row_wise = ParameterConstraints(sharding_types=["row_wise"])
    constraints = {one.table.path: row_wise for one in tpurec.plan(model).tables}
    tpurec.shard(model, tpurec.plan(model, constraints=constraints))
    return tpurec.compile(model, torch.optim.SGD(model.parameters(), 0.01), loss_fn=loss_fn)


def compare(name: str, build: Callable, draw: Callable, steps: int, log: list[object]) -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    stock, differences = build(), []
    step, optimizer = step_of(copy.deepcopy(stock)), torch.optim.SGD(stock.parameters(), 0.01)
    log.clear()
    for _ in range(steps):
        batch = draw()
        optimizer.zero_grad()
        (expected := loss_fn(stock, *batch)).backward()
        optimizer.step()
        differences.append(abs(step(*batch).item() / expected.item() - 1))
    compilations = sum("ompiling" in record.msg for record in log)
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        step_of(build()).lower(*draw())
    print_row(name, compilations, f"{max(differences):.0e}")


def compare_speed(name: str, build: Callable, draw: Callable) -> None:
    stock = build()
    step, optimizer = step_of(copy.deepcopy(stock)), torch.optim.SGD(stock.parameters(), 0.01)

    def eager(batch: tuple[object, ...]) -> None:
        optimizer.zero_grad()
        loss_fn(stock, *batch).backward()
        optimizer.step()

    contenders = {"eager": eager, "ours": lambda batch: step(*batch)}
    theirs, ours = take_turns(contenders, lambda _: draw(), 15).values()
    print_row(name, milliseconds(theirs), milliseconds(ours), f"{theirs / ours:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs=2)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--speed", action="store_true")
    given, log = parser.parse_args(), []
    jax.config.update("jax_num_cpu_devices", 1 if given.speed else 2)
    sys.path += map(str, given.checkouts)
    logging.getLogger("tpurec").setLevel(logging.INFO)
    logging.getLogger("tpurec").addFilter(log.append)
    ratings = read_ratings(given.data)
    models = {
        name: (build, lambda: rechub_batch(ratings)) for name, build in rechub_models().items()
    }
    models["dlrm_s_pytorch.py"] = dlrm, lambda: dlrm_batch(ratings)
    if given.speed:
        print_header("Model", "Eager", "Ours", "Speed-up")
    else:
        print_header("Model", "Compilations", "Largest relative difference in the loss")
    for name in given.names or models:
        if given.speed:
            compare_speed(name, *models[name])
        else:
            compare(name, *models[name], given.steps, log)


if __name__ == "__main__":
    main()
