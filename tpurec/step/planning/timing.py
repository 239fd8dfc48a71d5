"""Times a whole compiled step of a plan's tables under a made-up tower, for `tpurec calibrate`."""

import itertools
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from tpurec.embeddings.diagnostics.calibrate import Timing, Trial
from tpurec.embeddings.diagnostics.reference import random_batch
from tpurec.embeddings.runtime import processes
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.steps import TowerCost
from tpurec.step.call.prepared import PreparedBatch
from tpurec.step.compiled import compile
from tpurec.step.planning import platform_for
from tpurec.step.planning.examples import Example

_OPTIMIZERS = {"sgd": torch.optim.SGD, "rowwise_adagrad": RowWiseAdagrad}
_LEAST_TURNS = 5

Run = Callable[[], object]


class _Ranker(nn.Module):
    """Pooled tables, and a layer for each of `widths`."""

    def __init__(self, plan: Plan, widths: Sequence[int]) -> None:
        super().__init__()
        tables = [placement.table for placement in plan.tables]
        configs = [
            EmbeddingBagConfig(
                own.num_embeddings,
                own.embedding_dim,
                own.name,
                feature_names=[own.name],
                init_fn=nn.init.zeros_,
            )
            for own in tables
        ]
        self.tables = EmbeddingBagCollection(configs, plan=plan)
        optimizer = _OPTIMIZERS[tables[0].optimizer]
        apply_optimizer_in_backward(optimizer, self.tables.parameters(), {"lr": 0.01})
        sizes = itertools.pairwise([sum(own.embedding_dim for own in tables), *widths])
        self.layers = nn.Sequential(*(own for n in sizes for own in (nn.Linear(*n), nn.SiLU())))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return (self.layers(self.tables(features).values()) - 1).square().mean()


def time_steps(trials: Sequence[Trial], for_seconds: float = 1) -> list[Timing]:
    """Each plan has one feature for a table, and one optimizer. All processes call this."""
    towers, steps, packers = zip(*(_prepared(*trial) for trial in trials), strict=True)
    whole_ms, packing_ms = in_turns(steps, for_seconds), in_turns(packers, 0)
    return list(map(Timing, (plan for plan, _ in trials), towers, packing_ms, whole_ms))


def _prepared(plan: Plan, widths: Sequence[int]) -> tuple[TowerCost, Run, Run]:
    """The tower's count, a whole step, and the packing of its batch."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = _Ranker(plan, widths)
    tables, size = [own.table for own in plan.tables], plan.batch_size // processes.count()
    ids = random_batch(tables, size, np.random.default_rng(processes.rank()))
    values, lengths = torch.from_numpy(ids.ids), torch.from_numpy(np.diff(ids.offsets))
    features = KeyedJaggedTensor([own.name for own in tables], values, lengths=lengths)
    step = compile(model, torch.optim.SGD(model.layers.parameters(), 0.01))
    step(features)
    example = Example(model, features)

    def pack() -> None:
        batch = PreparedBatch(example.tower, example.tower.prelude.host([features]))
        jax.block_until_ready([own.buffers for own in batch.packed()])

    tower = example.table_list(platform_for(plan.topology), "sgd").tower
    assert tower
    return tower, lambda: step(features), pack


def in_turns(runs: Sequence[Run], for_seconds: float) -> list[float]:
    """The median milliseconds of each, in the slowest process. Each gets about so many seconds.

    They take turns, so that a machine's slow spell falls on all alike.
    """
    seconds: list[list[float]] = []
    end = time.perf_counter() + for_seconds * len(runs)
    while len(seconds) < _LEAST_TURNS or processes.from_first("go on", time.perf_counter() < end):
        seconds.append([])
        for run in runs:
            run()  # which fills the caches
            started = time.perf_counter()
            run()
            seconds[-1].append(time.perf_counter() - started)
    medians = processes.gather("compare times", np.median(seconds, axis=0))
    return (1e3 * np.max(medians, axis=0)).tolist()
