"""The memory model: what one device holds while it looks up and updates its tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tpurec.planners.sizing.loads import Load, expected_load, result_rows
from tpurec.planners.sizing.stacks import Stack, build_stacks
from tpurec.planners.spec.buffers import LANES, round_up
from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.plans import Memory
from tpurec.planners.spec.tables import DTYPE_BYTES, OPTIMIZER_STATE, Slot, Table
from tpurec.planners.spec.topologies import Topology

Collections = dict[str, dict[str, Table]]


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
    placements: Sequence[Placement],
    stacks: Sequence[tuple[Stack, Load]],
    topology: Topology,
    samples: int,
    reserved_bytes: int,
) -> tuple[Memory, int]:
    """A device's memory, and the bytes of the tables that its host holds for it."""
    weights = state = host_bytes = 0
    for stack, _ in stacks:
        weight, *rest = (_array_bytes(stack, slot, topology) for slot in stack.slots)
        if stack.kind.engine == "host":
            host_bytes += weight + sum(rest)
        if stack.kind.engine != "host" or not topology.host_bytes:
            weights, state = weights + weight, state + sum(rest)
    collections = by_collection(placements).values()
    results = sum(_result_bytes(own, samples, topology) for own in collections)
    buffers = 2 * results + sum(id_bytes(*own) for own in stacks)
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


def id_bytes(stack: Stack, load: Load) -> int:
    if stack.kind.on_sparsecore:
        return 4 * load.passes * stack.cores * (3 * load.entries + stack.num_devices * stack.cores)
    return 4 * (2 * load.entries + stack.peers * (2 * load.ids + load.distinct + load.sums))


_CORE_MEMORY = {"v5p": 25_000, "v6e": 21_600, "tpu7x": 25_000}
"""In ids of a partition. A distinct one takes the room of three more."""

_PARTS = 8
"""A partition with more ids than fit a core's memory is cut into this many parts."""

_CALLS_AT_ONCE = 3
"""A call's scratch is set up while the one before runs, and the heap has gaps besides."""


def temporary_bytes(stacks: Sequence[tuple[Stack, Load]], topology: Topology) -> int:
    calls, others = [], []
    for stack, load in stacks:
        if stack.kind.on_sparsecore:
            calls += [_call_bytes(stack, load, topology, is_update) for is_update in (False, True)]
        else:
            others.append(_main_core_bytes(stack, load, topology))
    # A lookup in several passes keeps their running sum as well.
    results = sum((0.7 + (load.passes > 1)) * _pooled_bytes(stack, load) for stack, load in stacks)
    return int(max([sum(sorted(calls)[-_CALLS_AT_ONCE:]), *others]) + results)


def _pooled_bytes(stack: Stack, load: Load) -> int:
    return 4 * stack.cores * load.bags * stack.kind.width


def _call_bytes(stack: Stack, load: Load, topology: Topology, is_update: bool) -> float:
    kind, rows = stack.kind, load.distinct
    if load.ids + 3 * load.distinct > _CORE_MEMORY.get(topology.generation, _CORE_MEMORY["v6e"]):
        rows = min(load.ids, _PARTS * load.distinct)
    if is_update:
        extents = list(OPTIMIZER_STATE[kind.optimizer].values())
        copies = 3 + 2 * extents.count("element") + (kind.optimizer == "lamb")
        words = copies * kind.width + 4.3 + 2 * extents.count("row")
    else:
        words = 2 * kind.width + 2.3
    per_core = rows * stack.num_devices * stack.cores * words + (0 if is_update else load.entries)
    return 4 * stack.cores * per_core


def _main_core_bytes(stack: Stack, load: Load, topology: Topology) -> float:
    """The larger of the exchange and the update. On a TPU a row in flight fills whole vectors."""
    kind = stack.kind
    vector = 4 * round_up(kind.width, LANES if topology.is_tpu else 1)
    exchanged = stack.peers * (load.distinct or load.sums)
    at_owner = stack.peers * (load.distinct or load.ids) or load.entries
    if kind.replicated and stack.rows_per_device <= stack.num_devices * load.bags:
        exchanged, at_owner = stack.rows_per_device, stack.rows_per_device
    elif kind.replicated:
        exchanged, at_owner = stack.num_devices * load.bags, stack.num_devices * load.entries
    exchange = 4 * exchanged + (2 * load.entries + load.bags) * (stack.num_devices > 1)
    has_native_kernel = topology.generation == "cpu" and kind.engine != "host"
    copies = 3.2 + sum(not kind.is_per_row(slot) for slot in stack.slots)
    return vector * max(exchange, 0 if has_native_kernel else copies * at_owner)
