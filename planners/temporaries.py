"""The temporaries of a step. The factors are read off the TPU compiler's own programs.

Stacks take their turns, so only the largest counts, with the results of all.
"""

from collections.abc import Sequence

from tpurec.planners.buffers import LANES, round_up
from tpurec.planners.loads import Load
from tpurec.planners.stacks import Stack
from tpurec.planners.tables import OPTIMIZER_STATE
from tpurec.planners.topologies import Topology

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
    results = sum((0.7 + (load.passes > 1)) * _result_bytes(stack, load) for stack, load in stacks)
    return int(max([sum(sorted(calls)[-_CALLS_AT_ONCE:]), *others]) + results)


def _result_bytes(stack: Stack, load: Load) -> int:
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
    has_native_kernel = topology.generation == "cpu" and not kind.sums_across_shards
    copies = 3.2 + sum(not kind.is_per_row(slot) for slot in stack.slots)
    return vector * max(
        exchange, 0 if has_native_kernel and kind.engine != "host" else copies * at_owner
    )
