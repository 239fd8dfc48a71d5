"""Puts the REST handler behind Ray Serve, with a replica to a host."""

import functools
import threading
import time
from typing import Any

from tpurec.compat.loggers import quiet_torchrec
from tpurec.serving.limits import Limits

try:
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import Response

    from tpurec.serving import rest
    from tpurec.serving.server import freeze_objects
    from tpurec.serving.service import Service
    from tpurec.serving.versions import Watcher
except ModuleNotFoundError as error:
    raise ImportError(f"Install tpurec with its [ray] and [serve] extras ({error}).") from None

_POLL_SECONDS = 1


def application(
    model: str,
    *,
    name: str = "model",
    replicas: int = 1,
    actor_options: dict[str, Any] | None = None,
    limits: Limits | None = None,
    **scoring: Any,
) -> serve.Application:
    """What `ray.serve.run` takes. For an example, see examples/ray_serving.py.

    Args:
        model: a run, its export or a folder of numbered versions, which every host reaches.
        name: the model's name in requests.
        replicas: each has a host to itself, with the whole model and a queue of its own.
        actor_options: Ray's `ray_actor_options`, such as `{"resources": {"TPU": 4}}`.
        limits: of each replica.
        scoring: the keywords of `tpurec.Scorer` or `tpurec.Recommender`.
    """
    limits = limits or Limits()
    deployment = serve.deployment(
        _Replica,
        name="tpurec",
        num_replicas=replicas,
        max_replicas_per_node=1,  # one process drives all of a host's chips
        ray_actor_options=actor_options or {},
        # A full queue and the batch ahead of it. Ray's default of 5 would keep batches tiny.
        max_ongoing_requests=2 * limits.max_queue,
        max_queued_requests=limits.max_queue,
        graceful_shutdown_timeout_s=limits.drain_seconds,
        max_constructor_retry_count=3,  # a model that is damaged stays so
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(str(model), name, limits, scoring)


class _Replica:
    """A service in a Ray actor. Ray sends it no request before its first version is compiled."""

    def __init__(self, model: str, name: str, limits: Limits, scoring: dict[str, Any]) -> None:
        quiet_torchrec()
        from tpurec.serving.models import load_model

        freeze_objects()
        self._service = Service(name, limits)
        self._watcher = Watcher(self._service, model, functools.partial(load_model, **scoring))
        self._watcher.load_first()
        self._polling = threading.Thread(None, self._poll, "tpurec-versions", daemon=True)
        self._polling.start()

    def _poll(self) -> None:
        while self._watcher.has_versions:
            time.sleep(_POLL_SECONDS)
            self._watcher.poll()

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._watcher.has_versions and not self._polling.is_alive():
            raise RuntimeError("The replica no longer looks for new versions.")

    async def __call__(self, request: Request) -> Response:
        service = self._service
        if (body := await _read(request, service.limits.max_body_bytes)) is None:
            answer = rest.refuse(rest.body_too_large(service.limits.max_body_bytes))
            service.metrics.count_request("rest", answer.status)
        else:
            path = request.scope["raw_path"].decode("latin-1")
            path = path.removeprefix(request.scope["root_path"])  # the route's prefix
            answer = await rest.handle(service, request.method, path, request.headers, body)
        return Response(answer.body, answer.status, answer.headers)


async def _read(request: Request, room: int) -> bytes | None:
    """The body, or None as soon as it is known to be too large."""
    if int(request.headers.get("content-length", 0)) > room:
        return None
    chunks = []
    async for chunk in request.stream():
        if (room := room - len(chunk)) < 0:
            return None
        chunks.append(chunk)
    return b"".join(chunks)
