"""The Open Inference Protocol over HTTP, with Triton's binary tensors. It needs no web server."""

import json
import re
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import prometheus_client

from tpurec.serving import tensors
from tpurec.serving.batching import Scores
from tpurec.serving.refusals import Refusal, as_refusal
from tpurec.serving.requests import BadRequest, Extent, TooLarge, Values
from tpurec.serving.service import Service, unknown_parameter

_JSON_LENGTH = "inference-header-content-length"
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready)?/?")


class Response(NamedTuple):
    """An HTTP response."""

    status: int
    body: bytes
    headers: dict[str, str]


class _Input(msgspec.Struct, gc=False):
    """A tensor of a request. A binary one has a size among its parameters, and no `data`."""

    name: str
    datatype: str
    shape: list[int]
    data: list | None = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct, gc=False):
    """An output that a request asks for."""

    name: str
    parameters: dict[str, Any] | None = None


class _Inference(msgspec.Struct, gc=False):
    """The JSON of an inference request."""

    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Inference).decode


async def handle(
    service: Service, method: str, path: str, headers: Mapping[str, str], body: bytes
) -> Response:
    """Answer any request, a bad one included.

    Args:
        path: as it was sent, still percent-encoded, without the query.
        headers: found by their names in lower case.
        body: as it was sent, still compressed.
    """
    try:
        found = _MODEL_PATH.fullmatch(path)
        name, number, action = map(unquote, found.groups("")) if found else ("", "", "")
        methods = ("POST",) if action == "/infer" else ("GET", "HEAD")
        if found and method not in methods:
            return _wrong_method(path, methods)
        if action == "/infer":
            with service.counting("rest"):
                return await _infer(service, name, number, headers, body)
        if action == "/ready":
            service.find(name, number)
            return _readiness(service, name=name)
        if found:
            return _json(service.describe_model(name, number))
        response = _about_server(service, path)
        return response if method in methods else _wrong_method(path, methods)
    except Exception as error:
        return refuse(error)


def refuse(error: Exception) -> Response:
    refusal = as_refusal(error)
    response = _json({"error": str(refusal)}, refusal.status)
    if refusal.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        response.headers["Retry-After"] = "1"
    return response


def body_too_large(most: int) -> TooLarge:
    return TooLarge(
        f"The body has more than {most:,} bytes. Split the request, or raise --max-body-bytes."
    )


def _json(content: object, status: int = 200) -> Response:
    return Response(int(status), msgspec.json.encode(content), {"Content-Type": "application/json"})


def _wrong_method(path: str, methods: tuple[str, ...]) -> Response:
    response = refuse(Refusal(HTTPStatus.METHOD_NOT_ALLOWED, f"Use {methods[0]} for {path}."))
    response.headers["Allow"] = ", ".join(methods)
    return response


def _readiness(service: Service, **more: str) -> Response:
    return _json({**more, "ready": service.is_ready}, 200 if service.is_ready else 503)


