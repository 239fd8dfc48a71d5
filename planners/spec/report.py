"""Plans as text."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.steps import TowerMemory, device_parts
from tpurec.planners.spec.tables import Table

if TYPE_CHECKING:
    from tpurec.planners.spec.plans import DeviceMemory, Memory, Plan

COLUMNS = ("table", "rows", "width", "size", "engine", "sharding", "devices")

_MOST_EXPLAINED = 12
_MOST_BARS = 16
_BAR_LENGTH = 20


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def largest_tables(tables: Sequence[Table]) -> list[int]:
    """The indices of the few that matter most for memory, the largest first."""
    order = sorted(range(len(tables)), key=lambda index: -tables[index].nbytes)[:_MOST_EXPLAINED]
    return [index for index in order if tables[index].nbytes * 100 >= tables[order[0]].nbytes]


def table_cells(placement: Placement) -> tuple[str, ...]:
    table = placement.table
    return (
        printable(table.path),
        f"{table.num_embeddings:,}",
        str(table.embedding_dim),
        format_bytes(table.nbytes),
        placement.engine,
        placement.sharding,
        ", ".join(format_devices(shard.devices) for shard in placement.shards),
    )


def printable(text: str) -> str:
    """A name with control characters would otherwise steer the terminal."""
    return text if text.isprintable() else repr(text)


def format_devices(devices: range) -> str:
    return str(devices.start) if len(devices) == 1 else f"{devices.start}-{devices[-1]}"


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def looks_of(device: "DeviceMemory") -> tuple[str, str]:
    return format_bytes(device.table_bytes), format_ms(device.step_ms)


def device_groups(plan: "Plan", most: int) -> list[tuple[range, "DeviceMemory"]]:
    """Runs of devices that look alike, or at most `most` equal runs; each with its slowest one."""
    devices = plan.devices
    lengths = [len(list(run)) for _, run in itertools.groupby(devices, looks_of)]
    if len(lengths) > most:
        size = -(-len(devices) // most)
        lengths = [min(size, len(devices) - start) for start in range(0, len(devices), size)]
    runs = (range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)]))
    return [(run, max(devices[run.start : run.stop], key=lambda own: own.step_ms)) for run in runs]


def summary(plan: "Plan") -> list[str]:
    topology = plan.topology
    lines = [
        f"{printable(topology.name)}, {topology.num_devices} device(s). Estimated: "
        f"{format_bytes(plan.hbm_bytes)} of {format_bytes(topology.hbm_bytes)} on each, "
        f"{format_ms(plan.step_ms)} ms a step in the tables."
    ]
    if plan.memory.total:
        lines.append(f"At a batch of {plan.batch_size:,}: {_listed(plan.memory)}.")
    if tower := plan.whole_step and plan.whole_step.tower:
        lines.append(
            f"Reserved for the tower, from an example of {tower.example_samples:,} sample(s): "
            f"{_listed(tower.memory)}."
        )
    if host_bytes := max((device.host_bytes for device in plan.devices), default=0):
        lines.append(f"In host RAM: {format_bytes(host_bytes)} for each device.")
    if plan.lower_bound_ms:
        source = "calibrated on devices of this kind" if plan.calibrated else "not calibrated"
        passes_ms = plan.whole_step.passes_ms if plan.whole_step else 0
        gap = max(0, (plan.step_ms - passes_ms) / plan.lower_bound_ms - 1)
        lines.append(
            f"The tables' time{', without passes,' * bool(passes_ms)} is {gap:.1%} above a lower "
            f"bound for any plan. It is an estimate, {source}."
        )
    if plan.verified_bytes:
        lines.append(
            f"Compiled: the compiler needs {format_bytes(plan.verified_bytes)} on each device; the "
            f"estimate is off by {plan.hbm_bytes / plan.verified_bytes - 1:+.1%}."
        )
    return lines + _step_summary(plan)


def _listed(memory: "Memory | TowerMemory") -> str:
    sizes = asdict(memory).items()
    return ", ".join(f"{name.replace('_', ' ')} {format_bytes(n)}" for name, n in sizes if n)


def step_parts(plan: "Plan") -> dict[str, float]:
    """The milliseconds of each, with the host last."""
    if (step := plan.whole_step) is None:
        return {}
    return device_parts(plan.step_ms, step.exchange_ms, step.tower) | {"host": step.host_ms}


def format_ms(milliseconds: float) -> str:
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:,.0f}"


def _step_summary(plan: "Plan") -> list[str]:
    if (step := plan.whole_step) is None:
        return []
    parts = ", ".join(f"{name} {format_ms(ms)}" for name, ms in step_parts(plan).items())
    lines = [
        f"A step{'' if step.tower else ' without its tower'} takes "
        f"{format_ms(step.whole_step_ms)} ms, for {step.samples_per_second:,.0f} samples a second: "
        f"{parts}{'' if plan.topology.shares_host_cores else ' meanwhile'}."
    ]
    if step.tower and plan.batch_size % plan.topology.num_devices:
        lines.append(
            "The devices cannot share this batch evenly, so the tower may take far more than is "
            "counted. Make the batch a multiple of their number."
        )
    if step.passes > 1:
        lines.append(
            f"SparseCore splits a batch into up to {step.passes} passes, which add "
            f"{format_ms(step.passes_ms)} ms."
        )
    return [*lines, f"It is bound by the {printable(step.bound_by)}. {printable(step.advice)}"]


def format_plan(plan: "Plan") -> str:
    sections = [format_columns([COLUMNS, *map(table_cells, plan.tables)])]
    large = (plan.tables[n] for n in largest_tables([own.table for own in plan.tables]))
    if why := [(printable(own.table.path), printable(own.reason)) for own in large if own.reason]:
        sections.append(format_columns([("table", "why"), *why]))
    if plan.step_ms and plan.devices:
        sections.append(_device_bars(plan))
    return "\n\n".join([*sections, "\n".join(summary(plan))])


def _device_bars(plan: "Plan") -> str:
    def bar(full: float, shaded: float = 0) -> str:
        cells = "#" * round(_BAR_LENGTH * full)
        return cells.ljust(round(_BAR_LENGTH * shaded), "+").ljust(_BAR_LENGTH, ".")

    rows = [("devices", "memory: # rows, + rest", "", "estimated time", "")]
    for devices, own in device_groups(plan, _MOST_BARS):
        memory = bar(*(size / plan.topology.hbm_bytes for size in (own.table_bytes, own.hbm_bytes)))
        time = bar(own.step_ms / plan.step_ms), f"{format_ms(own.step_ms)} ms"
        rows.append((format_devices(devices), memory, format_bytes(own.hbm_bytes), *time))
    return format_columns(rows)
