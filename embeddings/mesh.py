"""The devices that tables are sharded over."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpurec.embeddings import processes
from tpurec.planners.placements import Placement
from tpurec.planners.plans import Plan
from tpurec.planners.topologies import GENERATIONS, Topology, host_memory_bytes

AXIS = "devices"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()

Devices = tuple[Any, ...]

_chosen: ContextVar[Devices | None] = ContextVar("devices", default=None)


@contextlib.contextmanager
def use_devices(devices: int | Sequence[Any]) -> Iterator[None]:
    """Collections and plans made in this block use these JAX devices, or the first so many.

    With several processes, each gives an equal share of them.
    """
    if isinstance(devices, int):
        present = devices_present()
        if not 1 <= devices <= len(present):
            raise ValueError(
                f"Asked for {devices} devices, but {len(present)} are present. For a CPU mesh, "
                "set JAX_NUM_CPU_DEVICES before the program starts."
            )
        each, count = len(present) // processes.count(), processes.count()
        if devices % count:
            raise ValueError(f"{count} processes cannot give equal shares of {devices} devices.")
        devices = [d for at, d in enumerate(present) if at % each < devices // count]
    token = _chosen.set(tuple(devices))
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_devices() -> Devices | None:
    return _chosen.get()


def devices_present() -> Devices:
    """Those of all processes, in the order of their ranks."""
    if jax.process_count() != processes.count():
        raise RuntimeError("JAX runs in several processes. Call tpurec.init() first, in each.")
    indices = processes.group().jax_indices
    return tuple(sorted(jax.devices(), key=lambda device: indices.index(device.process_index)))


def make_mesh(devices: Devices | None = None) -> Mesh:
    devices = devices or chosen_devices() or devices_present()
    if processes.count() > 1:
        each = len(devices) // processes.count()
        expected = [index for index in processes.group().jax_indices for _ in range(each)]
        if [device.process_index for device in devices] != expected:
            raise ValueError(
                "The devices must be equally many of each process, in the order of the ranks, "
                f"but they are {list(devices)}."
            )
    return Mesh(devices, (AXIS,))


def own_mesh(mesh: Mesh) -> Mesh:
    """This process's part of `mesh`."""
    return mesh if processes.count() == 1 else Mesh(mesh.local_devices, (AXIS,))


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def sharded(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, SHARDED)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, REPLICATED)


def on_each_device(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Map `function` over the devices' shares of its arguments, all split on their first axis."""
    return jax.shard_map(function, mesh=mesh, in_specs=SHARDED, out_specs=SHARDED, check_vma=False)


def topology_of(mesh: Mesh) -> Topology:
    device, count = mesh.devices.flat[0], mesh.size
    for generation in GENERATIONS.values():
        if device.device_kind in generation.device_kinds:
            return _with_usable_sparsecores(generation.topology(count))
    on_host = count // processes.count() * processes.group().size_on_this_host
    if device.platform == "cpu":
        memory = host_memory_bytes() // on_host
    else:
        memory = device.memory_stats()["bytes_limit"]
    name = f"{device.platform}-{count}"
    host_bytes = 0 if device.platform == "cpu" else host_memory_bytes() // (2 * on_host)
    return Topology(name, count, memory, on_host, host_bytes=host_bytes, generation=device.platform)


def _with_usable_sparsecores(topology: Topology) -> Topology:
    if topology.sparsecores and (reason := why_no_sparsecore_library()):
        warnings.warn(f"Planning without SparseCore, since {reason}", stacklevel=2)
        return replace(topology, sparsecores=0)
    return topology


def why_no_sparsecore_library() -> str | None:
    if importlib.util.find_spec("jax_tpu_embedding"):
        return None
    return "jax-tpu-embedding is missing. Install tpurec with its [tpu] extra, on Python 3.12."


def sparsecores_for(plan: Plan, placements: Sequence[Placement], mesh: Mesh) -> int:
    """Those of each device. Off TPU as many are emulated as the plan's topology has."""
    if platform(mesh) != "tpu":
        return plan.topology.sparsecores
    present = topology_of(mesh)
    for placement in placements:
        if placement.engine == "sparsecore" and not GENERATIONS[present.generation].sparsecores:
            raise ValueError(
                f"Table {placement.table.path!r} is planned for SparseCore, but {present.name} "
                "has none that JAX can use. Plan again for the devices present."
            )
    return present.sparsecores
