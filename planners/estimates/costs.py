"""The time model: counts of work, each with a price in seconds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tpurec.planners.sizing import traffic
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack, StackKind
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table, row_bytes
from tpurec.planners.spec.topologies import Topology

Factors = Mapping[str, float]
"""What a calibration multiplies each price by."""

# Published measurements on TPUs, which the manual lists. The shares are of the published peaks.
MEMORY_SHARE, NETWORK_SHARE, ARITHMETIC_SHARE = 0.85, 0.9, 0.86
_ROW_SECONDS, _SPARSECORE_ROW_SECONDS, _EXCHANGE_SECONDS = 4e-9, 1.3e-9, 12.5e-6


class Work(NamedTuple):
    """What one device does for its tables in one step.

    A row or an id is counted each time that it is handled. `split_row_bytes` are the gradients
    for an optimizer that sums across column shards, which passes over them once more.
    `source_bytes` are what XLA gathers and sums on the device that sent the ids.
    """

    stacks: float = 0
    exchanges: float = 0
    rows: float = 0
    memory_bytes: float = 0
    wire_bytes: float = 0
    sparsecore_ids: float = 0
    host_rows: float = 0
    host_bytes: float = 0
    split_row_bytes: float = 0
    source_bytes: float = 0


class TowerWork(NamedTuple):
    """What one device does for the tower in one step."""

    kernels: float = 0
    flops: float = 0
    elements: float = 0
    tower_bytes: float = 0
    all_reduce_bytes: float = 0
    gathered_bytes: float = 0


class HostWork(NamedTuple):
    """What one host does before one step. Ids are sorted for SparseCore, or else bucketized."""

    steps: float = 0
    packed_stacks: float = 0
    checked_ids: float = 0
    bucketized_ids: float = 0
    sorted_ids: float = 0
    upload_bytes: float = 0
    network_bytes: float = 0


PRICED = (*Work._fields, *TowerWork._fields, *HostWork._fields)


def prices(topology: Topology, factors: Factors | None = None) -> np.ndarray:
    """Seconds for each unit of `Work`."""
    is_tpu, cores = topology.is_tpu, topology.sparsecores
    assumed = Work(
        stacks=20e-6 if is_tpu else 100e-6,
        exchanges=_EXCHANGE_SECONDS if is_tpu else 50e-6,
        rows=_ROW_SECONDS if is_tpu else 5e-9,
        memory_bytes=_byte_seconds(topology),
        wire_bytes=_wire_seconds(topology),
        sparsecore_ids=_SPARSECORE_ROW_SECONDS / cores if cores else 100e-9,
        host_rows=50e-9,
        host_bytes=1 / 16e9,
        split_row_bytes=_byte_seconds(topology) if is_tpu else 2e-10,
        source_bytes=_byte_seconds(topology),
    )
    return _corrected(assumed, factors)


def tower_prices(topology: Topology, factors: Factors | None = None) -> np.ndarray:
    is_tpu = topology.is_tpu
    assumed = TowerWork(
        kernels=2e-6,
        flops=1 / (topology.peak_flops * ARITHMETIC_SHARE),
        elements=(50 if is_tpu else 10) / topology.peak_flops,
        tower_bytes=_byte_seconds(topology),
        all_reduce_bytes=_wire_seconds(topology),
        gathered_bytes=_wire_seconds(topology),
    )
    return _corrected(assumed, factors)


def host_prices(topology: Topology, factors: Factors | None = None) -> np.ndarray:
    """The cores' prices are rounded from measurements on Intel Xeon cores (Emerald Rapids)."""
    assumed = HostWork(
        steps=2e-3,
        packed_stacks=0.2e-3,
        checked_ids=1e-9,
        bucketized_ids=15e-9,
        sorted_ids=35e-9,
        upload_bytes=1 / 16e9,
        network_bytes=1 / 5e9,
    )
    return _corrected(assumed, factors)


def _byte_seconds(topology: Topology) -> float:
    return 1 / (topology.memory_bandwidth * (MEMORY_SHARE if topology.is_tpu else 1))


def _wire_seconds(topology: Topology) -> float:
    return 1 / (topology.exchange_bandwidth * (NETWORK_SHARE if topology.is_tpu else 1))


def _corrected(assumed: Work | TowerWork | HostWork, factors: Factors | None) -> np.ndarray:
    return np.array(assumed) * [(factors or {}).get(name, 1) for name in assumed._fields]


def passes_work(stack: Stack, load: Load) -> Work:
    """Each further pass of SparseCore is a call of its own, and adds its result to a running sum.

    They follow from a whole stack, so the search counts them only in the plans that it ends with.
    """
    more, result_bytes = load.passes - 1, 4 * stack.cores * load.bags * stack.kind.width
    calls = np.array(stack_work(stack.kind, stack.num_devices))
    return Work(*more * (calls + Work(memory_bytes=4 * result_bytes)))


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
            source = source._replace(rows=ids, source_bytes=ids * vector)
            return source, at_owner(ids, rows, touched, 2 * rows * vector * remote)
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
        memory_bytes=result_bytes,
        source_bytes=2 * (handled + returned) * vector,
        wire_bytes=rows_bytes + id_bytes * remote,
    )
    owner = at_owner(received, received, touched / owners, rows_bytes * sources)
    return source, owner._replace(rows=owner.rows + twins, split_row_bytes=twins / 2 * vector)
