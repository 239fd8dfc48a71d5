"""Starts torch's store and gloo on one address of each host, and explains what blocks them."""

import contextlib
import os
import resource
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch.distributed as dist

PROBE_SECONDS = 10
PATIENCE_SECONDS = 60


def resolve(host: str, timeout: timedelta) -> str:
    """On GKE a pod's name exists only once that pod is up, so this keeps trying."""
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            return socket.gethostbyname(host)
        except socket.gaierror as error:
            if time.monotonic() >= deadline:
                raise ConnectionError(
                    f"Process 0's host, {host!r}, has had no address for {timeout} ({error}). "
                    "Check MASTER_ADDR or TPU_WORKER_HOSTNAMES."
                ) from None
            time.sleep(1)


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Process 0 cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}. Set "
            "MASTER_ADDR to an address of its host, and MASTER_PORT or JAX_COORDINATOR_PORT to a "
            "free port.",
        ) from None


def serve_store(listener: socket.socket, timeout: timedelta) -> dist.Store:
    """Torch's own server would listen on every interface. Later ones on this port share it."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def open_store(rank: int, host: str, port: int, timeout: timedelta) -> dist.Store:
    """The store that process 0 or torchrun serves."""
    address = resolve(host, timeout)
    if rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(address, port, timeout=timeout)
    return serve_store(listen(address, port), timeout)


def unused_keys(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of `store` that no earlier attempt to join has left its keys in.

    Torchrun's store outlives restarts, which its agents count differently. So process 0 names the
    part, and tells each process under a key that this process has just made up.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"tpurec asks {rank}", name)
        keys = dist.PrefixStore(store.get(name).decode(), store)
        keys.add("joined", 1)
        return keys
    keys, deadline = dist.PrefixStore(name, store), time.monotonic() + timeout.total_seconds()
    while keys.add("joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all processes have come within {timeout}.")
        asked = store.multi_get([f"tpurec asks {other}" for other in range(1, size)])
        store.multi_set([key.decode() for key in asked], [name] * len(asked))  # type: ignore[attr-defined]
        time.sleep(0.05)
    return keys


def start_gloo(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> None:
    """Make torch's default process group. `host` is process 0's."""
    allow_many_sockets()
    store = unused_keys(store, rank, size, timeout)
    probe_ports(store, rank, size, own_address(resolve(host, timeout)))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def own_address(first_address: str) -> str:
    """The one that leads to process 0, unless GLOO_SOCKET_IFNAME chooses. Gloo is told to use it.

    By itself, gloo listens wherever the host's name leads.
    """
    interfaces = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    if chosen := interfaces.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return chosen[0]
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((first_address, 1))  # which sends nothing
        address = route.getsockname()[0]
    for name in (name for name, addresses in interfaces.items() if address in addresses):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    return address


def probe_ports(store: dist.Store, rank: int, size: int, address: str) -> None:
    """Each process tries a free port of the next. Behind a firewall, gloo would wait in silence."""
    with socket.create_server((address, 0)) as listener:
        store.set(f"probe {rank}", "{} {}".format(*listener.getsockname()))
        host, port = store.get(f"probe {(rank + 1) % size}").decode().split()
        try:
            socket.create_connection((host, int(port)), PROBE_SECONDS).close()
        except OSError as error:
            reason = error.strerror or "no answer"
            store.set("blocked", f"Process {rank} cannot reach {host} on port {port} ({reason}).")
        _meet(store, "probed", size)
    if store.check(["blocked"]):
        problem = store.get("blocked").decode()
        with contextlib.suppress(RuntimeError):  # the store ends once process 0 has left
            _meet(store, "told", size)
        raise ConnectionError(
            f"{problem} The hosts use free ports, so their firewall must allow all TCP among them: "
            "gcloud compute firewall-rules create tpurec --network NETWORK --allow tcp "
            "--source-ranges SUBNET_RANGE"
        )


def _meet(store: dist.Store, name: str, size: int) -> None:
    if store.add(name, 1) == size:
        store.set(f"all {name}", "")
    store.wait([f"all {name}"])


def allow_many_sockets() -> None:
    """Each gloo group holds one for every other host, and the usual limit is 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def explaining_a_wait(rank: int, size: int, place: str) -> Iterator[None]:
    advice = (
        f"Process {rank} of {size} is waiting for the others at {place}. Start the same command on "
        "every host (gcloud's --worker=all), and check that they can reach that port."
    )
    timer = threading.Timer(PATIENCE_SECONDS, print, [advice], {"file": sys.stderr, "flush": True})
    timer.daemon = True
    timer.start()
    try:
        yield
    except dist.DistError as error:
        raise ConnectionError(f"{advice} It has given up: {error!s:.200}") from None
    finally:
        timer.cancel()