def _about_server(service: Service, path: str) -> Response:
    match path.removesuffix("/"):
        case "/v2":
            return _json(service.describe_server())
        case "/v2/health/live":
            return _json({"live": True})
        case "/v2/health/ready":
            return _readiness(service)
        case "/metrics":
            text = prometheus_client.generate_latest(service.metrics.registry)
            return Response(200, text, {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
    message = f"There is no path {path!r}. Requests go to /v2/models/{service.name}/infer."
    raise Refusal(HTTPStatus.NOT_FOUND, message)


async def _infer(
    service: Service, name: str, number: str, headers: Mapping[str, str], body: bytes
) -> Response:
    number, model = service.find(name, number)
    service.batcher.check_room()  # before parsing, so that a refusal costs little
    body = _inflated(body, headers.get("content-encoding"), service.limits.max_body_bytes)
    text, raw = _split(body, headers.get(_JSON_LENGTH))
    request = _parse(text)
    all_binary = _flag(request.parameters, "binary_data_output", "The request", False)
    binary = {
        output.name: _flag(output.parameters, "binary_data", f"Output {output.name!r}", all_binary)
        for output in request.outputs or ()
    }
    columns = _columns(request.inputs, raw, model.extent)
    scores = await service.infer(model, columns, list(binary))
    head = {"model_name": name, "model_version": number}
    if request.id is not None:
        head["id"] = request.id
    return _answer(head, scores, model.datatypes, binary or dict.fromkeys(scores, all_binary))


def _inflated(body: bytes, encoding: str | None, most: int) -> bytes:
    if len(body) <= most and encoding and (encoding := encoding.lower()) != "identity":
        if encoding not in ("gzip", "deflate"):
            message = f"The Content-Encoding is {encoding!r}. Use gzip, deflate or none."
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        try:
            body = stream.decompress(body, most + 1)
        except zlib.error as error:
            raise BadRequest(f"The body is not {encoding}: {error}.") from None
        if len(body) <= most and (not stream.eof or stream.unused_data):
            raise BadRequest(f"The body is not one whole {encoding} stream.")
    if len(body) > most:
        raise body_too_large(most)
    return body


def _split(body: bytes, length: str | None) -> tuple[bytes, bytes]:
    """The JSON, and the binary tensors that follow it."""
    if length is None:
        return body, b""
    if not re.fullmatch("[0-9]{1,18}", length) or int(length) > len(body):
        raise BadRequest(
            f"Inference-Header-Content-Length is {length!r}, and the body has {len(body):,} bytes. "
            "Give the length of its JSON."
        )
    return body[: int(length)], body[int(length) :]


def _parse(text: bytes) -> _Inference:
    try:
        try:
            return _decode(text)
        except msgspec.DecodeError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
        # These are not JSON, but tritonclient and Python write them.
        loose = json.loads(text)
        msgspec.json.encode(loose)  # refuses half of a surrogate pair, as `_decode` does
        return msgspec.convert(loose, _Inference)
    except msgspec.ValidationError as error:
        raise BadRequest(
            f"{_culprit(text, error)} does not follow the protocol: {error}."
        ) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadRequest(f"The body cannot be read as JSON: {error}.") from None


def _culprit(text: bytes, error: Exception) -> str:
    """The parser knows an input only by its place."""
    try:
        place = int(re.findall(r"\$\.inputs\[(\d+)]", str(error))[-1])
        return f"Input {json.loads(text)['inputs'][place]['name']!r}"
    except (LookupError, TypeError, ValueError, RecursionError):
        return "The request"


def _only(parameters: dict[str, Any], key: str, owner: str) -> Any:
    for other in parameters:
        if other != key:
            raise unknown_parameter(other, owner)
    return parameters[key]


def _flag(parameters: dict[str, Any] | None, key: str, owner: str, default: bool) -> bool:
    value = _only(parameters, key, owner) if parameters else default
    if not isinstance(value, bool):
        raise BadRequest(f"{owner} has {value!r} for {key}. Give true or false.")
    return value


def _columns(inputs: list[_Input], raw: bytes, extent: Extent) -> dict[str, Values]:
    columns: dict[str, Values] = {}
    start = 0
    for tensor in inputs:
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
        if name in columns:
            raise tensors.repeated(name)
        if tensor.data is not None and not tensor.parameters:
            columns[name] = tensors.from_json(name, datatype, shape, extent, tensor.data)
            continue
        length = tensor.parameters and _only(
            tensor.parameters, "binary_data_size", f"Input {name!r}"
        )
        if tensor.data is not None or type(length) is not int:
            raise BadRequest(f"Input {name!r} needs either data or a binary_data_size in bytes.")
        if not 0 <= length <= len(raw) - start:
            raise BadRequest(
                f"Input {name!r} has a binary_data_size of {length:,}, but {len(raw) - start:,} "
                "bytes are left. Check it and Inference-Header-Content-Length."
            )
        columns[name] = tensors.from_raw(name, datatype, shape, extent, raw[start : start + length])
        start += length
    if start < len(raw):
        raise BadRequest(
            f"The body's last {len(raw) - start:,} bytes belong to no input. Check each "
            "binary_data_size."
        )
    return columns


def _answer(
    head: dict[str, str], scores: Scores, datatypes: Mapping[str, str], binary: Mapping[str, bool]
) -> Response:
    outputs, raws = [], []
    for name, values in scores.items():
        output: dict[str, object] = {
            "name": name,
            "datatype": datatypes[name],
            "shape": values.shape,
        }
        if binary[name]:
            raws.append(tensors.to_raw(datatypes[name], values))
            output["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            output["data"] = values.tolist()
        outputs.append(output)
    response = _json({**head, "outputs": outputs})
    if not raws:
        return response
    headers = {
        "Content-Type": "application/octet-stream",
        _JSON_LENGTH.title(): str(len(response.body)),
    }
    return Response(200, b"".join([response.body, *raws]), headers)
