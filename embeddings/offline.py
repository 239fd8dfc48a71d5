"""TPU slices that are described to the compiler rather than attached."""

import importlib.util
import os

import jax
from jax.experimental import topologies

from tpurec.embeddings.mesh import Devices
from tpurec.planners.topologies import parse_slice


def describe_tpu(name: str) -> Devices:
    """The devices of a slice such as `v5p-8`. Programs compile for them, but cannot run."""
    generation, shape = parse_slice(name)
    if importlib.util.find_spec("libtpu") is None:
        raise ImportError("Compiling for TPU needs libtpu; install tpurec with its [tpu] extra.")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if not jax.config.jax_platforms:  # jax has read JAX_PLATFORMS already
        jax.config.update("jax_platforms", "cpu")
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
