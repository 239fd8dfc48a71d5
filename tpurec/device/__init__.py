"""The eager "tpu" device.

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

    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    if importlib.util.find_spec("torch_tpu") is not None:
        return
    if tpu_is_available() or not torch.accelerator.is_available():
        from tpurec.device import torch_module

        torch.utils.rename_privateuse1_backend("tpu")
        torch.utils.generate_methods_for_privateuse1_backend()
        torch._register_device_module("tpu", torch_module)
        torch._C._acc.register_python_privateuseone_hook(torch_module.Hooks())
        torch_module.allow_pinning()
