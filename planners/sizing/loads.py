"""The sizes that a stack's buffers are expected to reach, by the rules that size the real ones."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tpurec.planners.sizing import traffic
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.buffers import EXCHANGE_UNIT, capacity_for, round_up
from tpurec.planners.spec.tables import Table


class Load(NamedTuple):
    """Capacities for one device, or on SparseCore for one core in one pass.

    A source has `entries` in all and `bags` pooled rows, `feature_shards` for each sample.
    It sends each peer `ids`, or only the
    `distinct` ones, and gets back `sums`. What a sharding does not use is 0.
    """

    feature_shards: int
    bags: int
    entries: int = 0
    ids: int = 0
    distinct: int = 0
    sums: int = 0
    passes: int = 1


def result_rows(tables: Mapping[str, Table], samples: int) -> int:
    """Of a collection's result on one device."""
    if all(table.pooled for table in tables.values()):
        return max(1, math.ceil(samples * max(table.num_poolings for table in tables.values())))
    return max(1, math.ceil(sum(traffic.ids(table, samples) for table in tables.values())))


def expected_load(stack: Stack, tables: Mapping[str, Table], samples: int) -> Load:
    """`tables` are those of the stack's collection, and `samples` those of one device."""
    own = [tables[piece.table] for piece in stack.pieces]
    if own[0].pooled:
        feature_shards = sum(len(table.pooling_factors) for table in own)
    else:
        feature_shards = max(map(len, stack.pieces_by_table.values()))
    bags = -(-result_rows(tables, samples) // stack.cores) * feature_shards
    per_source = samples / stack.cores
    entries = sum(traffic.ids(table, per_source) for table in own)
    if stack.kind.on_sparsecore:
        return _on_sparsecore(stack, own, per_source, feature_shards, bags, entries)
    if stack.peers == 1:
        return Load(feature_shards, bags, _capacity(entries))

    by_owner = np.zeros((3, stack.num_devices))
    for piece, table in zip(stack.pieces, own, strict=True):
        owners = len(piece.devices)
        ids, sums = traffic.ids(table, samples), traffic.partial_sums(table, samples, owners)
        shares = np.array([[ids], [traffic.distinct_ids(table, samples)], [sums]])
        busy = min(owners, table.num_embeddings)
        by_owner[:, piece.devices.start : piece.devices.start + busy] += shares / busy
    ids, distinct, sums = map(_fullest, by_owner.max(axis=1))
    if distinct <= sums:
        return Load(feature_shards, bags, _capacity(entries), distinct=_capacity(distinct))
    hottest = max(_extra_for_hottest(table, samples, stack.num_devices) for table in own)
    sums = min(_capacity(sums), round_up(bags, EXCHANGE_UNIT))
    return Load(feature_shards, bags, ids=_capacity(ids + hottest), sums=sums)


def _on_sparsecore(
    stack: Stack,
    tables: list[Table],
    samples: float,
    feature_shards: int,
    bags: int,
    entries: float,
) -> Load:
    partitions = stack.num_devices * stack.cores
    limit = sparsecore.distinct_ids_limit(stack.kind.width, stack.num_devices, stack.cores)
    distinct = sum(traffic.distinct_ids(table, samples) for table in tables) / partitions
    passes = sparsecore.passes_for(_fullest(distinct), limit)
    hottest = max(_extra_for_hottest(table, samples, partitions) for table in tables)
    most_distinct = min(limit, _capacity(_fullest(distinct / passes)))
    return Load(
        feature_shards,
        bags,
        entries=_capacity(entries / passes + sparsecore.ALIGNMENT * (partitions / 2 + 1)),
        ids=max(most_distinct, _capacity(_fullest(entries / passes / partitions) + hottest)),
        distinct=most_distinct,
        passes=passes,
    )


def _extra_for_hottest(table: Table, samples: float, owners: int) -> float:
    return traffic.ids(table, samples) * (traffic.busiest_share(table, owners) - 1 / owners)


def _fullest(mean: float) -> float:
    """The largest of many counts that scatter by chance around `mean`."""
    return mean + 3 * math.sqrt(mean)


def _capacity(needed: float) -> int:
    return capacity_for(math.ceil(needed))
