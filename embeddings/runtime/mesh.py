"""The devices that tables are sharded over."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.targets import first_device, is_attached, target_of
from tpurec.machine import host_memory_bytes
from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.topologies import HEADROOM, HOST_SHARE, Topology

AXIS = "devices"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()

Devices = tuple[Any, ...]

_chosen: ContextVar[Devices | None] = ContextVar("devices", default=None)


@contextlib.contextmanager
def use_devices(devices: int | Sequence[Any]) -> Iterator[None]:
    """Collections and plans made in this block use these JAX devices, or the first so many.

    With several processes, each gives an equal share of them.

    Example:
        >>> import torchrec, tpurec
        >>> table = torchrec.EmbeddingBagConfig(100, 4, name="t", feature_names=["item"])
        >>> with tpurec.use_devices(1):
        ...     tpurec.plan(tpurec.EmbeddingBagCollection([table])).topology.num_devices
        1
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
        if count > 1 and devices < len(present) and target_of(make_mesh(present)).tpu_kind:
            raise ValueError(
                f"A pod works with all of its {len(present)} devices, not {devices}: a part of "
                "each host's chips would not be neighbours. Leave the number of devices out."
            )
        devices = [d for at, d in enumerate(present) if at % each < devices // count]
    token = _chosen.set(tuple(devices))
    try:
        yield
    finally:
        _chosen.reset(token)


def use_devices_of_each(count: int | None) -> contextlib.AbstractContextManager[None]:
    """As a command's --devices: so many of each process, or else all."""
    return use_devices(count * processes.count() if count else devices_present())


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
    if isinstance(devices[0], AbstractDevice):
        return _abstract_mesh(devices)
    check_one_slice({getattr(device, "slice_index", 0) for device in devices if _is_tpu(device)})
    if processes.count() > 1:
        each = len(devices) // processes.count()
        expected = [index for index in processes.group().jax_indices for _ in range(each)]
        if [device.process_index for device in devices] != expected:
            raise ValueError(
                "The devices must be equally many of each process, in the order of the ranks, "
                f"but they are {list(devices)}."
            )
    return Mesh(devices, (AXIS,))


def _is_tpu(device: Any) -> bool:
    return device.platform == "tpu"  # GPUs have a `slice_index` too, one for each host


def check_one_slice(slices: Sized) -> None:
    if len(slices) > 1:
        raise NotImplementedError(
            f"The job spans {len(slices)} TPU slices, and tables are sharded over one: their "
            "exchanges cannot cross slices. Use one larger slice."
        )


def _abstract_mesh(devices: Devices) -> Any:
    """It serves as a mesh wherever a program is only traced and lowered."""
    return AbstractMesh((len(devices),), (AXIS,), (AxisType.Auto,), abstract_device=devices[0])


def devices_of(mesh: Mesh) -> Devices:
    """The inverse of `make_mesh`."""
    return tuple(mesh.devices.flat) if isinstance(mesh, Mesh) else (first_device(mesh),) * mesh.size


def lower(program: jax.stages.Wrapped, mesh: Mesh, *operands: object) -> jax.stages.Lowered:
    """Lower a jitted function for the mesh's devices, even if they are abstract."""
    if isinstance(mesh, Mesh):
        return program.lower(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return program.trace(*operands).lower(lowering_platforms=(platform(mesh),))


def by_rows(
    sharding: NamedSharding, rank: int, tiling: tuple[tuple[int, ...], ...] | None = None
) -> Any:
    """`sharding` with a row-major layout. JAX takes no layout for abstract devices."""
    if isinstance(sharding.mesh, AbstractMesh):
        return sharding
    return Format(Layout(tuple(range(rank)), tiling), sharding)


def own_mesh(mesh: Mesh) -> Mesh:
    """This process's part of `mesh`."""
    return mesh if processes.count() == 1 else Mesh(mesh.local_devices, (AXIS,))


def platform(mesh: Mesh) -> str:
    return first_device(mesh).platform


def sharded(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, SHARDED)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, REPLICATED)


def on_each_device(
    function: Callable[..., object], mesh: Mesh, in_specs: Any = SHARDED
) -> Callable[..., Any]:
    """Map `function` over the devices' shares of its arguments, by default split on axis 0."""
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=SHARDED, check_vma=False)


def topology_of(mesh: Mesh) -> Topology:
    target, count = target_of(mesh), mesh.size
    if target.generation and not is_attached(mesh):
        return _with_usable_sparsecores(target.generation.topology(count))
    memory, ram = device_memory_bytes(mesh), host_bytes_per_device(mesh)
    if target.generation:
        listed = target.generation.topology(count)
        own = replace(listed, host_bytes=min(listed.host_bytes, int(HOST_SHARE * ram)))
        if target.platform != "tpu" and memory < own.hbm_bytes:  # an emulation has no more
            own = replace(own, hbm_bytes=memory, headroom_bytes=int(HEADROOM * memory))
        return _with_usable_sparsecores(own)
    topology = Topology(
        f"{target.platform}-{count}",
        count,
        memory,
        _devices_on_this_host(mesh),
        host_bytes=0 if target.platform == "cpu" else ram // 2,
        generation=target.platform,
    )
    if target.platform != "tpu":
        return topology
    warnings.warn(
        f"tpurec has no figures for {target.tpu_kind!r}. It plans by the memory that the devices "
        "report, without SparseCore, and its estimates of time mean little.",
        stacklevel=2,
    )
    return replace(topology, headroom_bytes=int(HEADROOM * memory))


def device_memory_bytes(mesh: Mesh) -> int:
    """Of one attached device. CPU devices share their host's."""
    if platform(mesh) != "cpu":
        return mesh.local_devices[0].memory_stats()["bytes_limit"]
    return host_bytes_per_device(mesh)


def host_bytes_per_device(mesh: Mesh) -> int:
    return host_memory_bytes() // _devices_on_this_host(mesh)


def _devices_on_this_host(mesh: Mesh) -> int:
    return mesh.size // processes.count() * processes.group().size_on_this_host


def _with_usable_sparsecores(topology: Topology) -> Topology:
    if topology.sparsecores and sparsecore.is_switched_off():
        return replace(topology, sparsecores=0)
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
    target = target_of(mesh)
    cores = target.generation.sparsecores if target.generation else 0
    for path in (own.table.path for own in placements if own.engine == "sparsecore"):
        planned = f"Table {path!r} is planned for SparseCore, but"
        if sparsecore.is_switched_off():
            raise ValueError(f"{planned} TPUREC_SPARSECORE is 0. Plan again with that set.")
        if target.tpu_kind and not cores:
            raise ValueError(
                f"{planned} tpurec can use none on {target.tpu_kind}. Plan again for the devices "
                "present."
            )
        if reason := why_no_sparsecore_library():
            raise ImportError(f"{planned} {reason}")
    return cores if target.tpu_kind else plan.topology.sparsecores
