"""Times a whole compiled step of a plan's tables under a made-up tower, for `tpurec calibrate`."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from tpurec.embeddings.diagnostics.calibrate import Timing
from tpurec.embeddings.diagnostics.reference import random_batch
from tpurec.embeddings.runtime import processes
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.planners.spec.plans import Plan
from tpurec.step.call.prepared import PreparedBatch
from tpurec.step.compiled import compile
from tpurec.step.planning import platform_for
from tpurec.step.planning.examples import Example

_OPTIMIZERS = {"sgd": torch.optim.SGD, "rowwise_adagrad": RowWiseAdagrad}
_WARM_UP, _LEAST_REPEATS = 3, 7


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


def time_step(plan: Plan, widths: Sequence[int], for_seconds: float = 0.5) -> Timing:
    """`plan` has one feature for each table, and one optimizer. All processes call this."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = _Ranker(plan, widths)
    tables, size = [own.table for own in plan.tables], plan.batch_size // processes.count()
    ids = random_batch(tables, size, np.random.default_rng(processes.rank()))
    values, lengths = torch.from_numpy(ids.ids), torch.from_numpy(np.diff(ids.offsets))
    features = KeyedJaggedTensor([own.name for own in tables], values, lengths=lengths)
    step = compile(model, torch.optim.SGD(model.layers.parameters(), 0.01))
    whole_ms = median_milliseconds(lambda: step(features), for_seconds)
    example = Example(model, features)

    def pack() -> None:
        batch = PreparedBatch(example.tower, example.tower.prelude.host([features]))
        jax.block_until_ready([own.buffers for own in batch.packed()])

    tower = example.table_list(platform_for(plan.topology), "sgd").tower
    assert tower
    return Timing(plan, tower, median_milliseconds(pack, 0), whole_ms)


def median_milliseconds(run: Callable[[], object], for_seconds: float = 0.5) -> float:
    """That of the slowest process."""

    def timed(repeats: int) -> float:
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - started)
        return max(processes.gather("compare times", statistics.median(seconds)))

    first = timed(_WARM_UP)
    return 1e3 * timed(max(_LEAST_REPEATS, int(for_seconds / first)))
