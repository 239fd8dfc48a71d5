"""The server as a process, and `tpurec serve` against `tpurec predict`."""

import contextlib
import csv
import json
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plays
import pytest
import served
import tritonclient.grpc
import tritonclient.http
from logs import impressions, write_csv
from served import INFER, call, infer, metrics, on_a_thread, tensor, until
from tritonclient.utils import np_to_triton_dtype

import tpurec
from tpurec.serving.service import Service


@contextlib.contextmanager
def process(*arguments):
    """Yields it, with its REST and gRPC ports."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            line = child.stderr.readline()
            ports = re.findall(r"127\.0\.0\.1:(\d+)", line)
            assert ports, line + child.stderr.read()
            yield child, *map(int, ports)
        finally:
            child.kill()


def wait_until_ready(port):
    until(lambda: call(port, "GET", "/v2/health/ready")[0] == 200)


def test_sigterm_finishes_what_was_accepted(tmp_path):
    (tmp_path / "config.json").write_text("2")
    (tmp_path / "scoring").touch()
    body = json.dumps({"inputs": [tensor()]}).encode()
    head = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: "
    x = tritonclient.grpc.InferInput("x", [1], "FP64").set_data_from_numpy(np.ones(1))
    with (
        process(served.__file__, tmp_path) as (child, port, grpc_port),
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client,
        socket.create_connection(("127.0.0.1", port), 60) as slow,
        ThreadPoolExecutor() as pool,
    ):
        wait_until_ready(port)
        over_rest = [pool.submit(infer, port, tensor()) for _ in range(2)]
        until(lambda: metrics(port)["tpurec_queue_requests",] == 1)
        over_grpc = pool.submit(client.infer, "model", [x])
        until(lambda: metrics(port)["tpurec_queue_requests",] == 2)
        slow.sendall(f"{head}{len(body)}\r\n\r\n".encode())
        assert b"100 Continue" in slow.recv(99)
        child.terminate()
        assert any("Stopping" in line for line in child.stderr)
        (tmp_path / "scoring").unlink()
        assert [own.result()[0] for own in over_rest] == [200, 200]
        assert over_grpc.result().as_numpy("probability") == [2]
        slow.sendall(body)
        assert re.search(rb"(?s)200 OK.*Connection: close.*\[2.0]", slow.makefile("rb").read())
        assert child.wait(60) == 0


def test_sigterm_ends_a_server_that_is_loading(tmp_path):
    for name in ("config.json", "loading"):
        (tmp_path / name).write_text("1")
    with process(served.__file__, tmp_path) as (child, port, _):
        assert call(port, "GET", "/v2/health/ready")[0] == 503
        child.terminate()
        assert child.wait(30) == 0


def test_swaps_under_load_fail_no_request_and_mix_no_versions(tmp_path):
    def publish(number):
        (tmp_path / "draft").mkdir()
        (tmp_path / "draft" / "config.json").write_text(str(number))
        (tmp_path / "draft").rename(tmp_path / str(number))

    def client(x):
        while not done.is_set():
            status, answer = infer(port, tensor(data=[x]))
            assert status == 200
            assert answer["outputs"][0]["data"] == [x * int(answer["model_version"])]
            seen.add(int(answer["model_version"]))

    publish(1)
    done, seen = threading.Event(), set()
    with process(served.__file__, tmp_path) as (_, port, _), ThreadPoolExecutor(6) as pool:
        wait_until_ready(port)
        clients = [pool.submit(client, x) for x in range(6)]
        try:
            for number in range(2, 7):
                publish(number)
                until(lambda number=number: number in seen)
        finally:
            done.set()
        assert [own.result() for own in clients] == [None] * 6


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_is_named(tmp_path, flag):
    (tmp_path / "config.json").touch()
    with on_a_thread(Service()) as ports:
        taken = ports[flag == "--grpc-port"]
        flags = ["--port", "0", "--grpc-port", "0", flag, str(taken)]
        command = [sys.executable, "-m", "tpurec", "serve", tmp_path, *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(f"port {taken} of 127.0.0.1.*in use. Choose another {flag}", result.stderr)


def test_bad_flags_and_a_missing_extra_are_explained(cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").touch()
    for flags, words in [
        (["--name", "a/b"], "cannot be a part of a URL"),
        (["--poll-seconds", 2], "is one model"),
        (["--precision", "low"], "highest"),
    ]:
        with pytest.raises(SystemExit, match=words):
            cli("serve", tmp_path, "--port", 0, "--grpc-port", 0, *flags)
    monkeypatch.setitem(sys.modules, "uvloop", None)
    monkeypatch.delitem(sys.modules, "tpurec.serving.server")
    monkeypatch.delattr("tpurec.serving.server")
    with pytest.raises(SystemExit, match=r"needs uvloop.*tpurec\[serve]"):
        cli("serve", tmp_path)


def predicted(cli, data):
    """Trains a run, exports it in int8, and returns the probabilities of `tpurec predict`."""
    cli("train", "--data", data, "--max-steps", 8, "--batch-size", 32, "--out", "run")
    cli("export", "run", "-o", "int8", "--quantize", "int8")
    cli("predict", "run", "--data", data, "-o", "out.csv")
    return np.loadtxt("out.csv", skiprows=1)


def assert_scores(ports, name, arrays, expected, tolerance):
    for module, port in zip((tritonclient.http, tritonclient.grpc), ports, strict=True):
        inputs = [
            module.InferInput(key, own.shape, np_to_triton_dtype(own.dtype)).set_data_from_numpy(
                own
            )
            for key, own in arrays.items()
        ]
        with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
            scores = client.infer(name, inputs).as_numpy("probability")
        np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance)


def test_tritonclient_gets_predict_s_scores_for_criteo(cli, shared_data, tmp_path, quick_xla):
    with (shared_data / "criteo" / "criteo.tsv").open() as file:
        lines = [next(file) for _ in range(200)]
    (tmp_path / "criteo.tsv").write_text("".join(lines))
    expected = predicted(cli, "criteo.tsv")
    cells = np.array([line.rstrip("\n").split("\t")[1:] for line in lines], object).T
    for path, tolerance in {"run": 1e-5, "int8": 1e-3}.items():
        service, scorer = Service(), tpurec.Scorer(path, max_rows=200)
        service.swap(scorer)
        text = {own.name: column for own, column in zip(scorer.inputs, cells, strict=True)}
        numbers = {
            own.name: np.array([cell or "nan" for cell in text[own.name]], np.float32)
            for own in scorer.inputs
            if own.datatype == "FP32"
        }
        with on_a_thread(service) as ports:
            for arrays in (text, text | numbers):
                assert_scores(ports, "model", arrays, expected, tolerance)


def test_the_command_gives_predict_s_scores_for_lists(cli, tmp_path, quick_xla):
    data = write_csv(tmp_path / "ads.csv", impressions(64))
    expected = predicted(cli, data)
    with data.open(newline="", encoding="utf-8") as file:
        arrays = {
            name: np.array(cells, object) for name, *cells in zip(*csv.reader(file), strict=True)
        }
    os.mkdir("versions")
    os.rename("run", "versions/1")
    flags = ["--port", 0, "--grpc-port", 0, "--name", "ads", "--max-rows", 64, "--max-ids", 1024]
    with process("-m", "tpurec", "serve", "versions", "--devices", 2, *flags) as (child, *ports):
        assert any("Serving version 1 of ads" in line for line in child.stderr)
        assert_scores(ports, "ads", arrays, expected, 1e-5)
        os.rename("int8", "versions/2")
        assert any("Serving version 2 of ads" in line for line in child.stderr)
        assert_scores(ports, "ads", arrays, expected, 1e-3)
        assert metrics(ports[0])["tpurec_values_total", "country", "2"] > 0
        child.terminate()
        assert child.wait(60) == 0


@pytest.mark.slow
def test_the_command_serves_the_next_item_with_or_without_times(tmp_path, quick_xla):
    run, history = plays.trained(tmp_path, "sasrec"), plays.drawn(1, 20, 0)["u0"]
    expected = plays.recommended(run, {"u0": history}, 10)["u0"]
    songs, times = zip(*history, strict=True)
    in_order = [song for song, _ in sorted(history, key=lambda event: event[1])]
    with process("-m", "tpurec", "serve", run, "--port", 0, "--grpc-port", 0) as (_, port, _):
        wait_until_ready(port)
        for inputs in (
            [tensor("song", songs, "BYTES"), tensor("played", times, "INT64")],
            [tensor("song", in_order, "BYTES")],
        ):
            items, scores, _ = (own["data"] for own in infer(port, *inputs)[1]["outputs"])
            assert items == expected[0] and scores == pytest.approx(expected[1], abs=1e-5)
