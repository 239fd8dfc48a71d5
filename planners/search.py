"""A balanced placement: the largest table first, each on the emptiest devices of its stack."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpurec.planners.estimates import estimate
from tpurec.planners.placements import SHARDINGS, Placement, Shard, cut_columns
from tpurec.planners.plans import DeviceMemory, Plan
from tpurec.planners.report import format_bytes
from tpurec.planners.stacks import MAX_ARRAY_BYTES, StackKind, stack_kind
from tpurec.planners.tables import Table
from tpurec.planners.topologies import Topology

DEFAULT_BATCH_SIZE = 512

_PREFERRED_WHEN_LARGE = (
    "row_wise",
    "grid_shard",
    "table_row_wise",
    "column_wise",
    "table_wise",
    "data_parallel",
)
_PREFERRED_WHEN_SMALL = ("table_wise", *_PREFERRED_WHEN_LARGE)


@dataclass(frozen=True)
class Constraint:
    """The shardings that a table may take, and the width of its column shards."""

    shardings: tuple[str, ...] = SHARDINGS
    column_width: int | None = None


def search(
    tables: Sequence[Table],
    topology: Topology,
    constraints: Mapping[str, Constraint] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    reserved_bytes: int = 0,
) -> Plan:
    """Place `tables`. `constraints` are keyed by `Table.path`."""
    if batch_size < 1 or reserved_bytes < 0:
        raise ValueError(
            f"batch_size must be at least 1 and reserved_bytes at least 0, not {batch_size} and "
            f"{reserved_bytes}."
        )
    stackable_bytes: Counter[tuple[object, ...]] = Counter()
    for table in tables:
        stackable_bytes[_stackable(table)] += table.nbytes

    used: dict[StackKind, np.ndarray] = defaultdict(lambda: np.zeros(topology.num_devices, int))
    placed = {}
    for table in sorted(tables, key=lambda table: -table.nbytes):
        constraint = (constraints or {}).get(table.path, Constraint())
        # Every device allocates the fullest one's rows, so only small tables stay whole.
        share = min(stackable_bytes[_stackable(table)] / topology.num_devices, MAX_ARRAY_BYTES)
        is_small = topology.num_devices == 1 or table.nbytes <= share / 16
        preferred = _PREFERRED_WHEN_SMALL if is_small else _PREFERRED_WHEN_LARGE
        sharding = min(constraint.shardings, key=preferred.index)
        placed[table] = _place(table, sharding, constraint.column_width, topology, used)

    placements = tuple(placed[table] for table in tables)
    memory, step_ms = estimate(placements, topology, batch_size)
    _check_fits(placements, memory + reserved_bytes, topology)
    devices = (DeviceMemory(memory + reserved_bytes),) * topology.num_devices
    return Plan(topology, placements, devices, step_ms)


def _stackable(table: Table) -> tuple[object, ...]:
    return table.collection, table.embedding_dim, table.dtype, table.optimizer


def _place(
    table: Table,
    sharding: str,
    column_width: int | None,
    topology: Topology,
    used: dict[StackKind, np.ndarray],
) -> Placement:
    groups = _device_groups(sharding, topology)
    width = table.embedding_dim
    if sharding in ("column_wise", "grid_shard"):
        width = column_width or -(-width // max(2, min(len(groups), width // 32)))
    cuts = cut_columns(table.embedding_dim, width)

    draft = Placement(table, sharding, tuple(Shard(columns, groups[0]) for columns in cuts))
    rows = used[stack_kind(draft)]
    shards = []
    for columns in cuts:
        devices = groups[np.maximum.reduceat(rows, [group.start for group in groups]).argmin()]
        shards.append(Shard(columns, devices))
        rows[devices.start : devices.stop] += draft.rows_per_device(shards[-1])
    return Placement(table, sharding, tuple(shards))


def _device_groups(sharding: str, topology: Topology) -> list[range]:
    """The ranges of devices over which one shard of this kind may be dealt."""
    count = topology.num_devices
    if sharding in ("table_wise", "column_wise"):
        size = 1
    elif sharding in ("table_row_wise", "grid_shard"):
        size = topology.devices_per_host
    else:
        size = count
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _check_fits(placements: Sequence[Placement], needed: int, topology: Topology) -> None:
    if needed <= topology.hbm_bytes:
        return
    message = (
        f"The plan needs {format_bytes(needed)} on each device, but a device of {topology.name} "
        f"has {format_bytes(topology.hbm_bytes)}."
    )
    if placements:
        largest = max(placements, key=lambda placement: placement.table.nbytes)
        message += (
            f" The largest table is {largest.table.path!r}: {format_bytes(largest.table.nbytes)} "
            f"with its optimizer state, placed {largest.sharding}."
        )
    raise ValueError(
        f"{message} Allow row_wise, use more devices, or choose smaller tables, float16 or "
        "row-wise Adagrad."
    )
