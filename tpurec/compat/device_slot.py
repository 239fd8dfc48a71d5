"""What a device that is written in Python needs of torch's one slot for a custom device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import backend_registration

_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    """What torch's C++ side asks, even for a `torch.distributed.barrier` on the CPU."""

    def is_built(self) -> bool:
        return True

    def is_available(self) -> bool:
        return vars(torch)["tpu"].is_available()

    def has_primary_context(self, index: int) -> bool:
        return vars(torch)["tpu"].is_initialized()


def is_free() -> bool:
    return torch._C._get_privateuse1_backend_name() == "privateuseone"


def take(module: ModuleType) -> None:
    """Name the slot "tpu", and make `module` be `torch.tpu`."""
    torch.utils.rename_privateuse1_backend("tpu")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("tpu", module)
    torch._C._acc.register_python_privateuseone_hook(_Hooks())


def answer_as_accelerator(generator: torch.Generator) -> None:
    """Serve two calls that trainers make, for which torch wants an allocator and hooks in C++."""
    for module in (torch.accelerator, torch.accelerator.memory):
        vars(module)["empty_cache"] = lambda: None  # torch holds no memory of ours
    vars(torch._C)["_accelerator_getDefaultGenerator"] = lambda index: generator


def register_guard() -> None:
    """Give torch what it switches devices and streams with. There is one of each."""
    guard = backend_registration._DummyDeviceGuard()
    torch._C._acc.register_python_privateuseone_device_guard(guard)


def without_autocast() -> AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def kernel_of(op: OpOverload, key: str) -> Callable[..., object]:
    """The operator as it runs for another dispatch key, such as "CPU"."""
    chosen = torch._C._dispatch_key_parse(key)
    return lambda *args, **kwargs: op._op_dk(chosen, *args, **kwargs)


def is_plain(x: Tensor) -> bool:
    """Whether it is neither on the meta device nor of a class with `__torch_dispatch__`."""
    keys = torch._C._dispatch_keys(x)
    return not (keys.has(DispatchKey.Python) or keys.has(DispatchKey.Meta))


def print_as(convert: Callable[[Tensor], Tensor]) -> None:
    """From now on, the values that a tensor prints are those of `convert(tensor)`."""
    format_values = torch._tensor_str._tensor_str
    vars(torch._tensor_str)["_tensor_str"] = lambda x, indent: format_values(convert(x), indent)
