"""`tpurec selftest` and `tpurec calibrate`."""

import json
import random
from dataclasses import replace

import pytest
from twins import table
from typer.testing import CliRunner

import tpurec
from tpurec.cli.main import app
from tpurec.embeddings.diagnostics import calibrate, selftest
from tpurec.embeddings.lookup.inline import InlineLookup
from tpurec.embeddings.lookup.router import Router
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.embeddings.storage.host import HostStorage
from tpurec.planners.estimates import costs, estimated_plan, make_problem
from tpurec.planners.estimates.whole_step import with_whole_step
from tpurec.planners.spec.steps import Amount, TowerCost

pytestmark = pytest.mark.usefixtures("quick_xla")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")  # restored after --devices has changed it
    monkeypatch.setenv("TPUREC_CALIBRATION", str(tmp_path / "calibration.json"))


@pytest.mark.slow
def test_selftest_reports_a_broken_engine_and_passes_the_others(monkeypatch):
    monkeypatch.setattr(selftest, "_CHECKS", selftest._CHECKS[:1])
    monkeypatch.setattr("tpurec.embeddings.diagnostics.timing._REPEATS", 1)
    monkeypatch.setattr(HostStorage, "put", lambda self, array, rows, values: array)
    result = CliRunner().invoke(app, ["selftest", "--devices", "1", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert [own["engine"] for own in report["checks"] if own["status"] == "FAILED"] == ["host"]
    passed = {own["kernels"] for own in report["checks"] if own["status"] == "ok" and own["error"]}
    ragged = "xla, ragged exchange emulated"
    assert passed == {"emulated", "numba", "numba, eager", "pallas, interpreted", "xla", ragged}


@pytest.mark.parametrize("broken", [None, "look_up", "update"])
def test_selftest_checks_eager_steps_on_cpu(monkeypatch, broken):
    subjects = selftest._subjects
    monkeypatch.setattr(
        selftest, "_subjects", lambda topology: [s for s in subjects(topology) if s.is_inline]
    )
    monkeypatch.setattr(Router, "pack", None)
    if broken:
        idle = {"look_up": lambda *arguments: arguments[-1].fill(0), "update": lambda *_: None}
        monkeypatch.setattr(InlineLookup, broken, idle[broken])
    statuses = [own.status for own in selftest.run_checks(lambda items, *_: items)]
    assert statuses == ["FAILED" if broken else "ok"] * 3


def test_the_fit_finds_the_prices_that_made_the_times():
    topology, generator = topology_of(make_mesh()), random.Random(0)
    plans = [calibrate._trial_plan(topology, number, generator) for number in range(24)]
    true = {"stacks": 4, "rows": 0.3, "wire_bytes": 2.5, "flops": 3, "bucketized_ids": 0.5}
    timings = []
    for plan in plans:
        none, flops = Amount(), Amount(by_sample=generator.choice([0, 1e6]))
        tower = TowerCost(1, 0, 0, 0, (none,), flops, 1, none, none, 0, none, none, False)
        problem = make_problem(topology, plan.batch_size)
        problem = replace(problem, prices=costs.prices(topology, true), factors=true)
        step = with_whole_step(estimated_plan(plan.tables, problem), tower, problem).whole_step
        packing_ms = step.host_ms - 1e3 * costs.host_prices(topology)[0]
        timings.append(calibrate.Timing(plan, tower, packing_ms, step.whole_step_ms))
    fit = calibrate.fit(timings)
    assert fit.error_after < 0.02 < 0.1 < fit.error_before
    for name in ("flops", "bucketized_ids"):
        assert fit.factors[name] == pytest.approx(true[name], rel=0.2)


def test_later_plans_use_the_calibration(monkeypatch, tmp_path):
    monkeypatch.setattr(calibrate, "NUM_PLANS", 1)
    before = tpurec.plan([table()])
    assert CliRunner().invoke(app, ["calibrate", "--devices", "2"]).exit_code == 0
    after = tpurec.plan([table()])
    assert (before.calibrated, after.calibrated) == (False, True)
    assert before.step_ms != after.step_ms
    assert not tpurec.plan([table()], "v5p-8").calibrated
    (tmp_path / "calibration.json").write_text("{")
    with pytest.raises(ValueError, match=r"calibration\.json.*Delete it"):
        tpurec.plan([table()])
