"""`tpurec serve`."""

import functools
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tpurec.cli.flags import MAX_COUNT, Devices, Precision, request_devices
from tpurec.compat.loggers import quiet_torchrec
from tpurec.serving.limits import MAX_HISTORIES, MAX_IDS, MAX_ROWS, Limits
from tpurec.training.settings import check_precision

if TYPE_CHECKING:
    from tpurec.serving.batching import Model

POLL_SECONDS = 1.0

_EXTRA = {"aiohttp", "google", "grpc", "msgspec", "prometheus_client", "uvloop"}


def _limit(text: str, least: float = 1, most: float = MAX_COUNT - 1, **more: Any) -> Any:
    return Option(min=least, max=most, help=text, rich_help_panel="Limits", **more)


def serve(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run, its export, or a folder of numbered versions.")
    ],
    name: Annotated[str, Option(help="The model's name in requests.")] = "model",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="For REST. 0 takes a free one.")] = 8000,
    grpc_port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8001,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Import the code of a model of your own.")
    ] = False,
    devices: Devices = None,
    precision: Precision = None,
    poll_seconds: Annotated[
        float | None,
        Option(min=0.01, max=86400, show_default="1", help="Between looks for a new version."),
    ] = None,
    max_rows: Annotated[
        int | None,
        _limit(
            "Rows in a request, and in a batch. A history is one row.",
            show_default=f"{MAX_ROWS}, or {MAX_HISTORIES} histories",
        ),
    ] = None,
    max_ids: Annotated[
        int, _limit("Sparse values or events in a request, and in a batch.")
    ] = MAX_IDS,
    max_body_bytes: Annotated[int, _limit("Of a request, decompressed.")] = Limits.max_body_bytes,
    max_queue: Annotated[int, _limit("Requests that may wait.")] = Limits.max_queue,
    max_queue_rows: Annotated[int, _limit("Rows that may wait.")] = Limits.max_queue_rows,
    max_wait_ms: Annotated[
        float, _limit("For other requests to join a batch.", 0, 60_000)
    ] = Limits.max_wait_ms,
    drain_seconds: Annotated[
        float, _limit("To finish requests after SIGTERM.", 0, 86400)
    ] = Limits.drain_seconds,
) -> None:
    """Serve a trained model with the Open Inference Protocol, over REST and gRPC."""
    check_precision(precision := precision and precision.lower())
    request_devices(devices)
    try:
        from tpurec.serving import server
        from tpurec.serving.service import Service
        from tpurec.serving.versions import Watcher
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise ImportError(
            f"tpurec serve needs {error.name}. Install the extra: pip install 'tpurec[serve]'."
        ) from None

    # Before the first model only, since an object that is frozen in a cycle is never freed.
    freeze_imports = functools.cache(server.freeze_objects)

    def load(path: str) -> "Model":
        quiet_torchrec()
        from tpurec.embeddings.runtime.mesh import use_devices_of_each
        from tpurec.serving.models import load_model

        freeze_imports()
        with use_devices_of_each(devices):
            sizes = {"max_ids": max_ids} | ({"max_rows": max_rows} if max_rows else {})
            return load_model(path, trust_code=trust_code, precision=precision, **sizes)

    limits = Limits(max_body_bytes, max_queue, max_queue_rows, max_wait_ms, drain_seconds)
    service = Service(name, limits)
    watcher = Watcher(service, model, load, poll_seconds or POLL_SECONDS)
    if poll_seconds and not watcher.has_versions:
        raise ValueError(f"--poll-seconds is for a folder of versions, and {model} is one model.")
    server.run(service, host, port, grpc_port, watcher)
