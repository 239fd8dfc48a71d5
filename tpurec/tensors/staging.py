"""A step is captured and prepared on the CPU, even when its model or batch is on "tpu"."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from tpurec.compat.pytree import tree_map

CPU = torch.device("cpu")


def to_host(value: Any) -> Any:
    """A tensor or a `KeyedJaggedTensor`, on the CPU if it was on "tpu"."""
    if getattr(value, "is_cpu", False):
        return value
    device = value.device if isinstance(value, torch.Tensor) else value.device()
    return value.to(CPU) if device.type == "tpu" else value


def on_the_cpu(function: object, arguments: Any, outside_capture: Callable[..., object]) -> Any:
    """The arguments of a traced call, with the CPU in place of "tpu", for constant tensors too."""

    def move(value: object) -> object:
        if type(value) is torch.Tensor and value.device.type == "tpu":
            return outside_capture(value.cpu)
        names_tpu = isinstance(value, str | torch.device) and str(value) in ("tpu", "tpu:0")
        return CPU if names_tpu else value

    is_affected = hasattr(torch, "tpu") and function is not torch.device
    return tree_map(move, arguments) if is_affected else arguments


def autocast_dtype() -> torch.dtype | None:
    for device in ("tpu", "cpu") if hasattr(torch, "tpu") else ("cpu",):
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return None


def autocasting_on_cpu() -> contextlib.AbstractContextManager[object]:
    """Makes an autocast block for "tpu" apply to the CPU tensors that stand for the device's."""
    if not hasattr(torch, "tpu") or not torch.is_autocast_enabled("tpu"):
        return contextlib.nullcontext()
    return torch.autocast("cpu", autocast_dtype())
