"""`tpurec selftest` and `tpurec calibrate`, which run on the devices present."""

import json
from dataclasses import asdict

import typer

from tpurec.cli.flags import Devices, Json, on_all_hosts, request_devices, show, track
from tpurec.planners.estimates.calibration import save_factors
from tpurec.planners.spec.report import format_columns


def selftest(devices: Devices = None, as_json: Json = False) -> None:
    """Check every engine against the reference and time it. Paste the report into a bug."""
    request_devices(devices)
    from tpurec.embeddings.diagnostics.selftest import environment, run_checks
    from tpurec.embeddings.runtime.mesh import use_devices_of_each

    with on_all_hosts(), use_devices_of_each(devices):
        about, results = environment(), run_checks(track)
    passed = all(result.status != "FAILED" for result in results)
    if as_json:
        checks = list(map(asdict, results))
        show(json.dumps({"passed": passed, "environment": about, "checks": checks}))
    else:
        rows = [("engine", "kernels", "check", "result", "largest error", "ms a step", "")]
        for result in results:
            error = "" if result.error is None else f"{result.error:.1e}"
            time = "" if result.step_ms is None else f"{result.step_ms:.3g}"
            what = result.engine, result.kernels, result.check
            rows.append((*what, result.status, error, time, result.note))
        verdict = "No check failed." if passed else "Some checks FAILED. Please report them."
        if switches := " ".join(dict.fromkeys(filter(None, (result.switch for result in results)))):
            verdict += f" Until they are fixed, train with {switches}."
        show("\n\n".join([format_columns(list(about.items())), format_columns(rows), verdict]))
    if not passed:
        raise typer.Exit(1)


def calibrate(devices: Devices = None, as_json: Json = False) -> None:
    """Fit the planner's time model to the devices present, and save the fit for later plans."""
    request_devices(devices)
    from tpurec.embeddings.diagnostics.calibrate import fit_time_model
    from tpurec.embeddings.runtime.mesh import use_devices_of_each
    from tpurec.step.planning.timing import time_steps

    with on_all_hosts(), use_devices_of_each(devices):
        fit = fit_time_model(track, time_steps)
    path = save_factors(fit.generation, fit.factors)
    if as_json:
        show(json.dumps(asdict(fit) | {"path": str(path)}))
        return
    rows = [(name, f"{factor:.3g}") for name, factor in fit.factors.items()]
    show(format_columns([("work", "times the assumed price"), *rows]))
    show(
        f"\nOn the {fit.plans} whole steps that were timed, the median error fell from "
        f"{fit.error_before:.0%} to {fit.error_after:.0%}.\nPlans for {fit.generation} devices "
        f"now use {path}; delete it to undo that."
    )
