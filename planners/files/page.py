"""A plan as one self-contained web page."""

from dataclasses import asdict
from importlib import resources

import jinja2

from tpurec.planners.spec import report
from tpurec.planners.spec.placements import ENGINES
from tpurec.planners.spec.plans import DeviceMemory, Plan

_MOST_BARS = 64


def render_page(plan: Plan) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"bytes": report.format_bytes, "devices": report.format_devices}
    environment.filters["ms"] = report.format_ms
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    memory = asdict(plan.memory)
    if tower := plan.whole_step and plan.whole_step.tower:
        memory["reserved"] -= tower.memory.total
        memory["tower"] = tower.memory.total - tower.memory.activations
        memory["activations"] = tower.memory.activations
    return environment.from_string(template).render(
        plan=plan,
        summary=report.summary(plan),
        memory={name.replace("_", " "): size for name, size in memory.items() if size},
        parts=report.step_parts(plan),
        groups=_equal_devices(plan),
        placements=sorted(plan.tables, key=lambda placement: -placement.table.nbytes),
        engines=ENGINES,
    )


def _equal_devices(plan: Plan) -> list[tuple[list[range], DeviceMemory]]:
    """Those that look alike, neighbours or not, with one of them."""
    groups: dict[object, tuple[list[range], DeviceMemory]] = {}
    for run, own in report.device_groups(plan, _MOST_BARS):
        groups.setdefault(report.looks_of(own), ([], own))[0].append(run)
    return list(groups.values())
