"""Registers the device's kernels with torch. Importing this does it, once for the process."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpurec.compat import device_slot
from tpurec.compat.fields import OpOverload
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.registry import LISTENERS
from tpurec.device import autocast
from tpurec.device.cells import CELLS
from tpurec.device.composites import COMPOSITES
from tpurec.device.dispatch import decompose, dispatch
from tpurec.device.fbgemm import FBGEMM
from tpurec.tensors import memory
from tpurec.tensors.conversion import to_torch

aten = torch.ops.aten

_KEY = "PrivateUse1"

# These change sizes and strides only, so torch's own kernels serve.
_METADATA_KERNELS = {
    "CPU": [
        aten._reshape_alias.default,
        aten.as_strided.default,
        aten.is_set_to.default,
        aten.unfold.default,
        aten.view.default,
        aten.view_as_complex.default,
        aten.view_as_real.default,
    ],
    "Meta": [
        aten.set_.source_Storage,
        aten.set_.source_Storage_storage_offset,
        aten.set_.source_Tensor,
    ],
}
# Torch makes these of `empty` and `copy_`, which share an array where a lowering would copy it.
_LEFT_TO_TORCH = {aten.clone.default, aten.copy.default, aten.lift_fresh_copy.default}
# Their backward operators have no decomposition, so autograd follows that of the forward one.
_DECOMPOSED_ABOVE_AUTOGRAD = [
    *CELLS,
    *FBGEMM,
    *(op.default for op in (aten.hardshrink, aten.softshrink, aten.multi_margin_loss)),
    *(getattr(aten, f"replication_pad{n}d").default for n in (1, 2, 3)),
    *(getattr(aten, f"upsample_nearest{n}d").default for n in (1, 2, 3)),
    *(getattr(aten, f"upsample_{m}d").default for m in ("linear1", "bilinear2", "trilinear3")),
]

_libraries: dict[str, torch.library.Library] = {}
_registered: set[OpOverload] = set()


def _register(op: OpOverload, kernel: Callable[..., object], key: str = _KEY) -> None:
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    _libraries[op.namespace].impl(op, torch.compiler.disable(kernel), key, allow_override=True)
    if key == _KEY:
        _registered.add(op)


def _route(op: OpOverload) -> None:
    """Send `op` to its lowering, past any generic kernel that torch has for it."""
    # A kernel of its own would cut a composite operator off from autograd.
    is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    if not (is_composite or op.is_view or op in _LEFT_TO_TORCH or op in _registered):
        _register(op, functools.partial(dispatch, op))


def _empty(
    op: OpOverload, *args: object, device: torch.device | None = None, **options: Any
) -> Tensor:
    if device is not None and device.index:
        raise ValueError(f'There is no {device}: "tpu:0" spans all devices. Use "tpu".')
    like = op(*args, **options, device="meta")
    return memory.empty(like.shape, like.stride(), like.dtype)


def _resize(x: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    if x.shape == tuple(shape) and not options:
        return x
    strides = torch.empty(shape, device="meta", **options).stride()
    return memory.restride(x, shape, strides, int(x.storage_offset()))


def _to_copy(x: Tensor, non_blocking: bool = False, **options: Any) -> Tensor:
    """Torch's own would ask for pinned memory."""
    return torch.empty_like(x, **options).copy_(x)


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    if target.device.type != "tpu":
        return target.copy_(to_torch(memory.array_of(source)))
    if source.shape != target.shape:
        source.expand(target.shape)  # raises if it does not fit
    if any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(
            "Several elements of the written-to tensor share memory. Clone it first."
        )
    if source.device.type == "tpu":
        memory.assign(target, memory.array_of(source), source.dtype)
    else:
        memory.assign(target, memory.upload(source.to(target.dtype)), target.dtype)
    return target


def _can_swap_data(x: Tensor, y: Tensor) -> bool:
    """Lets `Module.to` keep its parameters, so that tied weights and optimizers stay attached."""
    return device_slot.is_plain(x) and device_slot.is_plain(y) and x.layout == y.layout


def _install(operators: Sequence[OpOverload]) -> None:
    # Autograd counts its device threads once, perhaps before this; and a thread of its own would
    # not see `use_devices`.
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.mha.set_fastpath_enabled(False)  # fused kernels that only CPU and CUDA have
    # Torch would compile a dozen programs to choose the number of digits.
    device_slot.print_as(lambda x: x.cpu() if memory.is_on_device(x) else x)

    for key, views in _METADATA_KERNELS.items():
        for op in views:
            _register(op, device_slot.kernel_of(op, key))
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        _register(op, functools.partial(_empty, op))
    _registered.add(aten.empty_permuted.default)
    _register(aten.resize_.default, _resize)
    _register(aten._to_copy.default, _to_copy)
    _register(aten._copy_from.default, _copy)
    for key_name in (_KEY, f"Autograd{_KEY}"):
        _register(aten._has_compatible_shallow_copy_type.default, _can_swap_data, key_name)
    for op in _DECOMPOSED_ABOVE_AUTOGRAD:
        _register(op, functools.partial(decompose, op), f"Autograd{_KEY}")
    for op in operators:
        _route(op)
    LISTENERS.append(_route)
    _libraries["_"] = torch.library.Library("_", "IMPL")
    _libraries["_"].fallback(torch.compiler.disable(dispatch), _KEY)
    _libraries["_"].fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    for op in autocast.LOWER_PRECISION + autocast.FLOAT32:
        _register(op, functools.partial(autocast.cast_and_call, op), f"Autocast{_KEY}")


_install([*COMPOSITES, *LOWERINGS])
