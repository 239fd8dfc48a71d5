"""What the Open Inference Protocol's calls mean, whether they come over REST or gRPC."""

import asyncio
import contextlib
import importlib.metadata
import time
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from tpurec.serving.batching import Batcher, Model, Scores
from tpurec.serving.limits import Limits
from tpurec.serving.metrics import Counts, Metrics
from tpurec.serving.refusals import Refusal, as_refusal
from tpurec.serving.requests import BadRequest, Values

_HUNG_UP = 499  # as nginx logs it


class Version(NamedTuple):
    """A loaded model and its number."""

    number: str
    model: Model


class Service:
    """A named model behind a batcher. It is ready once `swap` has given it a version."""

    def __init__(self, name: str = "model", limits: Limits | None = None) -> None:
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise ValueError(f"The name {name!r} cannot be a part of a URL's path. Choose another.")
        self.name, self.limits = name, limits or Limits()
        self.is_draining = False
        self.metrics = Metrics(self._counts)
        self.batcher = Batcher(self.limits, self.metrics)
        self._version: Version | None = None

    def swap(self, model: Model, number: str = "1") -> None:
        """Any thread may call this. Requests in the queue keep the version that admitted them."""
        self._version = Version(number, model)

    @property
    def is_ready(self) -> bool:
        return self._version is not None and not self.is_draining

    def find(self, name: str, number: str = "") -> Version:
        if name != self.name:
            message = f"There is no model {name!r}. This server has {self.name!r}."
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        if (version := self._version) is None:
            message = f"The model {name!r} is still loading. Try again once it is ready."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
        if number and number != version.number:
            raise Refusal(
                HTTPStatus.NOT_FOUND,
                f"Version {number!r} of {name!r} is not served. Ask for version {version.number}, "
                "or for none.",
            )
        return version

    def describe_server(self) -> dict[str, Any]:
        version = importlib.metadata.version("tpurec")
        return {"name": "tpurec", "version": version, "extensions": ["binary_tensor_data"]}

    def describe_model(self, name: str, number: str) -> dict[str, Any]:
        number, model = self.find(name, number)
        inputs = [
            {"name": column, "datatype": datatype, "shape": [-1, length] if length else [-1]}
            for column, datatype, length in model.inputs
        ]
        outputs = [
            {"name": output, "datatype": datatype, "shape": [-1]}
            for output, datatype in model.datatypes.items()
        ]
        return {
            "name": name,
            "versions": [number],
            "platform": "tpurec",
            "inputs": inputs,
            "outputs": outputs,
        }

    async def infer(
        self, model: Model, columns: Mapping[str, Values], outputs: Sequence[str]
    ) -> Scores:
        """The scores of `outputs`, in that order, or all of them if it is empty."""
        for output in outputs:
            if output not in model.outputs:
                raise BadRequest(f"There is no output {output!r}. The model has {model.outputs}.")
        scores = await self.batcher.submit(model, model.admit(columns))
        return {output: scores[output] for output in outputs or model.outputs}

    @contextlib.contextmanager
    def counting(self, protocol: str) -> Iterator[None]:
        """Count an inference request by its outcome. Any error leaves as a `Refusal`."""
        start = time.perf_counter()
        try:
            yield
        except asyncio.CancelledError:
            self.metrics.count_request(protocol, _HUNG_UP)
            raise
        except Exception as error:
            refusal = as_refusal(error)
            self.metrics.count_request(protocol, refusal.status)
            # Its frames hold the request and the model, in a cycle that waits for the collector.
            error.__traceback__ = None
            raise refusal from None
        self.metrics.count_request(protocol, 200, time.perf_counter() - start)

    def _counts(self) -> Counts:
        version = self._version
        return {version.number: version.model.counts()} if version else {}


def unknown_parameter(key: str, owner: str) -> BadRequest:
    return BadRequest(f"{owner} has the parameter {key!r}, which is not supported. Leave it out.")
