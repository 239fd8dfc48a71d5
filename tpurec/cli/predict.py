"""`tpurec predict`."""

from typing import Annotated

from typer import Argument, Option

from tpurec.cli.flags import (
    Devices,
    MoreData,
    Precision,
    data_files,
    on_all_hosts,
    request_devices,
    show,
    track,
)


def predict(
    directory: Annotated[str, Argument(metavar="DIR", help="The --out folder of tpurec train.")],
    data: Annotated[
        list[str], Option(metavar="FILE...", help="Files, folders, globs or URIs to predict for.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="OUT.csv")],
    more_data: MoreData = None,
    batch_size: Annotated[int, Option(min=1, help="Rows a step, over all devices.")] = 1024,
    devices: Devices = None,
    precision: Precision = None,
) -> None:
    """Write the click probability of each row, in order."""
    request_devices(devices)
    from tpurec.training.prediction import predict_files

    files, precision = data_files(data, more_data), precision and precision.lower()
    with on_all_hosts():
        rows = predict_files(directory, files, output, batch_size, devices, track, precision)
    show(f"Wrote {rows:,} probabilities to {output}.", err=True)
