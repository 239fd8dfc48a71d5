"""Where one table lives."""

from dataclasses import dataclass, field

from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.tables import Table

SHARDINGS = (
    "table_wise",
    "row_wise",
    "table_row_wise",
    "column_wise",
    "grid_shard",
    "data_parallel",
)
ENGINES = ("sparsecore", "tensorcore", "host")


@dataclass(frozen=True)
class Shard:
    """A range of columns whose rows are spread round-robin over a range of devices."""

    columns: range
    devices: range


@dataclass(frozen=True)
class Placement:
    """Where one table lives: its sharding type, its shards and the engine that holds them."""

    table: Table
    sharding: str
    shards: tuple[Shard, ...]
    engine: str = "tensorcore"
    reason: str = field(default="", compare=False)  # the planner's, for the user

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"

    @property
    def shard_width(self) -> int:
        """The stored width of every shard; a narrower last one is padded with zeros."""
        return len(self.shards[0].columns)

    def rows_per_device(self, shard: Shard) -> int:
        rows = self.table.num_embeddings
        return rows if self.replicated else -(-rows // len(shard.devices))

    def check(self, num_devices: int) -> None:
        """Refuse a placement that cannot be built on this many devices."""
        if problem := self._problem(range(num_devices)):
            raise ValueError(f"The plan for table {self.table.path!r} {problem}.")

    def _problem(self, mesh: range) -> str | None:
        if self.engine not in ENGINES:
            return f"names engine {self.engine!r}; this release has {', '.join(ENGINES)}"
        if self.sharding not in SHARDINGS:
            return f"names sharding {self.sharding!r}; choose one of {', '.join(SHARDINGS)}"
        if not self.shards or not self.shard_width:
            return "has no columns; give it at least one shard"
        cuts = cut_columns(self.table.embedding_dim, self.shard_width)
        if [shard.columns for shard in self.shards] != cuts:
            ranges = ", ".join(f"[{cut.start}, {cut.stop}]" for cut in cuts)
            return f"must cut its columns in order, all but the last equally wide: {ranges}"
        if len(cuts) > 1 and self.sharding not in ("column_wise", "grid_shard"):
            return f"has {len(cuts)} shards, but {self.sharding} takes one"
        for devices in (shard.devices for shard in self.shards):
            named = f"names devices [{devices.start}, {devices.stop}]"
            if not 0 <= devices.start < devices.stop <= len(mesh):
                return f"{named}, which is no range within the topology's [0, {len(mesh)}]"
            if self.sharding in ("table_wise", "column_wise") and len(devices) != 1:
                return f"{named}, but a {self.sharding} shard has one device"
            if self.sharding in ("row_wise", "data_parallel") and devices != mesh:
                return f"{named}, but {self.sharding} takes all of [0, {len(mesh)}]"
        if self.engine != "sparsecore":
            return None
        if self.sharding not in sparsecore.SHARDINGS or any(s.devices != mesh for s in self.shards):
            return (
                "puts it on SparseCore, whose shards span all devices: make it row_wise, or "
                f"grid_shard with every shard on [0, {len(mesh)}]"
            )
        reason = sparsecore.obstacle(self.table, len(self.shards), len(mesh))
        return reason and f"puts it on SparseCore, which {reason}; use the tensorcore engine"


def cut_columns(embedding_dim: int, width: int) -> list[range]:
    starts = range(0, embedding_dim, width)
    return [range(start, min(start + width, embedding_dim)) for start in starts]
