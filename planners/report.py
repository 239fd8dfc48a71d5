"""Plans as text."""

from collections.abc import Sequence

from tpurec.planners.placements import Placement
from tpurec.planners.topologies import Topology


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_plan(
    topology: Topology, placements: Sequence[Placement], fullest: int, step_ms: float
) -> str:
    rows = [("table", "rows", "width", "size", "engine", "sharding", "devices")]
    for placement in placements:
        table = placement.table
        rows.append(
            (
                table.path,
                f"{table.num_embeddings:,}",
                str(table.embedding_dim),
                format_bytes(table.nbytes),
                placement.engine,
                placement.sharding,
                ", ".join(_format_devices(shard.devices) for shard in placement.shards),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    summary = (
        f"{topology.name}, {topology.num_devices} device(s). Estimated: {format_bytes(fullest)} of "
        f"{format_bytes(topology.hbm_bytes)} on each, {step_ms:.3g} ms a step in the tables."
    )
    return "\n".join([*lines, summary])


def _format_devices(devices: range) -> str:
    return str(devices.start) if len(devices) == 1 else f"{devices.start}-{devices[-1]}"
