"""TPU slices that are described to the compiler rather than attached."""

import importlib.util
import math
import os
import warnings

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice

from tpurec.embeddings.runtime.mesh import Devices
from tpurec.machine import has_tpu
from tpurec.planners.spec.topologies import parse_slice


def describe_tpu(name: str, *, lower_only: bool = False) -> Devices:
    """The devices of a slice such as `v5p-8`. Programs compile for them, but cannot run.

    Args:
        lower_only: give abstract devices, which need no libtpu. Programs are lowered for them to
            StableHLO, and cannot be compiled.

    Example:
        >>> [device.device_kind for device in describe_tpu("v5e-4", lower_only=True)]
        ['TPU v5 lite', 'TPU v5 lite', 'TPU v5 lite', 'TPU v5 lite']
    """
    generation, shape = parse_slice(name)
    if not lower_only and importlib.util.find_spec("libtpu") is None:
        raise ImportError(
            "Compiling for TPU needs libtpu; install tpurec with its [tpu] extra. Lowering does "
            "not: use `tpurec plan --stablehlo`, or describe_tpu(name, lower_only=True)."
        )
    if not (lower_only and jax.config.jax_platforms):  # a pod that is to be used needs the server
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if not jax.config.jax_platforms:  # jax has read JAX_PLATFORMS already
        jax.config.update("jax_platforms", "cpu")
        if has_tpu():
            warnings.warn(
                "describe_tpu keeps JAX off this host's TPU, unless JAX has been used already. To "
                "train on it in this process too, set JAX_PLATFORMS=tpu,cpu.",
                stacklevel=2,
            )
    if lower_only:
        cores = generation.name_count_per_chip // generation.devices_per_chip
        device = AbstractDevice(generation.device_kinds[0], cores, "tpu")
        return (device,) * (math.prod(shape) * generation.devices_per_chip)
    for variable, value in {
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": name.lower().replace("v5e", "v5litepod"),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }.items():
        os.environ.setdefault(variable, value)
    slice_name = f"{generation.name}:{'x'.join(map(str, shape))}"
    # A rented v4 chip is one device, but by default libtpu describes its two cores apart.
    options = {"chip_config_name": "megacore"} if generation.name == "v4" else {}
    return tuple(topologies.get_topology_desc(slice_name, "tpu", **options).devices)
