"""The ways in which one table may be placed, and what each costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tpurec.planners.estimates import Problem
from tpurec.planners.sizing.stacks import StackKind, past_array_limit, row_limit, stack_kind
from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.placements import Placement, Shard, cut_columns
from tpurec.planners.spec.plans import DoesNotFitError
from tpurec.planners.spec.tables import Table, row_bytes
from tpurec.planners.spec.topologies import Topology

_NARROWEST_CUT = 32
_MOST_CUTS = 8
_LARGEST_REPLICA = 2**20
"""Bytes. A larger table is copied to every device only if a constraint demands it."""


@dataclass(frozen=True, eq=False)
class Option:
    """A table in `shards` column shards, each on one of the aligned groups of `owners` devices.

    Every device spends `source_seconds` on the table. Each shard costs each of its owners
    `owner_seconds`, and `shard_bytes` of its memory or its host's.
    """

    table: Table
    sharding: str
    kind: StackKind
    shards: int
    owners: int
    source_seconds: float
    owner_seconds: float
    shard_bytes: int
    most_rows: int  # on one device
    mean_seconds: float
    mean_bytes: float

    @property
    def on_host(self) -> bool:
        return self.kind.engine == "host"

    def place(self, first_devices: Sequence[int]) -> Placement:
        width = self.kind.shard_width
        return _placement(
            self.table, self.kind.engine, self.sharding, width, self.owners, first_devices
        )


Options = Sequence[Sequence[Option]]
"""Those of each table."""


def options_for(table: Table, constraint: Constraint, problem: Problem) -> list[Option]:
    """All that the engines can build. If there is none, the error says what stands in the way."""
    topology, options, obstacles, too_large = problem.topology, [], [], []
    for engine in constraint.engines:
        if obstacle := _engine_obstacle(engine, constraint, topology):
            obstacles.append(obstacle)
            continue
        for sharding, width, owners in _shapes(table, engine, constraint, topology):
            option = _option(table, engine, sharding, width, owners, problem)
            obstacle = sparsecore.obstacle(table, option.shards, topology.num_devices)
            if option.kind.on_sparsecore and obstacle:
                obstacles.append(f"SparseCore {obstacle}")
            elif option.most_rows > row_limit(option.kind, topology.num_devices):
                too_large.append(option)
            else:
                options.append(option)
    if options:
        return options
    if too_large:
        best = min(too_large, key=lambda option: option.most_rows * option.kind.width)
        limit = row_limit(best.kind, topology.num_devices)
        raise DoesNotFitError(past_array_limit(table, best.sharding, best.most_rows, limit))
    raise DoesNotFitError(
        f"Table {table.path!r} cannot be placed on {topology.name}: "
        f"{'; '.join(dict.fromkeys(obstacles))}. Allow row_wise, or another engine."
    )


def _engine_obstacle(engine: str, constraint: Constraint, topology: Topology) -> str | None:
    if engine == "host" and not topology.host_bytes and "tensorcore" in constraint.engines:
        return "the host has no memory apart from the devices' own"
    if engine != "sparsecore":
        return None
    if sparsecore.is_switched_off():
        return "TPUREC_SPARSECORE=0 rules SparseCore out"
    if not set(constraint.shardings) & set(sparsecore.SHARDINGS):
        return f"SparseCore takes {' and '.join(sparsecore.SHARDINGS)} only"
    asked_to_emulate = not topology.is_tpu and "tensorcore" not in constraint.engines
    return None if topology.sparsecores or asked_to_emulate else "there is no SparseCore to use"


def _shapes(
    table: Table, engine: str, constraint: Constraint, topology: Topology
) -> Iterator[tuple[str, int, int]]:
    """Each sharding with its column widths and its number of owners, leaving out duplicates."""
    count, whole = topology.num_devices, table.embedding_dim
    per_host = topology.devices_per_host if count % topology.devices_per_host == 0 else count
    owners = {"table_wise": 1, "row_wise": count, "table_row_wise": per_host}
    owners |= {"column_wise": 1, "grid_shard": per_host, "data_parallel": count}
    if engine == "sparsecore":
        owners = dict.fromkeys(sparsecore.SHARDINGS, count)
    seen: set[tuple[int, int]] = set()
    for sharding in (name for name in owners if name in constraint.shardings):
        if sharding == "data_parallel":
            is_worthwhile = count > 1 and engine != "host" and table.nbytes <= _LARGEST_REPLICA
            if is_worthwhile or not seen:
                yield sharding, whole, count
            continue
        widths = [whole]
        if sharding in ("column_wise", "grid_shard"):
            most = min(count // owners[sharding], whole // _NARROWEST_CUT, _MOST_CUTS)
            if most < 2 and seen and not constraint.column_width:
                continue
            widths = [-(-whole // cuts) for cuts in (2, 4, 8) if cuts <= max(2, most)]
            widths = [min(whole, constraint.column_width)] if constraint.column_width else widths
        for width in widths:
            if (width, owners[sharding]) not in seen:
                seen.add((width, owners[sharding]))
                yield sharding, width, owners[sharding]


def _placement(
    table: Table, engine: str, sharding: str, width: int, owners: int, first_devices: Sequence[int]
) -> Placement:
    cuts = zip(cut_columns(table.embedding_dim, width), first_devices, strict=True)
    shards = tuple(Shard(columns, range(first, first + owners)) for columns, first in cuts)
    return Placement(table, sharding, shards, engine)


def _option(
    table: Table, engine: str, sharding: str, width: int, owners: int, problem: Problem
) -> Option:
    count, shards = problem.topology.num_devices, -(-table.embedding_dim // width)
    draft = _placement(table, engine, sharding, width, owners, [0] * shards)
    kind, rows = stack_kind(draft), draft.rows_per_device(draft.shards[0])
    source, owner = (problem.shard_work(table, kind, owners) @ problem.prices).tolist()
    shard_bytes = rows * row_bytes(kind.width, kind.dtype, kind.optimizer)
    spread = shards * owners / count
    return Option(
        table,
        sharding,
        kind,
        shards,
        owners,
        shards * source,
        owner,
        shard_bytes,
        most_rows=rows * -(-shards // (count // owners)),
        mean_seconds=shards * source + spread * owner,
        mean_bytes=spread * shard_bytes,
    )
