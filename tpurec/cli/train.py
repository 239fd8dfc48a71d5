"""`tpurec train`."""

import enum
import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tpurec.cli.flags import Devices, Json, request_devices, track
from tpurec.planners.plans import Plan


class ModelName(enum.StrEnum):
    DLRM = "dlrm"
    DCN = "dcn"


def train(
    more_data: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE...", help="Click logs in Criteo's layout. Default: a generated one."),
    ] = None,
    model: Annotated[ModelName, Option(case_sensitive=False)] = ModelName.DLRM,
    epochs: Annotated[int, Option(min=1)] = 1,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this many steps.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Rows a step, over all devices.")] = 128,
    test: Annotated[Path | None, Option(metavar="FILE", help="Score on this file.")] = None,
    test_fraction: Annotated[
        float | None, Option(help="Score on this share of rows, the last ones. Default: 0.2.")
    ] = None,
    devices: Devices = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="Place tables by this plan.")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    as_json: Json = False,
) -> None:
    """Train a click model in one compiled step, and report AUC, log loss and normalized entropy."""
    files = [*(data or ()), *(more_data or ())]
    if more_data and len(data or ()) != 1:
        raise ValueError(f"Unexpected argument {more_data[0]}. Write: --data FILE [FILE ...].")
    if test is not None and test_fraction is not None:
        raise ValueError("Give --test or --test-fraction, not both.")
    request_devices(devices)
    loaded_plan = Plan.load(plan) if plan else None

    from tpurec.training.clicks import split_off_test
    from tpurec.training.criteo import read_criteo
    from tpurec.training.generated import generate_clicks

    log = read_criteo(files) if files else generate_clicks()
    if test is not None:
        train_rows, test_rows = log, read_criteo([test])
    else:
        train_rows, test_rows = split_off_test(log, 0.2 if test_fraction is None else test_fraction)

    # TorchRec sets off a notice there about its own use of torch.fx.
    logging.getLogger("torch.fx._symbolic_trace").addFilter(lambda r: r.levelno > logging.WARNING)
    from tpurec.embeddings.mesh import devices_present, use_devices
    from tpurec.training.job import JobSettings, train_and_score

    settings = JobSettings(model.value, epochs, max_steps, batch_size, seed, loaded_plan)
    with use_devices(devices or devices_present()):
        result = train_and_score(train_rows, test_rows, settings, track)
    typer.echo(json.dumps(result) if as_json else _format(result))


def _format(result: dict[str, Any]) -> str:
    lines = [
        f"Trained for {result['steps']:,} steps on {result['train_rows']:,} rows and "
        f"{result['devices']} device(s), at {result['samples_per_second']:,.0f} samples a second.",
        f"On {result['test_rows']:,} test rows:",
    ]
    names = {"auc": "AUC", "logloss": "log loss", "normalized_entropy": "normalized entropy"}
    for key, name in names.items():
        value = (
            "undefined, as all labels are alike" if result[key] is None else f"{result[key]:.4f}"
        )
        lines.append(f"  {name:<19}{value}")
    return "\n".join(lines)
