"""Trains a model on a click log, and scores it on held-out rows."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tpurec.planners.plans import Plan
from tpurec.step.compiled import compile
from tpurec.training.clicks import ClickLog
from tpurec.training.encoding import Encoder
from tpurec.training.metrics import score
from tpurec.training.models import build_model

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through items, given their number and a description."""


@dataclass(frozen=True)
class JobSettings:
    model: str
    epochs: int
    max_steps: int | None
    batch_size: int
    seed: int
    plan: Plan | None = None


def train_and_score(
    train: ClickLog, test: ClickLog, settings: JobSettings, track: Track
) -> dict[str, Any]:
    torch.manual_seed(settings.seed)
    encoder, batch_size = Encoder(train), settings.batch_size
    model, optimizer = build_model(settings.model, encoder.table_sizes, settings.plan)
    step = compile(model, optimizer)

    def shuffled_batches() -> Iterator[Any]:
        random = np.random.default_rng(settings.seed)
        for _ in range(settings.epochs):
            yield from encoder.batches(train, random.permutation(len(train)), batch_size)

    steps = settings.epochs * math.ceil(len(train) / batch_size)
    steps = min(steps, settings.max_steps or steps)
    rates, last = [], time.perf_counter()
    results = step.run(itertools.islice(shuffled_batches(), steps))
    for number, (loss, (_, _, labels)) in enumerate(track(results, steps, "Training"), 1):
        if not loss.isfinite():
            raise FloatingPointError(f"The loss is {loss.item()} at step {number}; check the data.")
        started, last = last, time.perf_counter()
        rates.append(len(labels) / (last - started))

    model.eval()
    results = step.run(encoder.batches(test, np.arange(len(test)), batch_size))
    outputs = track(results, math.ceil(len(test) / batch_size), "Testing")
    logits = torch.cat([logits for _, (_, logits, _) in outputs])
    return {
        "train_rows": len(train),
        "test_rows": len(test),
        "steps": steps,
        **score(logits, torch.from_numpy(test.labels)),
        "samples_per_second": statistics.median(rates),  # which leaves out steps that compiled
        "devices": model.model.sparse_arch.embedding_bag_collection.plan.topology.num_devices,
    }
