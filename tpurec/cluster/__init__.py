"""`tpurec.init`: joins the processes of one job, and sees them out."""

import atexit
import ipaddress
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist

from tpurec.device import has_tpu
from tpurec.embeddings import processes, shares
from tpurec.embeddings.mesh import devices_present, make_mesh, replicated

_POD_PORT = "8476"

_FIRST_BYTES = 1024
"""A message up to this size, as those of a step are, takes one collective."""

_MEETING_SECONDS = 30

_GRACE = timedelta(seconds=5)
"""How long a failed process waits for the others to report the same error."""


def init(timeout: timedelta = timedelta(minutes=30)) -> None:
    """Join the processes of a TPU pod or of `torchrun`, for JAX and for `torch.distributed`.

    It does nothing in a lone process, or a second time. It must come before JAX is first used. A
    process group that exists already is kept; otherwise one is made, on gloo.

    Args:
        timeout: how long to wait for a process that is alive but does not come.
    """
    if processes.count() > 1:
        return
    if not dist.is_initialized():
        _describe_pod()
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return
    elif dist.get_world_size() == 1:
        return
    address = os.environ.get("MASTER_ADDR", "")
    is_loopback = bool(address) and ipaddress.ip_address(socket.gethostbyname(address)).is_loopback
    if is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=timeout)
    channel = _Channel(timeout)
    group = processes.Group(
        dist.get_rank(), dist.get_world_size(), channel.all_gather, channel.all_come
    )
    processes.join(group)
    try:
        if not jax.distributed.is_initialized():
            _start_jax(address or socket.gethostname(), is_loopback)
        everyone = processes.gather("join", (jax.process_index(), socket.gethostname()))
    except BaseException:
        processes.join(processes.ALONE)
        raise
    indices, hosts = zip(*everyone, strict=True)
    processes.join(
        group._replace(jax_indices=indices, size_on_this_host=hosts.count(hosts[group.rank]))
    )
    atexit.register(_leave, channel)  # after JAX's own handler, so that it runs first
    if jax.default_backend() == "cpu":
        _prepare_cpu_collectives()


def _describe_pod() -> None:
    """Set torchrun's variables from what a pod's hosts are told."""
    if "WORLD_SIZE" in os.environ:
        return
    hosts = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    if len(hosts) > 1 and "MEGASCALE_NUM_SLICES" not in os.environ:
        address, count, rank = hosts[0], len(hosts), os.environ["TPU_WORKER_ID"]
    elif has_tpu():
        from jax._src.clusters import ClusterEnv  # which asks the VM's metadata server

        unset: Any = (None,) * 5
        address, count, rank, _ = ClusterEnv.auto_detect_unset_distributed_params(*unset, 300)  # type: ignore[assignment, call-arg]
    else:
        return
    if count and count > 1:
        os.environ.update(MASTER_ADDR=address.split(":")[0], WORLD_SIZE=str(count), RANK=str(rank))
        os.environ.setdefault("MASTER_PORT", _POD_PORT)
        os.environ.setdefault("LOCAL_RANK", "0")


def _start_jax(address: str, is_loopback: bool) -> None:
    from jax._src import xla_bridge

    with processes.before_exchange():
        if xla_bridge.backends_are_initialized():
            raise RuntimeError(
                "JAX has been used already, so it cannot join the other processes. Call "
                "tpurec.init() at the start of the program."
            )
    address, interfaces = ("127.0.0.1",) * 2 if is_loopback else (address, "[::]")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    port = processes.from_first("choose a port", free_port)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        f"{address}:{port}",
        processes.count(),
        processes.rank(),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{interfaces}:{port}",
    )
    if is_loopback:
        _keep_cpu_collectives_on_loopback()


def _keep_cpu_collectives_on_loopback() -> None:
    """JAX has no setting for this, and listens wherever the host's name leads."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, "127.0.0.1"))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _prepare_cpu_collectives() -> None:
    # Messages are tagged by the executable's fingerprint, so processes hang unless theirs are
    # equal. Source lines are part of it, and one from the disk's cache has another.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_enable_compilation_cache", False)
    # Gloo announces its connections on stdout, where a command's JSON goes.
    mesh = make_mesh(devices_present())
    sys.stdout.flush()
    with open(os.dup(1), "w") as stdout, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            ones = shares.split(np.ones(mesh.size, np.float32), mesh)
            jax.jit(jax.numpy.sum, out_shardings=replicated(mesh))(ones).block_until_ready()
        finally:
            os.dup2(stdout.fileno(), 1)


class _Channel:
    """A gloo group apart from the program's own, which it may use or destroy as it likes."""

    def __init__(self, timeout: timedelta) -> None:
        self._store = store = dist.PrefixStore("tpurec", dist.distributed_c10d._get_default_store())
        self._exchanges = 0
        self.timeout, self._rank, self._size = timeout, dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)

    def all_gather(self, message: bytes) -> list[bytes]:
        self._exchanges += 1
        head = len(message).to_bytes(8, "little") + message[: _FIRST_BYTES - 8]
        heads = np.empty((self._size, _FIRST_BYTES), np.uint8)
        sent = _tensor(head.ljust(_FIRST_BYTES, b"\0"))
        self._wait(self._group.allgather([list(map(torch.from_numpy, heads))], [sent]))
        messages = []
        for rank, received in enumerate(heads):
            size = int(received[:8].view("<i8")[0])
            if size > _FIRST_BYTES - 8:
                whole = _tensor(message if rank == self._rank else size)
                self._wait(self._group.broadcast(whole, rank))
                messages.append(whole.numpy().tobytes())
            else:
                messages.append(received[8 : 8 + size].tobytes())
        return messages

    def all_come(self) -> bool:
        key, deadline = f"meeting {self._exchanges}", time.monotonic() + _MEETING_SECONDS
        self._store.add(key, 1)
        while (
            not (is_full := self._store.add(key, 0) >= self._size) and time.monotonic() < deadline
        ):
            time.sleep(0.002)
        # The first to decide does so for all.
        return self._store.compare_set(f"{key} held", "", str(is_full)) == b"True"

    def _wait(self, work: Any) -> None:
        try:
            work.wait(self.timeout)
        except RuntimeError as error:
            raise ConnectionError(
                f"Process {self._rank} has lost another process of the job, which has stopped or "
                f"does not answer. Restart the job from its last checkpoint. ({error})"
            ) from None


def _tensor(content: bytes | int) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _leave(channel: _Channel) -> None:
    """JAX would wait minutes at its last barrier for a process that is gone, or still at work."""
    has_failed = hasattr(sys, "last_value")
    if has_failed:
        channel.timeout = _GRACE
    try:
        processes.gather("exit", None)
    except Exception as error:
        if not has_failed:
            print(error, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
