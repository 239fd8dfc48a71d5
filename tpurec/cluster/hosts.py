"""Finds the other hosts of a TPU pod, and which chips of its own host this process takes."""

import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import torch

from tpurec.compat.cluster import detect_pod
from tpurec.embeddings.runtime.mesh import check_one_slice
from tpurec.machine import has_tpu

POD_PORT = "8476"
"""One of the few that the firewall rule made for a TPU opens."""


class Pod(NamedTuple):
    """A pod as one of its hosts sees it: the address of the first, their number, and its rank."""

    first_host: str
    hosts: int
    rank: int


def may_use(*platforms: str) -> bool:
    """Whether JAX_PLATFORMS lets JAX use one of these. This does not start JAX."""
    allowed = jax.config.jax_platforms
    return not allowed or bool(set(platforms) & set(allowed.split(",")))


def describe_pod(timeout_seconds: int) -> None:
    """Set torchrun's variables from what a pod's hosts are told, unless they are set."""
    check_one_slice(range(int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)))
    if "WORLD_SIZE" in os.environ:
        return
    if hosts := _listed_hosts():
        pod = _listed_pod(hosts)
    elif has_tpu() and may_use("tpu") and "TPU_SKIP_MDS_QUERY" not in os.environ:
        pod = _ask_jax(timeout_seconds)
    else:
        return
    if pod and pod.hosts > 1:
        address = pod.first_host.strip().split(":")[0]
        os.environ.update(MASTER_ADDR=address, WORLD_SIZE=str(pod.hosts), RANK=str(pod.rank))
        os.environ.setdefault("MASTER_PORT", POD_PORT)
        os.environ.setdefault("LOCAL_RANK", "0")


def _listed_hosts() -> list[str]:
    """From the variables that JAX reads on GKE, in its order. Kaggle lists one host, "local"."""
    file = os.environ.get("TPU_PROCESS_ADDRESSES_PATH")
    texts = map(os.environ.get, ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES"))
    text = Path(file).read_text() if file else next(filter(None, texts), "")
    return [host for host in text.split(",") if host.strip()]


def _listed_pod(hosts: list[str]) -> Pod | None:
    if len(hosts) == 1:
        return None
    rank = os.environ.get("TPU_WORKER_ID", "")
    if not rank.isdecimal() or int(rank) >= len(hosts):
        raise ValueError(
            f"The pod has {len(hosts)} hosts, but TPU_WORKER_ID is {rank or 'not set'}. Set it to "
            f"this host's place among them, from 0 to {len(hosts) - 1}."
        )
    return Pod(hosts[0], len(hosts), int(rank))


def _ask_jax(timeout_seconds: int) -> Pod | None:
    """On a TPU VM, it asks the metadata server."""
    try:
        first_host, hosts, rank = detect_pod(timeout_seconds)
    except OSError as error:
        warnings.warn(
            f"The metadata server gave no answer ({type(error).__name__}), so this host is taken "
            "to be alone. On a pod, set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID. On a lone host, "
            "TPU_WORKER_HOSTNAMES=localhost spares the question.",
            stacklevel=4,
        )
        return None
    return Pod(first_host, hosts, rank or 0) if first_host and hosts else None


def visible_chips() -> list[str | None]:
    """Processes of one host that are equal in this see the same chips."""
    names = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    return list(map(os.environ.get, names))


def refuse_sharing_a_tpu(processes: int) -> None:
    """`processes` are those of this host that see the same chips."""
    if processes > 1 and has_tpu() and may_use("tpu"):
        raise ValueError(
            f"{processes} processes run on this TPU host, but one process drives all of its chips. "
            "Start one on each host: `python train.py`, or `torchrun --nproc-per-node 1`."
        )


def own_gpus(place: int, processes: int) -> Sequence[int] | None:
    """One for the process at `place` among those that see the same GPUs. A lone one takes all.

    Left alone, JAX opens every GPU in every process, and claims three quarters of each.
    """
    if processes == 1 or "JAX_LOCAL_DEVICE_IDS" in os.environ or not (gpus := _count_gpus()):
        return None
    if processes > gpus:
        raise ValueError(
            f"{processes} processes run on this host, which has {gpus} GPU(s). Start at most one "
            f"for each: `torchrun --nproc-per-node {gpus}`."
        )
    return [place]  # the one that a script gives to torch as well, by LOCAL_RANK


def _count_gpus() -> int:
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    has_plugin = any("cuda" in name for name in plugins)
    return torch.cuda.device_count() if has_plugin and may_use("cuda", "gpu") else 0
