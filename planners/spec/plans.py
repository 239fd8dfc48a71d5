"""The plan, and its file."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tpurec.planners.spec.bounded import read_limited
from tpurec.planners.spec.placements import Placement, Shard
from tpurec.planners.spec.report import format_plan
from tpurec.planners.spec.steps import StepEstimate, TowerEstimate, TowerMemory
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

FORMAT_VERSION = 1
MAX_PLAN_BYTES = 2**28
DEFAULT_BATCH_SIZE = 512

_ESTIMATE = ("step_ms", "lower_bound_ms", "calibrated", "batch_size")
_OPTIONAL = ("flops", "host_cores")
"""Fields of a topology that release 0.1 lacks."""


class DoesNotFitError(ValueError):
    """`overload` is about how many times more devices it would take."""

    def __init__(self, message: str, overload: float = 1.0) -> None:
        super().__init__(message)
        self.overload = overload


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


@dataclass(frozen=True)
class DeviceMemory:
    """One device's estimate. `table_bytes` is the part of `hbm_bytes` that holds real rows."""

    hbm_bytes: int
    host_bytes: int = 0
    table_bytes: int = 0
    step_ms: float = 0.0


@dataclass(frozen=True)
class Plan:
    """Where each table lives, with the estimated memory of each device and time of a step.

    `step_ms` is the tables' time, and no plan for them is estimated to be faster than
    `lower_bound_ms`. `whole_step` adds the host and the tower. `memory` breaks a device's estimate
    down, and `verified_bytes` is the compiler's figure for it.

    Example:
        >>> import torchrec, tpurec
        >>> made = tpurec.plan([torchrec.EmbeddingBagConfig(1000, 8, name="ads")], "v5e-4")
        >>> made.save("plan.json")
        >>> tpurec.Plan.load("plan.json").tables == made.tables
        True
    """

    topology: Topology
    tables: tuple[Placement, ...]
    devices: tuple[DeviceMemory, ...] = ()
    step_ms: float = 0.0
    exchange_dtype: str = "float32"
    batch_size: int = DEFAULT_BATCH_SIZE
    memory: Memory = field(default_factory=Memory)
    lower_bound_ms: float = 0.0
    calibrated: bool = False
    verified_bytes: int | None = None
    whole_step: StepEstimate | None = None

    def __post_init__(self) -> None:
        if self.exchange_dtype not in ("float32", "bfloat16"):
            raise ValueError(
                f"exchange_dtype is {self.exchange_dtype!r}; choose 'float32' or 'bfloat16'."
            )
        for path, count in Counter(p.table.path for p in self.tables).items():
            if count > 1:
                raise ValueError(f"Duplicate table name {path!r}; give each table its own.")
        for placement in self.tables:
            placement.check(self.topology.num_devices)

    def __str__(self) -> str:
        return format_plan(self)

    @property
    def hbm_bytes(self) -> int:
        """The estimate for the fullest device."""
        return max((device.hbm_bytes for device in self.devices), default=0)

    @property
    def plan(self) -> dict[str, dict[str, Placement]]:
        """The placements by collection and table, where TorchRec's `ShardingPlan` has them."""
        by_collection = defaultdict[str, dict[str, Placement]](dict)
        for placement in self.tables:
            by_collection[placement.table.collection][placement.table.name] = placement
        return dict(by_collection)

    def get_plan_for_module(self, module_path: str) -> dict[str, Placement] | None:
        return self.plan.get(module_path)

    def placements_for(self, tables: Iterable[Table]) -> list[Placement]:
        """The placements of `tables`, which keep their own dtype and optimizer."""
        placements = [replace(entry, table=table) for table, entry in self.entries_for(tables)]
        for placement in placements:
            placement.check(self.topology.num_devices)
        return placements

    def entries_for(self, tables: Iterable[Table]) -> list[tuple[Table, Placement]]:
        """Each table with its placement as it was planned."""
        by_name = defaultdict(list)
        for placement in self.tables:
            by_name[placement.table.name].append(placement)
        return [(table, _match(table, by_name)) for table in tables]

    def to_dict(self) -> dict[str, Any]:
        verified = {} if self.verified_bytes is None else {"hbm_bytes": self.verified_bytes}
        topology = asdict(self.topology).items()
        return {
            "format_version": FORMAT_VERSION,
            "topology": {name: own for name, own in topology if own or name not in _OPTIONAL},
            "tables": [_placement_to_dict(placement) for placement in self.tables],
            "devices": [asdict(device) for device in self.devices],
            "exchange_dtype": self.exchange_dtype,
            "estimate": {name: getattr(self, name) for name in _ESTIMATE}
            | {"memory": asdict(self.memory)}
            | (_step_to_dict(self.whole_step) if self.whole_step else {}),
        } | ({"verified": verified} if verified else {})

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        content = read_limited(Path(path), MAX_PLAN_BYTES)
        try:
            return cls._from_dict(json.loads(content))
        except KeyError as missing:
            raise ValueError(f"{path} is not a whole plan: it lacks the field {missing}.") from None
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid plan: {error}") from None

    @classmethod
    def _from_dict(cls, plan: dict[str, Any]) -> "Plan":
        if _whole(plan["format_version"], "format_version") != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {plan['format_version']!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade tpurec."
            )
        for name in ("num_devices", "hbm_bytes"):
            _whole(plan["topology"][name], name)
        estimate = plan.get("estimate", {})
        return cls(
            Topology(**plan["topology"]),
            tuple(_placement_from_dict(entry) for entry in plan["tables"]),
            tuple(DeviceMemory(**device) for device in plan.get("devices", ())),
            exchange_dtype=plan.get("exchange_dtype", "float32"),
            memory=Memory(**estimate.get("memory", {})),
            verified_bytes=plan.get("verified", {}).get("hbm_bytes"),
            whole_step=_step_from_dict(estimate) if "whole_step_ms" in estimate else None,
            **{name: estimate[name] for name in _ESTIMATE if name in estimate},
        )


