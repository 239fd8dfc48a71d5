"""What a set of placements costs in memory and time."""

from collections.abc import Mapping, Sequence

import numpy as np

from tpurec.planners.buffers import buffer_bytes, capacity_for, samples_per_device
from tpurec.planners.placements import Placement
from tpurec.planners.stacks import Stack, build_stacks
from tpurec.planners.tables import Table, row_bytes
from tpurec.planners.topologies import Topology


def estimate(
    placements: Sequence[Placement], topology: Topology, batch_size: int
) -> tuple[int, float]:
    """The bytes on each device, and the milliseconds that the busiest spends moving rows.

    The time counts one read for the lookup and a read and a write for the update, at full
    bandwidth. It leaves out the exchange and the dense tower.
    """
    samples = samples_per_device(batch_size, topology.num_devices)
    tables = {(p.table.collection, p.table.name): p.table for p in placements}
    memory, traffic = 0, np.zeros(topology.num_devices)
    for stack in build_stacks(placements, topology.num_devices):
        kind = stack.kind
        ids, reads = _ids_per_sample(stack, tables)
        capacity = capacity_for(int(ids.max() * samples))
        memory += stack.bytes_per_device
        memory += buffer_bytes(capacity, samples * reads, kind.width, stack.peers)
        traffic += 3 * batch_size * ids * row_bytes(kind.width, kind.dtype, kind.optimizer)
    return memory, float(traffic.max()) / topology.memory_bandwidth * 1e3


def _ids_per_sample(
    stack: Stack, tables: Mapping[tuple[str, str], Table]
) -> tuple[np.ndarray, int]:
    """The ids that one sample brings to each device, and the pooled rows that it gets back."""
    ids, reads = np.zeros(stack.num_devices), 0
    for piece in stack.pieces:
        factors = tables[stack.kind.collection, piece.table].pooling_factors
        owners = stack.owners(piece)
        ids[piece.devices.start : piece.devices.stop] += sum(factors) / owners
        reads += len(factors)
    return ids, reads
