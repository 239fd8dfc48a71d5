"""A stand-in for a scorer, and a server of it on a thread. Run as a program, it serves a folder."""

import asyncio
import contextlib
import http.client
import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tpurec.serving import server
from tpurec.serving.requests import BadRequest, Extent, Input, Request, TooLarge
from tpurec.serving.service import Service
from tpurec.serving.versions import Watcher

INFER = "/v2/models/model/infer"
BAD_CELL, CRASH = -1, -2


class Fake:
    """Scores a row as `factor` times its `x`. Clearing `gate` holds its batches."""

    max_rows, max_ids, extent = 8, 20, Extent(8)

    def __init__(self, factor=1):
        self.factor, self.batches, self.admitted = factor, [], []
        self.inputs = [Input("x", "FP32"), Input("ids", "BYTES"), Input("vector", "FP32", 2)]
        self.outputs = ["probability", "probability_B"]
        self.datatypes = dict.fromkeys(self.outputs, "FP32")
        self.gate = threading.Event()
        self.gate.set()

    def admit(self, columns):
        if "x" not in columns:
            raise BadRequest("The input 'x' is missing.")
        if (ids := len(columns.get("ids", ()))) > self.max_ids:
            raise TooLarge("The input 'ids' is too long.")
        self.admitted.append(columns)
        return Request([columns["x"], [self.factor]], len(columns["x"]), ids)

    def score_batch(self, requests):
        self.batches.append([request.columns[0][0] for request in requests])
        assert self.gate.wait(60)
        assert all(request.columns[1] == [self.factor] for request in requests)
        return [self._score(np.array(request.columns[0], np.float32)) for request in requests]

    def _score(self, x):
        if CRASH in x:
            raise RuntimeError("secret\x1b[2J\nforged line")
        if BAD_CELL in x:
            return BadRequest("The input 'x' has a bad cell.")
        return {"probability": x * self.factor, "probability_B": -x}

    def counts(self):
        return {'a"\n\x1bb': (8, 2)}


def load_fake(path):
    return Fake(json.loads(Path(path, "config.json").read_text()))


def tensor(name="x", data=(1,), datatype="FP32", shape=None, **more):
    shape = [len(data)] if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


def call(port, method, path, body=None, headers=None):
    """The status, and the JSON or else the text."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as own:
        own.request(method, path, json.dumps(body) if type(body) is dict else body, headers or {})
        response = own.getresponse()
        read = json.loads if "json" in response.headers["Content-Type"] else bytes.decode
        return response.status, read(response.read())


def infer(port, *inputs, **more):
    return call(port, "POST", INFER, {"inputs": inputs, **more})


def metrics(port):
    """Values by the metric's name and its labels' values."""
    families = text_string_to_metric_families(call(port, "GET", "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(one.name, *one.labels.values()): one.value for one in samples}


def until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.005)
    raise TimeoutError


@contextlib.contextmanager
def on_a_thread(service):
    """Yields the REST and the gRPC port."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        entering = stack.enter_async_context(server.listening(service, "127.0.0.1", 0, 0))
        yield asyncio.run_coroutine_threadsafe(entering, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _load_held_by_files(path):
    """A file named `loading` in the model's folder holds its load, and `scoring` its batches."""
    until(lambda: not Path(path, "loading").exists())
    model = load_fake(path)
    model.gate.wait = lambda _: not until(lambda: not Path(path, "scoring").exists())
    return model


if __name__ == "__main__":
    service = Service()
    server.run(service, "127.0.0.1", 0, 0, Watcher(service, sys.argv[1], _load_held_by_files, 0.02))
