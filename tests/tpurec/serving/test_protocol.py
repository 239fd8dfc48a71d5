"""The Open Inference Protocol over REST and gRPC, in front of a stand-in for the model."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from served import CRASH, INFER, Fake, call, infer, metrics, on_a_thread, tensor, until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tpurec.serving.limits import Limits
from tpurec.serving.service import Service
from tpurec.serving.tensors import DTYPES

MOST_BYTES = 10_000
HUNG_UP = ("tpurec_requests_total", "499")


@pytest.fixture
def served():
    service, model = Service(limits=Limits(MOST_BYTES, max_queue=2)), Fake(2)
    service.swap(model, "7")
    with (
        on_a_thread(service) as (port, grpc_port),
        grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield SimpleNamespace(
            service=service, model=model, port=port, grpc_port=grpc_port, stub=stub
        )
        model.gate.set()


@pytest.fixture(params=["http", "grpc"])
def triton(request, served):
    """The client's module, and a client."""
    module = getattr(tritonclient, request.param)
    port = served.port if request.param == "http" else served.grpc_port
    with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield module, client


def inputs_of(module, arrays, **options):
    return [
        module.InferInput(name, own.shape, np_to_triton_dtype(own.dtype)).set_data_from_numpy(
            own, **options
        )
        for name, own in arrays.items()
    ]


def message(*inputs, **more):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
    inputs = inputs if "raw_input_contents" in more else [x, *inputs]
    return service_pb2.ModelInferRequest(model_name="model", inputs=inputs, **more)


def test_health_and_metadata(triton):
    module, client = triton
    as_json = {"as_json": True} if module is tritonclient.grpc else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("model") and client.is_model_ready("model", "7")
    assert not client.is_model_ready("other") and not client.is_model_ready("model", "6")
    assert client.get_server_metadata(**as_json)["extensions"] == ["binary_tensor_data"]
    model = client.get_model_metadata("model", "7", **as_json)
    assert model["versions"] == ["7"]
    assert [
        (own["name"], own["datatype"], *map(int, own["shape"]))
        for own in model["inputs"] + model["outputs"]
    ] == [
        *[("x", "FP32", -1), ("ids", "BYTES", -1), ("vector", "FP32", -1, 2)],
        *[("probability", "FP32", -1), ("probability_B", "FP32", -1)],
    ]
    with pytest.raises(InferenceServerException, match=r"no model 'other'.*has 'model'"):
        client.get_model_metadata("other")


