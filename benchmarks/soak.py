"""Keeps `tpurec serve` under load while its version is swapped, and then overloads it. Linux only.

Good requests come over REST and gRPC, among bad ones and clients that hang up. Each score is
compared with `tpurec predict`'s for the version that the reply names. It exits with an error if
a score is wrong, a good request fails, or the server does not shed load and recover.
"""

import argparse
import asyncio
import json
import random
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio as triton
import uvloop
from serving_load import (
    COLUMNS,
    HOST,
    TOLERANCE,
    TPUREC,
    Client,
    Model,
    Server,
    as_inputs,
    post,
    read_cells,
    started,
    trained,
)
from tritonclient.utils import InferenceServerException

SWAPS = 5
SIZES = [1] * 16 + [7, 7, 60, 500]
"""The rows of a request are drawn from these."""
OVERLOAD_ROWS = 500
PATIENCE_SECONDS = 60
LOST = (OSError, EOFError, InferenceServerException)

Action = Callable[[], Coroutine[None, None, None]]


class Traffic:
    """The clients, and a tally of what became of their requests."""

    def __init__(self, server: Server, cells: np.ndarray, models: list[Model]) -> None:
        self._port, self._cells, self._models = server.port, cells, models
        self.rest = Client(server.port)
        self.grpc = triton.InferenceServerClient(f"{HOST}:{server.grpc_port}")
        self.draw = random.Random(0)
        self.tally: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.versions: Counter[int] = Counter()
        self.seconds: dict[int, list[float]] = defaultdict(list)
        """The latencies of `large` requests, by status."""
        self.worst = 0.0
        starts = range(0, len(cells) - OVERLOAD_ROWS, OVERLOAD_ROWS)
        slices = (slice(start, start + OVERLOAD_ROWS) for start in starts)
        self._large = [(rows, post(as_inputs(cells[rows]))) for rows in slices]

    async def mixed(self) -> None:
        shares = {self.good_rest: 55, self.good_grpc: 25, self.bad_rest: 7, self.bad_grpc: 3}
        shares |= {self.hang_up_rest: 7, self.hang_up_grpc: 3}
        [action] = self.draw.choices(list(shares), list(shares.values()))
        self.tally[action.__name__] += 1
        await action()

    async def good_rest(self) -> None:
        rows = self._rows()
        status, reply = await self.rest.send(post(as_inputs(self._cells[rows])))
        self._check_reply(rows, status, reply)

    async def good_grpc(self) -> None:
        rows = self._rows()
        reply = await self.grpc.infer("model", self._tensors(rows))
        self._check(rows, reply.get_response().model_version, reply.as_numpy("probability"))

    async def bad_rest(self) -> None:
        inputs = as_inputs(self._cells[self._rows()])
        spoiled = inputs[self.draw.randrange(13)]  # a dense column
        named, request = spoiled["name"], None
        match self.draw.randrange(5):
            case 0:
                inputs.remove(spoiled)
            case 1:
                spoiled["data"][-1] = "not a number"
            case 2:
                spoiled["data"].append("1")
            case 3:
                spoiled["datatype"] = "FP1"
            case 4:
                named, request = "", post(json.dumps({"inputs": inputs}).encode()[:-9])
        status, reply = await self.rest.send(request or post(inputs))
        if status // 100 != 4 or named.encode() not in reply:
            self.faults[f"a bad request got {status}: {reply[:80]!r}"] += 1

    async def bad_grpc(self) -> None:
        tensors = self._tensors(self._rows())
        missing = tensors.pop(self.draw.randrange(len(tensors))).name()
        try:
            await self.grpc.infer("model", tensors)
            self.faults["a bad request was scored"] += 1
        except InferenceServerException as error:
            if "INVALID_ARGUMENT" not in error.status() or missing not in error.message():
                raise

    async def hang_up_rest(self) -> None:
        """In the middle of the request, or while it waits for its batch."""
        request = post(as_inputs(self._cells[self._rows()]))
        _, writer = await asyncio.open_connection(HOST, self._port)
        writer.write(request[: self.draw.choice([None, self.draw.randrange(len(request))])])
        await asyncio.sleep(self.draw.uniform(0, 0.003))
        writer.transport.abort()

    async def hang_up_grpc(self) -> None:
        call = asyncio.ensure_future(self.grpc.infer("model", self._tensors(self._rows())))
        await asyncio.sleep(self.draw.uniform(0, 0.003))
        if not call.cancel():
            call.result()

    async def large(self) -> None:
        """A good request, which the server may refuse as too busy."""
        (rows, request), began = self.draw.choice(self._large), time.perf_counter()
        status, reply = await self.rest.send(request)
        self.seconds[status].append(time.perf_counter() - began)
        if status not in (429, 503):
            self._check_reply(rows, status, reply)

    async def offer(self, action: Action, rate: float, seconds: float) -> None:
        """Starts `action` at random moments, whether or not the earlier ones have ended."""
        due = time.perf_counter()
        end = due + seconds
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self.draw.expovariate(rate)) < end:
                await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(self._noting_failure(action))

    async def _noting_failure(self, action: Action) -> None:
        try:
            await asyncio.wait_for(action(), PATIENCE_SECONDS)
        except LOST as error:
            self.faults[f"{type(error).__name__}: {str(error)[:80]}"] += 1

    def _rows(self) -> slice:
        size = self.draw.choice(SIZES)
        start = self.draw.randrange(len(self._cells) - size)
        return slice(start, start + size)

    def _tensors(self, rows: slice) -> list[triton.InferInput]:
        return [
            triton.InferInput(name, values.shape, "BYTES").set_data_from_numpy(values)
            for name, values in zip(COLUMNS, self._cells[rows].T, strict=True)
        ]

    def _check_reply(self, rows: slice, status: int, reply: bytes) -> None:
        if status != 200:
            self.faults[f"a good request got {status}: {reply[:80]!r}"] += 1
            return
        fields = json.loads(reply)
        self._check(rows, fields["model_version"], np.array(fields["outputs"][0]["data"]))

    def _check(self, rows: slice, version: str, scores: np.ndarray) -> None:
        expected = model_of(int(version), self._models).scores[rows]
        error = np.abs(scores - expected).max() if scores.shape == expected.shape else np.inf
        if not error <= TOLERANCE:
            self.faults["a wrong score"] += 1
        self.versions[int(version)] += len(expected)
        self.worst = max(self.worst, error)


