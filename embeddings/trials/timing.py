"""Random batches for a plan, and the time that its devices take over one."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpurec.embeddings.batches import IdBatch
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.mesh import sharded
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.verification import query_of
from tpurec.planners.plans import Plan
from tpurec.planners.tables import Table

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through so many items, under a description."""

_REPEATS = 9


def random_batch(tables: Sequence[Table], size: int, generator: np.random.Generator) -> IdBatch:
    """For `query_of(tables)`: uniform ids, in bags whose mean length is the pooling factor."""
    reads = [(table, factor) for table in tables for factor in table.pooling_factors]
    lengths = [generator.poisson(factor, size) for _, factor in reads]
    limits = np.repeat([table.num_embeddings for table, _ in reads], np.sum(lengths, axis=1))
    first_bags = size * np.arange(len(reads))
    spans = np.stack([first_bags, first_bags + size], axis=1)
    return IdBatch(generator.integers(limits), np.append(0, np.cumsum(lengths)), spans)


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
        result: Any = layout.lookup(store.arrays, packed).block_until_ready()
        store.update([(packed, result)], settings)
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds[1:])  # the first one compiles
