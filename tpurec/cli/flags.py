"""Flags that several commands share."""

import os
from collections.abc import Iterable
from typing import Annotated, Any

from rich import progress
from rich.console import Console
from typer import Option

MAX_CPU_DEVICES = 64

Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Devices = Annotated[
    int | None, Option(min=1, help="Use this many devices; on CPU, make a mesh of them.")
]


def request_devices(devices: int | None) -> None:
    """This must come before jax is imported."""
    if devices is not None:
        os.environ["JAX_NUM_CPU_DEVICES"] = str(min(devices, MAX_CPU_DEVICES))


def track(items: Iterable[Any], total: int, description: str) -> Iterable[Any]:
    return progress.track(items, description, total, console=Console(stderr=True))
