"""The memory model: what one device holds while it looks up and updates its tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

from tpurec.planners.buffers import LANES, round_up
from tpurec.planners.loads import Load, expected_load, result_rows
from tpurec.planners.placements import Placement
from tpurec.planners.stacks import Stack, build_stacks
from tpurec.planners.tables import DTYPE_BYTES, Slot, Table
from tpurec.planners.temporaries import temporary_bytes
from tpurec.planners.topologies import Topology

Collections = dict[str, dict[str, Table]]


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. Every device allocates the same, since a stack's shards are equal.

    `weights` and `optimizer_state` include padding. `buffers` hold ids, results and their
    gradients; `scratch` is the temporaries of the exchange, the kernels and SparseCore.
    """

    weights: int = 0
    optimizer_state: int = 0
    buffers: int = 0
    scratch: int = 0
    reserved: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


def by_collection(placements: Sequence[Placement]) -> Collections:
    collections: Collections = defaultdict(dict)
    for placement in placements:
        collections[placement.table.collection][placement.table.name] = placement.table
    return collections


def loaded_stacks(
    placements: Sequence[Placement], topology: Topology, samples: int
) -> Iterator[tuple[Stack, Load]]:
    collections = by_collection(placements)
    for stack in build_stacks(placements, topology.num_devices, topology.sparsecores):
        yield stack, expected_load(stack, collections[stack.kind.collection], samples)


def estimate_memory(
    placements: Sequence[Placement], topology: Topology, samples: int, reserved_bytes: int
) -> tuple[Memory, int]:
    """A device's memory, and the bytes of the tables that its host holds for it."""
    stacks = list(loaded_stacks(placements, topology, samples))
    weights = state = host_bytes = 0
    for stack, _ in stacks:
        weight, *rest = (_array_bytes(stack, slot, topology) for slot in stack.slots)
        if stack.kind.engine == "host":
            host_bytes += weight + sum(rest)
        if stack.kind.engine != "host" or not topology.host_bytes:
            weights, state = weights + weight, state + sum(rest)
    collections = by_collection(placements).values()
    results = sum(_result_bytes(own, samples, topology) for own in collections)
    buffers = 2 * results + sum(_id_bytes(*own) for own in stacks)
    scratch = temporary_bytes(stacks, topology)
    return Memory(weights, state, buffers, scratch, reserved_bytes), host_bytes


def _array_bytes(stack: Stack, slot: Slot, topology: Topology) -> int:
    kind = stack.kind
    if topology.is_tpu and kind.engine != "host":
        return 4 * round_up(round_up(stack.rows_per_device, LANES) * kind.words(slot), 8 * LANES)
    width = 1 if kind.is_per_row(slot) else kind.width
    return stack.rows_per_device * width * DTYPE_BYTES[kind.dtype_of(slot)]


def _result_bytes(tables: dict[str, Table], samples: int, topology: Topology) -> int:
    widths = [len(t.pooling_factors) * t.embedding_dim for t in tables.values() if t.pooled]
    width = sum(widths) or max(table.embedding_dim for table in tables.values())
    return 4 * result_rows(tables, samples) * round_up(width, LANES if topology.is_tpu else 1)


def _id_bytes(stack: Stack, load: Load) -> int:
    if stack.kind.on_sparsecore:
        return 4 * load.passes * stack.cores * (3 * load.entries + stack.num_devices * stack.cores)
    return 4 * (2 * load.entries + stack.peers * (2 * load.ids + load.distinct + load.sums))
