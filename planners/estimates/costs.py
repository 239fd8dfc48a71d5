"""The time model: counts of work, each with a price in seconds. It leaves out the dense tower."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tpurec.planners.sizing import traffic
from tpurec.planners.sizing.stacks import StackKind
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table, row_bytes
from tpurec.planners.spec.topologies import Topology


class Work(NamedTuple):
    """What one device does in one step. A row or an id is counted each time that it is handled."""

    stacks: float = 0
    exchanges: float = 0
    rows: float = 0
    memory_bytes: float = 0
    wire_bytes: float = 0
    sparsecore_ids: float = 0
    host_rows: float = 0
    host_bytes: float = 0


def prices(topology: Topology, factors: Mapping[str, float] | None = None) -> np.ndarray:
    """Seconds for each unit of `Work`. `factors` come from a calibration.

    The bandwidths are published. The other figures are assumptions about the order of magnitude.
    """
    assumed = Work(
        stacks=20e-6 if topology.is_tpu else 100e-6,
        exchanges=10e-6 if topology.is_tpu else 50e-6,
        rows=15e-9 if topology.is_tpu else 5e-9,
        memory_bytes=1 / topology.memory_bandwidth,
        wire_bytes=1 / topology.exchange_bandwidth,
        sparsecore_ids=4e-9 / topology.sparsecores if topology.sparsecores else 100e-9,
        host_rows=50e-9,
        host_bytes=1 / 16e9,
    )
    return np.array(assumed) * [(factors or {}).get(name, 1) for name in Work._fields]


def stack_work(kind: StackKind, num_devices: int) -> Work:
    """What a stack costs every device, whatever is in it."""
    exchanges = (1 if kind.replicated else 3) + 2 * kind.sums_across_shards
    return Work(stacks=3 if kind.engine == "host" else 1, exchanges=exchanges * (num_devices > 1))


def shard_work(
    table: Table, kind: StackKind, owners: int, num_devices: int, samples: int, wire_itemsize: int
) -> tuple[Work, Work]:
    """What one shard costs every device as a source, and what it costs each of its owners."""
    ids, distinct = traffic.ids(table, samples), traffic.distinct_ids(table, samples)
    bags, touched = traffic.bags(table, samples), traffic.distinct_ids(table, samples * num_devices)
    vector, remote = 4 * kind.width, 1 - 1 / num_devices
    state_bytes = row_bytes(kind.width, kind.dtype, kind.optimizer)
    slots = 1 + len(OPTIMIZER_STATE[kind.optimizer])

    def at_owner(pooled: float, summed: float, updated: float, wire_bytes: float) -> Work:
        """It pools some entries, sums the gradients of some, and reads and writes some rows."""
        on_host = kind.engine == "host"
        return Work(
            rows=pooled + summed + 2 * slots * updated,
            memory_bytes=(pooled + summed) * vector + 2 * updated * state_bytes,
            wire_bytes=wire_bytes,
            # Shapes are static, so as many rows return to the host as there are entries.
            host_rows=on_host * (pooled + 2 * slots * summed),
            host_bytes=on_host * (pooled * vector + 2 * summed * state_bytes),
        )

    result_bytes = 2 * bags * vector
    if kind.on_sparsecore:
        return Work(memory_bytes=result_bytes + 2 * ids * vector), Work(
            sparsecore_ids=2 * (ids + distinct) + 2 * slots * touched / num_devices,
            memory_bytes=4 * distinct * vector + 2 * touched / num_devices * state_bytes,
            wire_bytes=2 * distinct * (vector + 4) * remote,
        )
    source = Work(memory_bytes=result_bytes)
    if num_devices == 1:
        return source, at_owner(ids, ids, touched, 0)
    if kind.replicated:
        if (rows := table.num_embeddings) <= num_devices * bags:
            return source, at_owner(ids, ids + rows, touched, 2 * rows * vector * remote)
        gathered = (num_devices - 1) * (bags * vector + 8 * ids)
        return source, at_owner(ids, num_devices * ids, touched, gathered)

    sums, sources = traffic.partial_sums(table, samples, owners), num_devices / owners
    if distinct <= sums:
        handled, returned, id_bytes, received = ids, distinct, 4 * distinct, distinct * sources
    else:
        handled, returned, id_bytes = sums, sums, 8 * ids
        received = ids * num_devices * traffic.busiest_share(table, owners)
    rows_bytes = returned * kind.width * wire_itemsize * remote
    twins = 2 * received * kind.sums_across_shards
    source = Work(
        rows=2 * handled + twins * owners / num_devices,
        memory_bytes=result_bytes + 2 * (handled + returned) * vector,
        wire_bytes=rows_bytes + id_bytes * remote,
    )
    owner = at_owner(received, received, touched / owners, rows_bytes * sources)
    return source, owner._replace(rows=owner.rows + twins)
