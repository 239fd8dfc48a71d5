"""What a mesh's programs are made for, and which kernels and exchange serve it.

`target_of` alone decides whether that is a TPU, and of which kind. The TPU may be attached,
described by `describe_tpu`, or emulated on CPU devices under TPUREC_EMULATE.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.topologies import GENERATIONS, Generation

_MOST_RAGGED_V5E_CHIPS = 16
"""Larger v5e slices have limited ICI routing, where libtpu has no ragged all-to-all."""

_forced: ContextVar["Backend | None"] = ContextVar("backend", default=None)


class Target(NamedTuple):
    """The devices of a mesh.

    `platform` is what XLA compiles for. `tpu_kind` is JAX's name of the TPU that tables are planned
    and laid out for, or None. If that is on another platform, the TPU's own calls are emulated.
    """

    platform: str
    tpu_kind: str | None

    @property
    def generation(self) -> Generation | None:
        return next((g for g in GENERATIONS.values() if self.tpu_kind in g.device_kinds), None)


class Backend(NamedTuple):
    """The kernels and exchange of one stack. `kernels` is "pallas", "numba" or "xla"."""

    kernels: str
    ragged: bool


PLAIN_XLA = Backend("xla", ragged=False)


def first_device(mesh: Mesh | AbstractMesh) -> Any:
    return mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device


def target_of(mesh: Mesh | AbstractMesh) -> Target:
    device = first_device(mesh)
    if device.platform == "tpu":
        return Target("tpu", device.device_kind)
    emulated = _switch("TPUREC_EMULATE", "0", "1", *GENERATIONS)
    kind = GENERATIONS[emulated].device_kinds[0] if emulated in GENERATIONS else None
    return Target(device.platform, kind)


def is_attached(mesh: Mesh | AbstractMesh) -> bool:
    """Whether programs can run on it, and not only be lowered or compiled."""
    device = first_device(mesh)
    return isinstance(mesh, Mesh) and (device.platform != "tpu" or device in jax.devices())


def check_attached(mesh: Mesh | AbstractMesh) -> None:
    if not is_attached(mesh):
        raise ValueError(
            "These devices are only described, so they hold no values and run nothing. Build the "
            "tables on the meta device, and call step.lower in place of the step."
        )


def switches() -> tuple[str, str, bool]:
    """Those that all processes must set alike."""
    return kernels_switch(), exchange_switch(), sparsecore.is_switched_off()


@contextlib.contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Tables that are laid out in this block get `backend`, unchecked, whatever the switches."""
    token = _forced.set(backend)
    try:
        yield
    finally:
        _forced.reset(token)


def forced_backend() -> Backend | None:
    return _forced.get()


def kernels_switch() -> str:
    return _switch("TPUREC_KERNELS", "auto", "xla", "pallas")


def exchange_switch() -> str:
    return _switch("TPUREC_EXCHANGE", "auto", "padded", "ragged")


def choose_backend(mesh: Mesh | AbstractMesh) -> Backend:
    """What the switches ask for, or else what suits the target."""
    if forced := forced_backend():
        return forced
    target, kernels, exchange = target_of(mesh), kernels_switch(), exchange_switch()
    if kernels == "auto":
        kernels = "pallas" if target.tpu_kind else "numba" if target.platform == "cpu" else "xla"
    if exchange != "auto":
        return Backend(kernels, exchange == "ragged")
    is_limited = target.generation is GENERATIONS["v5e"] and mesh.size > _MOST_RAGGED_V5E_CHIPS
    return Backend(kernels, target.tpu_kind is not None and not is_limited)


def _switch(name: str, default: str, *others: str) -> str:
    value = os.environ.get(name, "").lower() or default
    if value not in (default, *others):
        choices = ", ".join(map(repr, (default, *others)))
        raise ValueError(f"{name} is {os.environ[name]!r}; set it to one of {choices}.")
    return value
