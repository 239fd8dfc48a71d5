"""`tpurec predict`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tpurec.cli.flags import Devices, MoreData, data_files, request_devices, track


def predict(
    directory: Annotated[Path, Argument(metavar="DIR", help="The --out folder of tpurec train.")],
    data: Annotated[
        list[str], Option(metavar="FILE...", help="Files, folders, globs or URIs to predict for.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.csv")],
    more_data: MoreData = None,
    batch_size: Annotated[int, Option(min=1, help="Rows a step, over all devices.")] = 1024,
    devices: Devices = None,
) -> None:
    """Write the click probability of each row, in order."""
    request_devices(devices)
    from tpurec.training.prediction import predict_files

    rows = predict_files(directory, data_files(data, more_data), output, batch_size, devices, track)
    typer.echo(f"Wrote {rows:,} probabilities to {output}.", err=True)
