"""`tpurec.init`: joins the processes of one job, and sees them out.

The variables of torchrun or of a TPU pod come in (`hosts`). Out go torch's default process group
(`network`), JAX's distributed runtime, and the channel on which `embeddings.runtime.processes`
exchanges messages between hosts (`channel`), and within one (`neighbours`).
"""

import atexit
import os
import socket
import sys
from datetime import timedelta

import jax
import numpy as np
import torch.distributed as dist

from tpurec.cluster import hosts, network
from tpurec.cluster.channel import GlooChannel
from tpurec.cluster.tensors import register_tensors
from tpurec.compat.cluster import bind_cpu_collectives, default_store, has_jax_started
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import devices_present, make_mesh, replicated

TIMEOUT = timedelta(minutes=30)

_GRACE = timedelta(seconds=5)
"""How long a failed process waits for the others to report the same error."""


def init(timeout: timedelta = TIMEOUT) -> None:
    """Join the processes of a TPU pod or of `torchrun`, for JAX and for `torch.distributed`.

    It does nothing in a lone process, or a second time. It must come before JAX is first used. A
    process group that exists already is kept; otherwise one is made, on gloo.

    Args:
        timeout: how long to wait for a process that is alive but does not come.

    Example:
        >>> import tpurec
        >>> import torch.distributed as dist
        >>> tpurec.init()  # the first call of a script, which then runs alone or on a pod
        >>> dist.get_world_size() if dist.is_initialized() else 1
        1
    """
    if processes.count() > 1:
        return
    if not dist.is_initialized():
        _make_process_group(timeout)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    rank, size = dist.get_rank(), dist.get_world_size()
    network.allow_many_sockets()
    store = network.unused_keys(default_store(), rank, size, timeout)
    if not rank:
        store.set("host", network.resolve(_first_host(store), timeout))
    address = network.own_address(store.get("host").decode())
    network.probe_ports(store, rank, size, address)
    channel = GlooChannel(store, rank, size, timeout)
    group = processes.Group(rank, size, channel)
    register_tensors()
    processes.join(group)
    try:
        names = processes.gather("join", socket.gethostname())
        channel.link_neighbours(names)
        if not jax.distributed.is_initialized():
            _start_jax(address, timeout)
        indices = tuple(processes.gather("find the devices", jax.process_index()))
    except BaseException:
        processes.join(processes.ALONE)
        raise
    processes.join(group._replace(jax_indices=indices, size_on_this_host=names.count(names[rank])))
    atexit.register(_leave, channel)  # after JAX's own handler, so that it runs first
    if jax.default_backend() == "cpu":
        _prepare_cpu_collectives()


def _make_process_group(timeout: timedelta) -> None:
    hosts.describe_pod(int(timeout.total_seconds()))
    if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise ValueError(f"WORLD_SIZE is set, but not {name}. Set it too, or use torchrun.")
    rank, host, port = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    with network.explaining_a_wait(rank, size, f"{host}:{port}"):
        store = network.open_store(rank, host, int(port), timeout)
        network.start_gloo(store, rank, size, host, timeout)


def _first_host(store: dist.Store) -> str:
    """A group that the program made itself may have been given an address, or only a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()


def _start_jax(address: str, timeout: timedelta) -> None:
    seen = processes.gather("share out the chips", (socket.gethostname(), hosts.visible_chips()))
    sharers = [rank for rank, theirs in enumerate(seen) if theirs == seen[processes.rank()]]
    coordinator = ""
    with processes.before_exchange():
        if has_jax_started():
            raise RuntimeError(
                "JAX has been used already, so it cannot join the other processes. Call "
                "tpurec.init() at the start of the program."
            )
        hosts.refuse_sharing_a_tpu(len(sharers))
        gpus = hosts.own_gpus(sharers.index(processes.rank()), len(sharers))
        if not processes.rank():
            with network.listen(address, int(os.environ.get("JAX_COORDINATOR_PORT", 0))) as probe:
                coordinator = "{}:{}".format(*probe.getsockname())
    coordinator = processes.from_first("choose a port", coordinator)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        coordinator,
        processes.count(),
        processes.rank(),
        gpus,
        cluster_detection_method="deactivate",
        initialization_timeout=int(timeout.total_seconds()),
        coordinator_bind_address=coordinator,
    )
    bind_cpu_collectives(address)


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
            ones = global_arrays.split(np.ones(mesh.size, np.float32), mesh)
            jax.jit(jax.numpy.sum, out_shardings=replicated(mesh))(ones).block_until_ready()
        finally:
            os.dup2(stdout.fileno(), 1)


def _leave(channel: GlooChannel) -> None:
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