def check_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(
            f"plan must come from tpurec.plan() or Plan.load(), but is a {type(plan).__name__}."
        )
    return plan


def _match(table: Table, by_name: dict[str, list[Placement]]) -> Placement:
    named = by_name.get(table.name, [])
    if len(named) > 1:
        named = [p for p in named if p.table.collection == table.collection]
    if len(named) != 1:
        planned = ", ".join(p.table.path for same in by_name.values() for p in same)
        raise ValueError(
            f"The plan has no entry for table {table.path!r}, only for: {planned[:300]}. "
            "Make one for this model with tpurec.plan(model)."
        )
    planned_shape, shape = ((t.num_embeddings, t.embedding_dim) for t in (named[0].table, table))
    if planned_shape != shape:
        raise ValueError(
            f"Table {table.path!r} has shape {shape}, but {planned_shape} in the plan. "
            "Make one for this model with tpurec.plan(model)."
        )
    return named[0]


def _placement_to_dict(placement: Placement) -> dict[str, Any]:
    shards = [
        {name: [span.start, span.stop] for name, span in vars(shard).items()}
        for shard in placement.shards
    ]
    where = {"engine": placement.engine, "sharding": placement.sharding, "shards": shards}
    table = asdict(placement.table)
    if table["num_poolings"] == 1:  # as in release 0.1, which has no such key
        del table["num_poolings"]
    return table | where | {"reason": placement.reason}


def _placement_from_dict(entry: dict[str, Any]) -> Placement:
    table = {own.name: entry[own.name] for own in fields(Table) if own.name in entry}
    table["pooling_factors"] = tuple(entry.get("pooling_factors", [1.0]))
    shards = tuple(Shard(_range(s["columns"]), _range(s["devices"])) for s in entry["shards"])
    return Placement(
        Table(**table), entry["sharding"], shards, entry["engine"], entry.get("reason", "")
    )


def _step_to_dict(step: StepEstimate) -> dict[str, Any]:
    figures = asdict(step)
    tower = figures.pop("tower")
    return figures | ({"tower_ms": tower.pop("ms"), "tower": tower} if tower else {})


def _step_from_dict(estimate: dict[str, Any]) -> StepEstimate:
    figures = {own.name: estimate[own.name] for own in fields(StepEstimate)[:-1]}
    if tower := estimate.get("tower"):
        memory = TowerMemory(**tower["memory"])
        tower = TowerEstimate(estimate["tower_ms"], **tower | {"memory": memory})
    return StepEstimate(**figures, tower=tower)


def _range(bounds: list[int]) -> range:
    if len(bounds) != 2:
        raise ValueError(f"a range is [start, stop], not {bounds}.")
    return range(*(_whole(bound, "a range's bound") for bound in bounds))


def _whole(value: object, name: str) -> int:
    if not isinstance(value, int):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return value
