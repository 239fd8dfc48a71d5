"""The host's part of a step, what bounds a step, and the page that shows it."""

import json
from dataclasses import replace

import pytest

from tpurec.planners.estimates import make_problem
from tpurec.planners.estimates.costs import Work
from tpurec.planners.files.page import render_page
from tpurec.planners.search import Constraint, search
from tpurec.planners.spec.report import step_parts
from tpurec.planners.spec.steps import Amount, TowerCost
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import slice_topology

TABLE = Table("t", 10**7, 128, (100.0,))
NONE = Amount()
TOWER = TowerCost(1, 0, 0, 0, (NONE,), NONE, 1, NONE, NONE, 0, NONE, NONE, False)


def planned(topology="v5p-32", batch_size=65_536, table=TABLE, engine="sparsecore", **tower):
    topology = slice_topology(topology) if isinstance(topology, str) else topology
    only = {"t": Constraint(engines=(engine,))}
    return search([table], topology, only, batch_size, tower=replace(TOWER, **tower))


@pytest.mark.parametrize(
    ("options", "part", "advice"),
    [
        ({}, "host", "more hosts"),
        ({"batch_size": 16}, "host", "larger batch"),
        ({"topology": "v5p-2048", "needs_whole_batch": True}, "host", "whole batch"),
        ({"flops": Amount(by_sample=1e10)}, "tower", "More devices"),
        ({"flops": Amount(by_sample=1e10), "passes": 6}, "tower", "medium"),
        ({"gradient_bytes": 10**10}, "exchange", "all-reduce"),
        ({"wire_bytes": Amount(gathered=1e6)}, "exchange", "jagged"),
        ({"engine": "host"}, "tables", "host RAM"),
    ],
)
def test_what_bounds_the_step_is_named_with_a_way_out(options, part, advice):
    plan = planned(**options)
    step, parts = plan.whole_step, step_parts(plan)
    assert (step.bound_by, max(parts, key=parts.get)) == (part, part)
    assert advice in step.advice and step.advice in str(plan)
    assert step.whole_step_ms == pytest.approx(max(step.host_ms, plan.step_ms + step.tower.ms))
    assert step.samples_per_second * step.whole_step_ms == pytest.approx(1e3 * plan.batch_size)


def test_the_host_s_time_follows_its_cores_and_its_share_of_the_batch():
    one_core = replace(slice_topology("v5p-32"), host_cores=1)
    few, usual, more = (planned(own).whole_step.host_ms for own in (one_core, "v5p-32", "v5p-64"))
    assert few > 4 * usual > 4 * more


def test_sparsecore_s_passes_cost_time():
    one, several = (planned("v6e-4", size) for size in (1024, 16_384))
    assert one.whole_step.passes == 1 < several.whole_step.passes
    assert several.step_ms > several.lower_bound_ms * 1.05 > one.step_ms
    assert f"{several.whole_step.passes} passes" in str(several)


def test_the_page_shows_the_parts_and_draws_equal_devices_once():
    page = render_page(planned("v5p-16", flops=Amount(by_sample=1e9)))
    assert all(f"</span>{name} " in page for name in ("tables", "exchange", "tower", "host"))
    assert (page.count('class="time"'), page.count(">0-7<")) == (1, 1)


def test_a_calibration_of_format_1_gives_the_prices_that_it_gave(tmp_path, monkeypatch):
    factors = dict.fromkeys(Work._fields[:8], 2.0)
    saved = {"format_version": 1, "factors": {"v5p": factors}}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    monkeypatch.setenv("TPUREC_CALIBRATION", str(tmp_path / "old.json"))
    topology = slice_topology("v5p-8")
    bandwidths = 1 / topology.memory_bandwidth, 1 / topology.exchange_bandwidth
    released = [20e-6, 10e-6, 15e-9, *bandwidths, 1e-9, 50e-9, 1 / 16e9]
    assert make_problem(topology, 8).prices[:8] / released == pytest.approx([2] * 8)
