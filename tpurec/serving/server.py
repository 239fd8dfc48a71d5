"""Runs a service on its two ports until the process is told to stop."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator

import uvloop

from tpurec.serving.grpc_server import GrpcServer, address
from tpurec.serving.http_server import HttpServer
from tpurec.serving.service import Service
from tpurec.serving.versions import Watcher
from tpurec.training.notes import say


def run(
    service: Service,
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int = 8001,
    watcher: Watcher | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, and then finish what has been accepted.

    This takes over the process: its signals, its garbage collector and its switching of threads.
    Without a `watcher`, give the service its model first.
    """
    if not watcher:
        freeze_objects()
    # Requests free their objects by reference count, so collections can be rare.
    gc.set_threshold(20_000)
    # The scoring thread asks for the GIL after each native call, and would wait 5 ms each time.
    sys.setswitchinterval(0.0005)
    uvloop.run(_serve(service, host, port, grpc_port, watcher))
    if watcher and watcher.is_loading:
        os._exit(0)  # a load cannot be interrupted, and the compiler aborts if Python ends first


def freeze_objects() -> None:
    """Hide all objects so far from the collector, whose walk over torch's would stall requests."""
    gc.collect()
    gc.freeze()


@contextlib.asynccontextmanager
async def listening(
    service: Service, host: str, port: int, grpc_port: int
) -> AsyncIterator[tuple[int, int]]:
    """Yields the REST and gRPC ports. The end of the block drains them."""
    if not host:
        raise ValueError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    http, grpc = HttpServer(service), GrpcServer(service)
    try:
        yield await http.start(host, port), await grpc.start(host, grpc_port)
    finally:
        service.is_draining = True
        unfinished, _ = await asyncio.gather(http.stop(), grpc.stop())
        if unfinished:
            say(f"Dropped {unfinished:,} request(s) that outlasted --drain-seconds.")
        service.batcher.close()


async def _serve(
    service: Service, host: str, port: int, grpc_port: int, watcher: Watcher | None
) -> None:
    loop, ending, stopped = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    failures: list[BaseException] = []

    def watch(watcher: Watcher) -> None:
        try:
            watcher.run(stopped)
        except BaseException as error:
            failures.append(error)
            loop.call_soon_threadsafe(ending.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, ending.set)
    async with listening(service, host, port, grpc_port) as (port, grpc_port):
        say(f"REST is at http://{address(host, port)}, and gRPC at {address(host, grpc_port)}.")
        if watcher:
            threading.Thread(None, watch, "tpurec-versions", [watcher], daemon=True).start()
        await ending.wait()
        stopped.set()
        if failures:
            raise failures[0]
        say("Stopping, once the accepted requests are answered.")
