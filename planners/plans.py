"""The plan, and its file."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tpurec.planners.placements import Placement, Shard
from tpurec.planners.report import format_plan
from tpurec.planners.tables import Table
from tpurec.planners.topologies import Topology

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DeviceMemory:
    hbm_bytes: int
    host_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    """Where each table lives, with the estimated memory of each device and time of a step."""

    topology: Topology
    tables: tuple[Placement, ...]
    devices: tuple[DeviceMemory, ...] = ()
    step_ms: float = 0.0

    def __post_init__(self) -> None:
        for path, count in Counter(p.table.path for p in self.tables).items():
            if count > 1:
                raise ValueError(f"Duplicate table name {path!r}; give each table its own.")
        for placement in self.tables:
            placement.check(self.topology.num_devices)

    def __str__(self) -> str:
        fullest = max((device.hbm_bytes for device in self.devices), default=0)
        return format_plan(self.topology, self.tables, fullest, self.step_ms)

    def placements_for(self, tables: Iterable[Table]) -> list[Placement]:
        """The placements of `tables`, which keep their own dtype and optimizer."""
        by_name = defaultdict(list)
        for placement in self.tables:
            by_name[placement.table.name].append(placement)
        return [_match(table, by_name) for table in tables]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "topology": asdict(self.topology),
            "tables": [_placement_to_dict(placement) for placement in self.tables],
            "devices": [asdict(device) for device in self.devices],
            "estimate": {"step_ms": self.step_ms},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            return cls._from_dict(json.loads(Path(path).read_bytes()))
        except KeyError as missing:
            raise ValueError(f"{path} is not a whole plan: it lacks the field {missing}.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is not a valid plan: {error}") from None

    @classmethod
    def _from_dict(cls, plan: dict[str, Any]) -> "Plan":
        if _whole(plan["format_version"], "format_version") != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {plan['format_version']!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade tpurec."
            )
        for field in ("num_devices", "hbm_bytes"):
            _whole(plan["topology"][field], field)
        return cls(
            Topology(**plan["topology"]),
            tuple(_placement_from_dict(entry) for entry in plan["tables"]),
            tuple(DeviceMemory(**device) for device in plan.get("devices", ())),
            plan.get("estimate", {}).get("step_ms", 0.0),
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
    return replace(named[0], table=table)


def _placement_to_dict(placement: Placement) -> dict[str, Any]:
    shards = [
        {name: [span.start, span.stop] for name, span in vars(shard).items()}
        for shard in placement.shards
    ]
    where = {"engine": placement.engine, "sharding": placement.sharding, "shards": shards}
    return asdict(placement.table) | where


def _placement_from_dict(entry: dict[str, Any]) -> Placement:
    table = {field.name: entry[field.name] for field in fields(Table) if field.name in entry}
    table["pooling_factors"] = tuple(entry.get("pooling_factors", [1.0]))
    shards = tuple(Shard(_range(s["columns"]), _range(s["devices"])) for s in entry["shards"])
    return Placement(Table(**table), entry["sharding"], shards, entry["engine"])


def _range(bounds: list[int]) -> range:
    if len(bounds) != 2:
        raise ValueError(f"a range is [start, stop], not {bounds}.")
    return range(*(_whole(bound, "a range's bound") for bound in bounds))


def _whole(value: object, name: str) -> int:
    if not isinstance(value, int):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return value