def model_of(version: int, models: list[Model]) -> Model:
    return models[version % len(models)]


def publish(version: int, models: list[Model], folder: Path) -> None:
    shutil.copytree(model_of(version, models).export, folder / "next").rename(folder / str(version))


def mebibytes(server: Server) -> float:
    return server.process.memory_info().rss / 2**20


async def soak(
    traffic: Traffic, server: Server, swap: Callable[[int], None], rate: float, seconds: float
) -> None:
    load = asyncio.create_task(traffic.offer(traffic.mixed, rate, seconds))
    print("| Seconds | Version | Requests | Faults | Memory, MiB |\n|---|---|---|---|---|")
    looks, began = 4, time.perf_counter()  # for each version
    for look in range(1, looks * (SWAPS + 1) + 1):
        due = seconds * look / looks / (SWAPS + 1)
        await asyncio.sleep(began + due - time.perf_counter())
        print(
            f"| {due:.0f} | {max(traffic.versions, default=0)} | {traffic.tally.total():,} "
            f"| {traffic.faults.total()} | {mebibytes(server):.0f} |",
            flush=True,
        )
        if look % looks == 0 and look // looks <= SWAPS:
            swap(1 + look // looks)
    await load
    print(f"Requests: {dict(traffic.tally)}\nScores by version: {dict(traffic.versions)}")
    if len(traffic.versions) != SWAPS + 1:
        traffic.faults["a version was never served"] += 1


async def overload(traffic: Traffic, server: Server, seconds: float) -> None:
    async def keep_asking(end: float) -> None:
        while time.perf_counter() < end:
            await traffic.large()

    began = time.perf_counter()
    await asyncio.gather(*(keep_asking(began + seconds / 2) for _ in range(8)))
    capacity = len(traffic.seconds[200]) / (time.perf_counter() - began)
    print(f"Capacity, from 8 clients: {capacity:.0f} requests of {OVERLOAD_ROWS} rows a second")
    for share in (0.5, 3, 0.5):
        traffic.seconds.clear()
        began = time.perf_counter()
        await traffic.offer(traffic.large, share * capacity, seconds)
        took = time.perf_counter() - began
        print(f"At {share}x, ended after {took:.1f} s with {mebibytes(server):.0f} MiB:")
        for status, own in sorted(traffic.seconds.items()):
            median, tail = np.percentile(own, [50, 99]) * 1e3
            print(f"  {status}: {len(own) / took:.0f} a second, median {median:.0f} ms, ", end="")
            print(f"p99 {tail:.0f} ms", flush=True)
        if set(traffic.seconds) == {200} and share > 1:
            traffic.faults["no load was shed"] += 1
        if set(traffic.seconds) != {200} and share < 1:
            traffic.faults["load was shed below the capacity"] += 1


async def run(given: argparse.Namespace, models: list[Model], folder: Path) -> Counter[str]:
    publish(1, models, folder)
    with started(*TPUREC, "serve", folder) as server:
        server.wait_until_ready()
        traffic = Traffic(server, read_cells(given.criteo), models)
        if given.seconds:
            await soak(
                traffic, server, lambda n: publish(n, models, folder), given.rate, given.seconds
            )
        if given.overload_seconds:
            await overload(traffic, server, given.overload_seconds)
        traffic.rest.close()
        await traffic.grpc.close()
    print(f"The largest of {traffic.versions.total():,} scores' errors: {traffic.worst:.1e}")
    return traffic.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteo", type=Path, help="a log in Criteo's layout")
    parser.add_argument("--seconds", type=float, default=600, help="of mixed load; 0 skips it")
    parser.add_argument("--rate", type=float, default=50, help="its requests a second")
    parser.add_argument("--overload-seconds", type=float, default=10, help="0 skips the overload")
    parser.add_argument("--models", type=Path, help="a folder that keeps them for the next run")
    given = parser.parse_args()
    # Each request that waits holds a connection, in both processes.
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with tempfile.TemporaryDirectory() as scratch:
        models = [trained(given.criteo, given.models or Path(scratch), seed) for seed in range(3)]
        gap = min(np.median(np.abs(models[n].scores - models[n - 1].scores)) for n in range(3))
        print(f"The versions' scores differ by a median of at least {gap:.3f}.", flush=True)
        faults = uvloop.run(run(given, models, Path(scratch) / "versions"))
    if faults:
        sys.exit("\n".join(f"{count} x {fault}" for fault, count in faults.most_common(20)))
    print("No score was wrong, and no good request failed.")


if __name__ == "__main__":
    main()
