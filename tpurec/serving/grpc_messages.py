"""The Open Inference Protocol's gRPC messages, by the field numbers of its specification.

They are built at import, since generated code is tied to a release of protobuf. Their pool is their
own, since clients such as tritonclient put the same names in the default one.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_TENSOR = {1: "string name", 2: "string datatype", 3: "repeated int64 shape"}
_MODEL = {1: "string name", 2: "string version"}
_INFERENCE = {
    1: "string model_name",
    2: "string model_version",
    3: "string id",
    4: "repeated Parameter parameters",
    5: "repeated Tensor tensors",
}
_FIELDS = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {1: "bool ready"},
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": {1: "bool ready"},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": {**_MODEL, 3: "repeated string extensions"},
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated Tensor inputs",
        5: "repeated Tensor outputs",
    },
    "ModelInferRequest": {**_INFERENCE, 6: "repeated Output outputs", 7: "repeated bytes raw"},
    "ModelInferResponse": {**_INFERENCE, 6: "repeated bytes raw"},
    "Tensor": {**_TENSOR, 4: "repeated Parameter parameters", 5: "Contents contents"},
    "Output": {1: "string name", 2: "repeated Parameter parameters"},
    "Parameter": {1: "string key"},  # a map's entry; none is supported, so no value is read
    "Contents": {
        1: "repeated bool bool_contents",
        2: "repeated int32 int_contents",
        3: "repeated int64 int64_contents",
        4: "repeated uint32 uint_contents",
        5: "repeated uint64 uint64_contents",
        6: "repeated float fp32_contents",
        7: "repeated double fp64_contents",
        8: "repeated bytes bytes_contents",
    },
}


def _build() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="oip.proto", package="oip", syntax="proto3")
    for message, fields in _FIELDS.items():
        own = file.message_type.add(name=message)
        for number, declaration in fields.items():
            *repeated, kind, name = declaration.split()
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            field = own.field.add(name=name, number=number, label=label)
            if kind in _FIELDS:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".oip.{kind}"
            else:
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"oip.{name}"))
        for name in _FIELDS
    }


MESSAGES = _build()
