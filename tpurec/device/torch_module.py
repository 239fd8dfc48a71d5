"""`torch.tpu`: what torch asks of a device's module. One device, "tpu:0", spans the mesh."""

import contextlib
import functools
from typing import Any

import torch

from tpurec.compat.device_slot import register_guard
from tpurec.compat.fields import OpOverload
from tpurec.device.generator import generator
from tpurec.machine import is_emulated
from tpurec.machine import tpu_is_available as is_available

_initialized = False  # by this name, activation checkpointing knows to replay random numbers

aten = torch.ops.aten

FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten._efficientzerotensor.default),
    *(aten.arange.start_step, aten.full.default, aten.scalar_tensor.default),
    *(aten.tril_indices.default, aten.triu_indices.default, aten.normal.float_float),
    *(aten.randint.low, aten.randint.low_generator),
    *(op.default for op in (aten.rand, aten.randn, aten.randint, aten.randperm)),
    *(op.generator for op in (aten.rand, aten.randn, aten.randint, aten.randperm)),
]
"""The operators that may make the first tensor. Each gets a kernel of its own in `start`."""

_library = torch.library.Library("aten", "IMPL")


def allow_pinning() -> None:
    """A DataLoader pins whenever there is an accelerator. Copies to ours gain nothing from it."""
    _library.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")


@functools.cache
def _lazy_init() -> None:
    """Torch calls this before its first tensor on the device, but also for a DataLoader.

    So JAX is left alone until a tensor is made: starting it locks the chips, and cannot be undone
    to join a pod.
    """
    register_guard()
    for op in FACTORIES:
        first_tensor = torch.compiler.disable(functools.partial(_start_and_call, op))
        _library.impl(op, first_tensor, "PrivateUse1")


def _start_and_call(op: OpOverload, *args: object, **kwargs: object) -> torch.Tensor:
    start()
    return op(*args, **kwargs)


def start() -> None:
    """Register the device's kernels."""
    global _initialized
    import jax

    _lazy_init()
    if not is_emulated() and not (is_available() and jax.default_backend() == "tpu"):
        raise RuntimeError(
            'The "tpu" device needs a TPU, and JAX has none. On a TPU host, install tpurec[tpu] '
            "and leave JAX_PLATFORMS unset. Elsewhere, set TPUREC_EMULATE=1 to put it on the "
            "devices present."
        )
    import tpurec.device.kernels  # noqa: F401

    _initialized = True


def is_initialized() -> bool:
    return _initialized


def device_count() -> int:
    return int(is_available())


def current_device() -> int:
    return 0


def device(index: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: object = None) -> None:
    """Wait for all work that has been started."""
    import jax

    jax.block_until_ready(jax.live_arrays())


def manual_seed_all(seed: int) -> None:
    generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device: object = None) -> torch.Tensor:
    return generator.get_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    generator.set_state(state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return False


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    """For `torch.load`, whose own way needs an allocator."""
    if location.partition(":")[0] != "tpu":
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to("tpu").untyped_storage()


torch.serialization.register_package(9, lambda storage: None, _restore)
