"""A plan as one self-contained web page."""

from dataclasses import asdict
from importlib import resources

import jinja2

from tpurec.planners.spec import report
from tpurec.planners.spec.placements import ENGINES
from tpurec.planners.spec.plans import Plan

_MOST_BARS = 64


def render_page(plan: Plan) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"bytes": report.format_bytes, "devices": report.format_devices}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    few = plan.topology.num_devices <= _MOST_BARS // 4
    singly = [(range(n, n + 1), device) for n, device in enumerate(plan.devices)]
    return environment.from_string(template).render(
        plan=plan,
        summary=report.summary(plan),
        memory={name.replace("_", " "): size for name, size in asdict(plan.memory).items() if size},
        groups=singly if few else report.device_groups(plan, _MOST_BARS),
        placements=sorted(plan.tables, key=lambda placement: -placement.table.nbytes),
        engines=ENGINES,
    )
