"""The time that a plan's devices take over a random batch."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpurec.embeddings.batches import query_of
from tpurec.embeddings.diagnostics.reference import random_batch
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import sharded
from tpurec.embeddings.store import TableStore
from tpurec.planners.spec.plans import Plan

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through so many items, under a description."""

_REPEATS = 9


def step_milliseconds(plan: Plan) -> float:
    """The median time of a lookup and an update, with the ids on the devices already."""
    tables = [placement.table for placement in plan.tables]
    store = TableStore(tables, plan)
    for table in tables:
        store.fill(table.name, "weight", Fill())
    layout, batch = store.layout(), random_batch(tables, plan.batch_size, np.random.default_rng(0))
    packed = layout.router(query_of(tables)).pack(batch, exact=True)
    packed = replace(packed, buffers=jax.device_put(packed.buffers, sharded(layout.mesh)))
    settings = {t.name: Settings(active=1, lr=0.01, eps=1, width=t.embedding_dim) for t in tables}
    seconds = []
    for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        result: Any = layout.lookup(store.materialize(), packed).block_until_ready()
        store.update([(packed, result)], settings)
        seconds.append(time.perf_counter() - started)
    own = 1e3 * statistics.median(seconds[1:])  # the first one compiles
    return max(processes.gather("compare times", own))
