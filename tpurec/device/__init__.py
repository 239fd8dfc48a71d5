"""The eager "tpu" device. Torch's operators come in, and each runs as a small XLA program.

Torch has one slot for a device of this kind, and whatever takes it counts as the process's
accelerator. Claiming it here is cheap and loads no JAX; the kernels come at the first use.
"""

import importlib.util

from tpurec.machine import tpu_is_available


def autoload() -> None:
    """`import torch` calls this by entry point, in programs that may never use tpurec."""
    if tpu_is_available():
        claim()


def claim() -> None:
    """Name the slot "tpu", unless it is taken, is TorchTPU's, or would hide a GPU for nothing."""
    import torch

    from tpurec.compat import device_slot

    if not device_slot.is_free() or importlib.util.find_spec("torch_tpu") is not None:
        return
    if tpu_is_available() or not torch.accelerator.is_available():
        from tpurec.device import torch_module

        device_slot.take(torch_module)
        device_slot.answer_as_accelerator(torch_module.generator)
        torch_module.allow_pinning()
