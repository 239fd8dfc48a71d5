"""`tpurec.init`: joins the processes of one job, and sees them out."""

import atexit
import ipaddress
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import jax
import numpy as np
import torch.distributed as dist

from tpurec.cluster.channel import Channel
from tpurec.device import has_tpu
from tpurec.embeddings import processes, shares
from tpurec.embeddings.mesh import devices_present, make_mesh, replicated

_POD_PORT = "8476"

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
    address = "127.0.0.1" if is_loopback else address or socket.gethostname()
    channel = Channel(address, address if is_loopback else "", timeout)
    group = processes.Group(
        dist.get_rank(), dist.get_world_size(), channel.all_gather, channel.all_come
    )
    processes.join(group)
    try:
        if not jax.distributed.is_initialized():
            _start_jax(address, is_loopback)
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
    interfaces = address if is_loopback else "[::]"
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


def _leave(channel: Channel) -> None:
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
