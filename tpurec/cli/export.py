"""`tpurec export`."""

import contextlib
import os
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from tpurec.cli.flags import Devices, on_all_hosts, request_devices, show
from tpurec.compat.loggers import quiet_torchrec
from tpurec.planners.spec.plans import DoesNotFitError

BAG_SIZE = 32
MAX_IDS = 2**24
"""The most ids that one input of a LiteRT file may have."""


class Format(StrEnum):
    """The kind of file that is exported."""

    safetensors = "safetensors"
    litert = "litert"


class Quantize(StrEnum):
    """The type that tables can be quantised to."""

    int8 = "int8"


def export(
    directory: Annotated[str, Argument(metavar="DIR", help="The --out folder of tpurec train.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="A folder, or for LiteRT a .tflite file.")
    ],
    file_format: Annotated[
        Format | None,
        Option("--format", case_sensitive=False, show_default="by OUT's suffix, or safetensors"),
    ] = None,
    quantize: Annotated[
        Quantize | None, Option(case_sensitive=False, help="Quantise the tables, row by row.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, show_default="1", help="LiteRT: the rows of each call.")
    ] = None,
    bag_size: Annotated[
        int | None,
        Option(min=1, show_default=str(BAG_SIZE), help="LiteRT: room for a list column's ids."),
    ] = None,
    devices: Devices = None,
) -> None:
    """Write a trained model as safetensors for TorchRec, or as a LiteRT file.

    A next-item model also gets its item vectors as a FAISS index, and their ids. A semantic
    one becomes a Hugging Face folder for vLLM or SGLang.
    """
    is_litert = file_format == Format.litert or (not file_format and output.endswith(".tflite"))
    if not is_litert and (batch_size or bag_size):
        raise ValueError("--batch-size and --bag-size are for --format litert. Leave them out.")
    batch_size, bag_size = batch_size or 1, bag_size or BAG_SIZE
    if batch_size * bag_size > MAX_IDS:
        raise ValueError(f"--batch-size times --bag-size may be at most {MAX_IDS:,}.")
    request_devices(devices)
    # It needs no chip, and on a pod's chips it would wait for all the other hosts.
    if "cpu" in (os.environ.get("JAX_PLATFORMS") or "cpu").split(","):  # TPU images set "tpu,cpu"
        os.environ["JAX_PLATFORMS"] = "cpu"
    quiet_torchrec()
    from tpurec.embeddings.runtime.mesh import use_devices_of_each
    from tpurec.export import runs

    with on_all_hosts(), use_devices_of_each(devices), _pointing_to_the_chips():
        if is_litert:
            inputs = runs.export_litert(
                directory, output, quantize, overwrite, batch_size, bag_size
            )
            shapes = ", ".join(f"{name} {shape}" for name, shape in inputs.items())
            show(f"Wrote {output}, and ran it as a check. Its inputs: {shapes}.", err=True)
        else:
            runs.export_safetensors(directory, output, quantize, overwrite)
            show(f"Wrote {output}.", err=True)


@contextlib.contextmanager
def _pointing_to_the_chips() -> Iterator[None]:
    """The planner's own advice, to change the tables, is of no use for a trained model."""
    try:
        yield
    except DoesNotFitError as error:
        if os.environ["JAX_PLATFORMS"] != "cpu":
            raise
        raise DoesNotFitError(
            "The model does not fit in this host's memory. Export on a larger host, or on the "
            "chips: set JAX_PLATFORMS=tpu, and on a pod start this command on every host."
        ) from error
