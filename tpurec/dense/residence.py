"""Keeps dense tensors on the devices between steps, and brings each home when torch touches it.

While a tensor is lent, its class is one whose every operation first brings it home. So reads see
the trained value, and the next step uploads whatever was written.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding
from torch import nn

from tpurec.compat.fields import HOOK_ACCESS, shares_memory, without_torch_function
from tpurec.compat.pytree import tree_leaves
from tpurec.embeddings.runtime import global_arrays
from tpurec.embeddings.runtime.mesh import own_mesh, replicated
from tpurec.tensors.conversion import to_numpy, to_torch
from tpurec.tensors.memory import is_on_device, lend, take_back

WRITE_THROUGH_PLATFORMS = {"cpu"}
"""Where a copy is cheap enough that the tensor's own memory is kept current too."""

METADATA = HOOK_ACCESS | {
    getattr(getattr(torch.Tensor, name), access)
    for name in ("grad", "requires_grad", "shape", "dtype", "device", "is_meta")
    for access in ("__get__", "__set__")
}
"""Uses of a tensor that do not involve its values."""


@dataclass
class _DeviceCopy:
    """A lent tensor's value on the devices."""

    array: jax.Array
    home_is_stale: bool = False


class _Lent:
    """The base of the classes that a tensor has while it is lent."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in METADATA:
            with without_torch_function():
                return func(*args)
        for value in tree_leaves((args, kwargs)):
            bring_home(value)
        return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: object) -> Any:
        return bring_home(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return bring_home(self).__deepcopy__(memo)

    def __repr__(self) -> str:
        return repr(bring_home(self))


class _LentTensor(_Lent, torch.Tensor):  # type: ignore[misc]
    """A lent buffer, or optimizer state."""


class _LentParameter(_Lent, nn.Parameter):  # type: ignore[misc]
    """A lent parameter."""


_LENT: dict[type, type] = {torch.Tensor: _LentTensor, nn.Parameter: _LentParameter}
_HOME = {lent: home for home, lent in _LENT.items()}


def bring_home(tensor: Any) -> Any:
    if type(tensor) in _HOME:
        held = vars(tensor).pop("_device_copy")
        tensor.__class__ = _HOME[type(tensor)]
        if held.home_is_stale:
            _overwrite(tensor, held.array)
    return tensor


def device_value(tensor: torch.Tensor, sharding: NamedSharding) -> jax.Array:
    if is_on_device(tensor):
        local = replicated(own_mesh(sharding.mesh))  # type: ignore[arg-type]
        return global_arrays.as_copies_on(lend(tensor, local), sharding)
    held = vars(tensor).get("_device_copy")
    if held is not None and held.array.sharding == sharding:
        return held.array
    array = global_arrays.place(to_numpy(bring_home(tensor)), sharding)
    # Another tensor on the same memory, as in a held state_dict, could not be watched.
    if type(tensor) in _LENT and not shares_memory(tensor):
        vars(tensor)["_device_copy"] = _DeviceCopy(array)
        tensor.__class__ = _LENT[type(tensor)]
    return array


def set_device_value(tensor: torch.Tensor, array: jax.Array) -> None:
    if is_on_device(tensor):
        take_back(tensor, global_arrays.as_own_copies(array))
        torch.autograd.graph.increment_version(tensor)
        return
    held = vars(tensor).get("_device_copy")
    if held is None or next(iter(array.devices())).platform in WRITE_THROUGH_PLATFORMS:
        _overwrite(tensor, array)
    elif not held.home_is_stale:
        held.home_is_stale = True
        if tensor.dtype.is_floating_point:
            # `torch.tensor(x)` and TorchScript bypass the class; better NaN than an old value.
            with without_torch_function():
                tensor.detach().fill_(torch.nan)
    if held is not None:
        held.array = array


def _overwrite(tensor: torch.Tensor, array: jax.Array) -> None:
    with without_torch_function():
        home, values = tensor.detach(), array.addressable_data(0)
        if home.dtype != torch.float32 or home.is_inference():
            home.copy_(to_torch(values))
        else:  # `copy_` would leave torch's threads spinning on the cores that XLA needs next
            np.copyto(home.numpy(), values)
            torch.autograd.graph.increment_version(home)