def test_every_datatype_arrives_as_it_was_sent(triton, served):
    module, client = triton
    arrays = {name: np.array([[1, 0], [1, 1]], dtype) for name, dtype in DTYPES.items()}
    arrays["BYTES"] = np.array([["é", ""], ["a\0", "b" * 300]], object)
    arrays["UINT64"][0, 0] = 2**64 - 1
    arrays["x"] = np.array([[0.5], [3]], np.float32)
    result = client.infer("model", inputs_of(module, arrays), model_version="7")
    assert result.as_numpy("probability").tolist() == [1, 6]
    assert result.as_numpy("probability_B").tolist() == [-0.5, -3]
    (columns,) = served.model.admitted
    assert columns.pop("x").shape == (2,) and columns.pop("BYTES") == arrays["BYTES"].tolist()
    for name, values in columns.items():
        np.testing.assert_array_equal(values, arrays[name], strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_outputs_are_chosen_and_bodies_compressed(triton, compression):
    module, client = triton
    option = "request_" * (module is tritonclient.http) + "compression_algorithm"
    result = client.infer(
        "model",
        inputs_of(module, {"x": np.arange(3)}),
        outputs=[module.InferRequestedOutput("probability_B")],
        request_id="é\r\n",
        **{option: compression},
    )
    assert result.as_numpy("probability") is None
    assert result.as_numpy("probability_B").tolist() == [0, -1, -2]
    head = result.get_response(**{"as_json": True} if module is tritonclient.grpc else {})
    assert (head["id"], head["model_version"]) == ("é\r\n", "7")


def test_what_is_not_supported_is_refused(triton):
    module, client = triton
    for options, words in [
        ({"priority": 1}, "parameter 'priority'"),
        ({"outputs": [module.InferRequestedOutput("probability", class_count=2)]}, "'classif"),
        ({"outputs": [module.InferRequestedOutput("logit")]}, "no output 'logit'"),
        ({"model_version": "6"}, "Ask for version 7"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            client.infer("model", inputs_of(module, {"x": np.ones(1)}), **options)


def test_json_and_binary_tensors_mix(served):
    module = tritonclient.http
    inputs = inputs_of(module, {"x": np.ones(1)})
    inputs += inputs_of(module, {"price": np.array([np.nan])}, binary_data=False)
    outputs = [module.InferRequestedOutput(n, n == "probability_B") for n in served.model.outputs]
    with module.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        result = client.infer("model", inputs, outputs=outputs)
    assert result.get_output("probability")["data"] == [2]
    assert result.as_numpy("probability_B").tolist() == [-1]
    assert np.isnan(served.model.admitted[0]["price"]).all()


def test_json_is_flat_or_nested_and_keeps_its_digits(served):
    status, answer = infer(
        served.port,
        tensor("x", [[1], [2.5]], shape=[2, 1]),
        tensor("flat", [1, 2, None, 4], "INT64", [2, 2]),
        tensor("nested", [["a", "b"], [None, ""]], "BYTES", [2, 2]),
        tensor("empty", [[], []], "BYTES", [2, 0]),
        tensor("id", [2**60 + 1]),
    )
    assert status == 200 and "id" not in answer
    assert answer["outputs"][0] == tensor("probability", [2, 5])
    assert served.model.admitted[0] == {
        "x": [1, 2.5],
        "flat": [[1, 2], [None, 4]],
        "nested": [["a", "b"], [None, ""]],
        "empty": [[], []],
        "id": [2**60 + 1],
    }


def test_a_bad_tensor_is_named(served):
    def binary(raw, datatype="BYTES", size=None):
        parameters = {"binary_data_size": len(raw) if size is None else size}
        return tensor("bad", None, datatype, [1], parameters=parameters), raw

    for bad, status, words in [
        (tensor("bad", [1, 2], shape=[3]), 400, "but 2 value"),
        (tensor("bad", [1], shape=[1, 2**70]), 400, "but 1 value"),
        (tensor("bad", [], shape=[0]), 400, "at least one row"),
        (tensor("bad", shape=[]), 400, "Give [rows]"),
        (tensor("bad", shape=[1, 1, 1]), 400, "Give [rows]"),
        (tensor("bad", shape=[-1, -1]), 400, "Give [rows]"),
        (tensor("bad", shape=[2**40]), 413, "--max-rows"),
        (tensor("bad", shape="1"), 400, "Expected `array`"),
        (tensor("bad", datatype="float"), 400, "Use one of BOOL"),
        (tensor("bad", ["1"]), 400, "holds '1'"),
        (tensor("bad", [True]), 400, "holds True"),
        (tensor("bad", [1.5], "INT64"), 400, "holds 1.5"),
        (tensor("bad", [1], "BYTES"), 400, "holds 1"),
        (tensor("bad", [[1, 2]]), 400, "holds [1, 2]"),
        (tensor("bad", [[1], [2, 3, 4]], shape=[2, 2]), 400, "another length"),
        (tensor("bad", None, shape=[1]), 400, "either data or"),
        (tensor("bad", parameters={"binary_data_size": 4}), 400, "either data or"),
        (tensor("bad", parameters={"shared_memory_region": "a"}), 400, "not supported"),
        (binary(b"123", "FP32"), 400, "takes 4 bytes"),
        (binary(b"1234", "FP32", 8), 400, "4 bytes are left"),
        (binary(b"1234", "FP32", -4), 400, "4 bytes are left"),
        (binary(b"\1\0"), 400, "after its length"),
        (binary(b"\2\0\0\0a"), 400, "after its length"),
        (binary(b"\1\0\0\0ab"), 400, "after its length"),
        (binary(b"\1\0\0\0\xff"), 400, "not UTF-8"),
    ]:
        bad, raw = bad if isinstance(bad, tuple) else (bad, b"")
        text = json.dumps({"inputs": [tensor(), bad]}).encode()
        headers = {"Inference-Header-Content-Length": len(text)}
        found, answer = call(served.port, "POST", INFER, text + raw, headers)
        assert found == status and "'bad'" in answer["error"] and words in answer["error"], bad
    assert "'x' is given twice" in infer(served.port, tensor(), tensor())[1]["error"]
    assert not served.model.admitted


def test_a_bad_body_or_path_is_explained(served, capfd):
    good, zipped = json.dumps({"inputs": [tensor()]}).encode(), {"Content-Encoding": "gzip"}
    for body, headers, status, words in [
        (b"", {}, 400, "as JSON"),
        (b'{"id": "\xff"}', {}, 400, "as JSON"),
        (b'{"inputs": [], "id": "\\ud800", "a": NaN}', {}, 400, "as JSON"),
        (b'{"a": NaN, "b": ' + b"[" * 9000, {}, 400, "as JSON"),
        (b"{}", {}, 400, "`inputs`"),
        (b'{"inputs": []}', {}, 400, "'x' is missing"),
        (good, {"Inference-Header-Content-Length": "-1"}, 400, "length of its JSON"),
        (good, {"Inference-Header-Content-Length": "999"}, 400, "length of its JSON"),
        (good + b"12", {"Inference-Header-Content-Length": len(good)}, 400, "no input"),
        (good, zipped, 400, "not gzip"),
        (gzip.compress(good)[:-4], zipped, 400, "one whole"),
        (good, {"Content-Encoding": "br"}, 415, "Use gzip"),
        (gzip.compress(b" " * 10**6), zipped, 413, "--max-body-bytes"),
        (b"", {"Content-Length": 10**12}, 413, "--max-body-bytes"),
        (iter([b" " * MOST_BYTES, good]), {}, 413, "--max-body-bytes"),
    ]:
        found, answer = call(served.port, "POST", INFER, body, headers)
        assert found == status and words in answer["error"], body
    assert call(served.port, "POST", INFER, good.ljust(MOST_BYTES))[0] == 200
    assert call(served.port, "GET", INFER)[0] == call(served.port, "POST", "/v2")[0] == 405
    assert INFER in call(served.port, "POST", "/predict")[1]["error"]
    assert call(served.port, "GET", "/v2/models/%6dodel/versions/7/ready?a=b")[0] == 200
    with socket.create_connection(("127.0.0.1", served.port)) as raw:
        raw.sendall(b"\x1b[2J nonsense\r\n\r\n")
        assert b" 400 " in raw.recv(99)
    assert capfd.readouterr().err == ""


def test_grpc_takes_typed_contents_and_answers_in_kind(served):
    fields = {name: {f"{name.lower()}_contents": [1, 1]} for name in ("INT64", "UINT64", "FP64")}
    fields["BOOL"] = {"bool_contents": [True, True]}
    fields |= {"INT8": {"int_contents": [1, 1]}, "UINT16": {"uint_contents": [1, 1]}}
    inputs = [
        {"name": name, "datatype": name, "shape": [1, 2], "contents": own}
        for name, own in fields.items()
    ]
    text = {"datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": ["é".encode()]}}
    answer = served.stub.ModelInfer(message(*inputs, {"name": "text", **text}))
    assert answer.outputs[0].contents.fp32_contents == [2] and not answer.raw_output_contents
    (columns,) = served.model.admitted
    assert columns["text"] == ["é"]
    for name in fields:
        np.testing.assert_array_equal(columns[name], np.ones((1, 2), DTYPES[name]), strict=True)


def test_grpc_names_a_bad_tensor(served):
    def bad(datatype, name="bad", shape=(1,), **contents):
        return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}

    for request, words in [
        (message(bad("INT8", int_contents=[300])), "'bad' has a value that INT8"),
        (message(bad("INT64", int_contents=[1])), "'bad' is INT64. Put its values in int64_"),
        (message(bad("FP16")), "'bad' is FP16. Put its values in raw_"),
        (message(bad("BF16")), "'bad' has the datatype"),
        (message(bad("FP32")), "'bad' has the shape [1], but 0"),
        (message(bad("FP32", shape=[9])), "'bad' has 9 rows"),
        (message(bad("BYTES", bytes_contents=[b"\xff"])), "'bad' has bytes"),
        (message(bad("FP32", "x")), "twice"),
        (message(bad("FP32", "é" * 4000)), "but 0 value"),
        (message(bad("FP32", fp32_contents=[1]), raw_input_contents=[b"1234"]), "alone"),
        (message(bad("FP32"), raw_input_contents=[b"1234"] * 2), "one for each"),
    ]:
        error = served.stub.ModelInfer.future(request).exception()
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and words in error.details()
    error = served.stub.ModelInfer.future(message(id="a" * MOST_BYTES)).exception()
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_full_queue_sheds_load_and_recovers(served):
    served.model.gate.clear()
    with ThreadPoolExecutor() as pool:
        accepted = [pool.submit(infer, served.port, tensor())]
        until(lambda: served.model.batches)
        accepted += [pool.submit(infer, served.port, tensor()) for _ in range(2)]
        until(lambda: metrics(served.port)["tpurec_queue_requests",] == 2)
        assert infer(served.port, tensor())[0] == 429
        error = served.stub.ModelInfer.future(message()).exception()
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert call(served.port, "GET", "/v2/health/ready")[0] == 200
        served.model.gate.set()
    assert [own.result()[0] for own in accepted] == [200] * 3
    assert infer(served.port, tensor(data=[1, 2]))[0] == 200
    assert (
        metrics(served.port).items()
        >= {
            ("tpurec_requests_total", "200", "rest"): 4,
            ("tpurec_requests_total", "429", "rest"): 1,
            ("tpurec_requests_total", "429", "grpc"): 1,
            ("tpurec_request_seconds_count", "rest"): 4,
            ("tpurec_batch_requests_count",): 3,
            ("tpurec_batch_rows_sum",): 5,
            ("tpurec_queue_rows",): 0,
            ("tpurec_model_info", "7"): 1,
            ("tpurec_unseen_ratio", 'a"\n\\x1bb', "7"): 0.25,
        }.items()
    )


def test_clients_that_hang_up_are_not_scored(served, capfd):
    served.model.gate.clear()
    first = served.stub.ModelInfer.future(message())
    until(lambda: served.model.batches)
    second, body = served.stub.ModelInfer.future(message()), json.dumps({"inputs": [tensor()]})
    for sent in (body[:9], body):
        with socket.create_connection(("127.0.0.1", served.port)) as raw:
            head = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            raw.sendall((head + sent).encode())
            until(lambda sent=sent: len(served.model.admitted) == 2 + (sent == body))
    assert first.cancel() and second.cancel()
    until(lambda: sum(n for key, n in metrics(served.port).items() if key[:2] == HUNG_UP) == 3)
    served.model.gate.set()
    until(lambda: not metrics(served.port)["tpurec_queue_requests",])
    assert infer(served.port, tensor(data=[5]))[0] == 200
    assert served.model.batches == [[1], [5]] and capfd.readouterr().err == ""


def test_a_failure_of_the_model_is_logged_as_text_and_not_shown(served, capfd):
    status, answer = infer(served.port, tensor(data=[CRASH]))
    assert status == 500 and "secret" not in answer["error"]
    assert r"secret\x1b[2J\nforged line" in capfd.readouterr().err


def test_a_server_is_live_but_not_ready_until_it_has_a_model():
    with on_a_thread(Service()) as (port, grpc_port):
        assert call(port, "GET", "/v2/health/live") == (200, {"live": True})
        assert call(port, "GET", "/v2/health/ready") == (503, {"ready": False})
        assert infer(port, tensor())[0] == 503
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
            assert client.is_server_live() and not client.is_server_ready()
