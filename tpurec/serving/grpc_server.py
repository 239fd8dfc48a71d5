"""The Open Inference Protocol over gRPC."""

import functools
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tpurec.serving import tensors
from tpurec.serving.grpc_messages import MESSAGES
from tpurec.serving.refusals import Refusal, as_refusal
from tpurec.serving.requests import BadRequest, Extent, Values
from tpurec.serving.service import Service, unknown_parameter

_SERVICE = "inference.GRPCInferenceService"
_CALLS = "ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelInfer"
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,  # a retry cannot help
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
_CONTENTS = {
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{n: f"{n.lower()}_contents" for n in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class GrpcServer:
    """The gRPC port of a service."""

    def __init__(self, service: Service) -> None:
        self._service = service
        handlers = {
            call: grpc.unary_unary_rpc_method_handler(functools.partial(self._handle, call))
            for call in _CALLS.split()
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)],
            options=[
                ("grpc.so_reuseport", 0),  # or two servers would share a port without a word
                ("grpc.max_receive_message_length", service.limits.max_body_bytes),
            ],
        )

    async def start(self, host: str, port: int) -> int:
        """Returns the port, which the system chooses if it is 0."""
        try:
            port = self._server.add_insecure_port(address(host, port))
        except RuntimeError:
            raise OSError(
                f"Cannot listen for gRPC on port {port} of {host}, which may be in use. Choose "
                "another --grpc-port."
            ) from None
        await self._server.start()
        return port

    async def stop(self) -> None:
        await self._server.stop(self._service.limits.drain_seconds)

    async def _handle(self, call: str, body: bytes, context: grpc.aio.ServicerContext) -> bytes:
        try:
            if call == "ModelInfer":
                with self._service.counting("grpc"):
                    fields = await self._infer(body)
            else:
                fields = self._describe(call, _parse(call, body))
            return MESSAGES[f"{call}Response"](**fields).SerializeToString()
        except Exception as error:
            refusal = as_refusal(error)
            context.set_code(_CODES[refusal.status])
            context.set_details(str(refusal))
            return b""

    def _describe(self, call: str, request: Any) -> dict[str, Any]:
        service = self._service
        match call:
            case "ServerLive":
                return {"live": True}
            case "ServerMetadata":
                return service.describe_server()
            case "ModelMetadata":
                return service.describe_model(request.name, request.version)
            case "ModelReady":
                try:
                    service.find(request.name, request.version)
                except Refusal:
                    return {"ready": False}
        return {"ready": service.is_ready}

    async def _infer(self, body: bytes) -> dict[str, Any]:
        """The outputs are raw if the inputs were."""
        self._service.batcher.check_room()
        request = _parse("ModelInfer", body)
        number, model = self._service.find(request.model_name, request.model_version)
        if request.parameters:
            raise unknown_parameter(request.parameters[0].key, "The request")
        for output in request.outputs:
            if output.parameters:
                raise unknown_parameter(output.parameters[0].key, f"Output {output.name!r}")
        names = [output.name for output in request.outputs]
        scores = await self._service.infer(model, _columns(request, model.extent), names)
        outputs: list[dict[str, Any]] = []
        raws = []
        for name, values in scores.items():
            datatype = model.datatypes[name]
            outputs.append({"name": name, "datatype": datatype, "shape": values.shape})
            if request.raw:
                raws.append(tensors.to_raw(datatype, values))
            else:
                typed = list(map(str.encode, values)) if datatype == "BYTES" else values.tolist()
                outputs[-1]["contents"] = {_CONTENTS[datatype]: typed}
        head = {"model_name": request.model_name, "model_version": number, "id": request.id}
        return {**head, "tensors": outputs, "raw": raws}


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _parse(call: str, body: bytes) -> Any:
    try:
        return MESSAGES[f"{call}Request"].FromString(body)
    except DecodeError:
        raise BadRequest(f"The message cannot be read as a {call}Request.") from None


def _columns(request: Any, extent: Extent) -> dict[str, Values]:
    raws = list(request.raw)
    if raws and len(raws) != len(request.tensors):
        raise BadRequest(
            f"The request has {len(request.tensors)} inputs, but {len(raws)} raw_input_contents. "
            "Give one for each input, or none."
        )
    columns: dict[str, Values] = {}
    for place, tensor in enumerate(request.tensors):
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
        if name in columns:
            raise tensors.repeated(name)
        if tensor.parameters:
            raise unknown_parameter(tensor.parameters[0].key, f"Input {name!r}")
        filled = tensor.contents.ListFields() if tensor.HasField("contents") else []
        if raws and not filled:
            columns[name] = tensors.from_raw(name, datatype, shape, extent, raws[place])
            continue
        own = None if raws else _CONTENTS.get(datatype)
        is_misplaced = not own or any(field.name != own for field, _ in filled)
        if is_misplaced and datatype in tensors.DTYPES:
            where = own or "raw_input_contents"
            raise BadRequest(f"Input {name!r} is {datatype}. Put its values in {where} alone.")
        data = filled[0][1] if filled else ()
        columns[name] = tensors.from_typed(name, datatype, shape, extent, data)
    return columns
