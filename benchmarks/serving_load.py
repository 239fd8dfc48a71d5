"""What the serving benchmarks share: Criteo's models and requests, a server's process, a client."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

HOST = "127.0.0.1"
COLUMNS = [*(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]
TOLERANCE = 1e-5
TPUREC = [sys.executable, "-m", "tpurec"]
ENVIRONMENT = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}


class Model(NamedTuple):
    """An export, and what `tpurec predict` gives for each row of the log."""

    export: Path
    scores: np.ndarray


def trained(log: Path, folder: Path, seed: int) -> Model:
    """The default DLRM of `tpurec train`. One that is already in `folder` is kept."""
    run, export, scores = (folder / f"{name}{seed}" for name in ("run", "model", "scores"))
    for made, arguments in [
        (run, ["train", "--data", log, "--model", "dlrm", "--seed", seed, "--out"]),
        (export, ["export", run, "-o"]),
        (scores, ["predict", run, "--data", log, "-o"]),
    ]:
        if not made.exists():
            command = [*TPUREC, *map(str, arguments), str(made)]
            done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
    return Model(export, np.loadtxt(scores, skiprows=1))


def read_cells(log: Path) -> np.ndarray:
    """The text of each row's features, [rows, columns]."""
    return np.array([line.split("\t")[1:] for line in log.read_text().splitlines()], object)


def as_inputs(cells: np.ndarray) -> list[dict[str, object]]:
    return [
        {"name": name, "shape": [len(values)], "datatype": "BYTES", "data": values}
        for name, values in zip(COLUMNS, cells.T.tolist(), strict=True)
    ]


def post(inputs: list[dict[str, object]] | bytes) -> bytes:
    """A whole HTTP request for scores, with JSON tensors or a body as it is given."""
    if not isinstance(inputs, bytes):
        inputs = json.dumps({"inputs": inputs}, separators=(",", ":")).encode()
    head = f"POST /v2/models/model/infer HTTP/1.1\r\nHost: {HOST}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(inputs)}\r\n\r\n"
    return head.encode() + inputs


def scores_in(reply: bytes) -> list[float]:
    return json.loads(reply)["outputs"][0]["data"]


class Client:
    """An HTTP client that opens a connection whenever none is idle, and never tries again.

    It sends prepared bytes, since a library's client would take as much CPU as the server.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def connect(self, count: int) -> None:
        """Opens connections beforehand, as a gateway keeps them."""
        while len(self._idle) < count:
            self._idle.append(await asyncio.open_connection(HOST, self._port))

    async def send(self, request: bytes) -> tuple[int, bytes]:
        """The reply's status and body."""
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        if self._idle:
            reader, writer = self._idle.pop()
        else:
            reader, writer = await asyncio.open_connection(HOST, self._port)
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if b"connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer))
        return int(head[9:12]), body

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


class Server(NamedTuple):
    """A server's process and ports."""

    process: psutil.Popen
    port: int
    grpc_port: int

    def cpu_seconds(self) -> float:
        """Of all its threads, in the kernel too."""
        return sum(self.process.cpu_times()[:2])

    def wait_until_ready(self) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None:
            with suppress(OSError), opener.open(f"http://{HOST}:{self.port}/v2/health/ready"):
                return
            time.sleep(0.2)
        sys.exit("The server did not start.")


@contextmanager
def started(*command: object) -> Iterator[Server]:
    """Runs a command that takes `--port` and `--grpc-port`, and ends it with SIGTERM."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    words = map(str, [*command, "--port", port, "--grpc-port", grpc_port])
    with psutil.Popen(list(words), env=ENVIRONMENT) as process:
        try:
            yield Server(process, port, grpc_port)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
