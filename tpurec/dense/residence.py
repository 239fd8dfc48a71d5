"""Keeps dense tensors on the devices between steps, and brings each home when torch touches it.

While a tensor is lent, its class is one whose every operation first brings it home. So reads see
the trained value, and the next step uploads whatever was written. A few functions, such as
`torch.tensor`, bypass the class. They find the devices' own memory on the CPU, and NaN elsewhere.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding
from torch import nn

from tpurec.compat.fields import (
    HOOK_ACCESS,
    has_foreign_memory,
    is_fused,
    is_held_outside_python,
    shares_memory,
    without_torch_function,
)
from tpurec.compat.pytree import tree_leaves
from tpurec.embeddings.runtime import background, global_arrays
from tpurec.embeddings.runtime.mesh import own_mesh, platform, replicated
from tpurec.tensors.conversion import to_numpy, to_torch
from tpurec.tensors.memory import is_on_device, lend, take_back
from tpurec.tensors.sharing import SharedMemory

HOST_PLATFORMS = {"cpu"}
"""Those whose arrays are in the host's memory."""

METADATA = HOOK_ACCESS | {
    getattr(getattr(torch.Tensor, name), access)
    for name in ("grad", "requires_grad", "shape", "dtype", "device", "is_meta")
    for access in ("__get__", "__set__")
}
"""Uses of a tensor that do not involve its values."""


@dataclass
class _DeviceCopy:
    """A lent tensor's value on the devices, if it has been sent there."""

    array: jax.Array | None = None
    is_lent: bool = True
    has_changed: bool = False
    home_is_stale: bool = False
    shared: SharedMemory | None = None

    def update(self, tensor: torch.Tensor, array: jax.Array, is_on_cpu: bool) -> None:
        if is_on_cpu and not self.has_changed:
            self.shared = SharedMemory.of(tensor, array)
        if self.shared is not None:
            self.shared.follow(array)
        elif is_on_cpu:  # such as a count in int64
            _overwrite(tensor, array)
        elif not self.has_changed and tensor.dtype.is_floating_point:
            with without_torch_function():
                tensor.detach().fill_(torch.nan)
        self.array, self.has_changed, self.home_is_stale = array, True, not is_on_cpu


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


@torch.compiler.disable
def bring_home(tensor: Any) -> Any:
    """An interrupt may come between any two of these lines, and the next call goes on."""
    if type(tensor) in _HOME:
        background.wait()
        held = vars(tensor)["_device_copy"]
        if held.shared is not None:
            held.shared.end()
            torch.autograd.graph.increment_version([tensor])
        if held.home_is_stale:
            _overwrite(tensor, held.array)
        held.shared = None
        held.home_is_stale = held.is_lent = False
        held.array, tensor.__class__ = None, _HOME[type(tensor)]
        del vars(tensor)["_device_copy"]
    return tensor


def _lend(tensor: torch.Tensor) -> _DeviceCopy:
    """Another tensor on the same memory, as in a held state_dict, could not be watched."""
    if type(tensor) in _HOME and (held := vars(tensor)["_device_copy"]).is_lent:
        return held
    if type(bring_home(tensor)) not in _LENT or is_on_device(tensor) or shares_memory(tensor):
        return _DeviceCopy(is_lent=False)
    vars(tensor)["_device_copy"] = held = _DeviceCopy()
    tensor.__class__ = _LENT[type(tensor)]
    return held


def watch(tensor: torch.Tensor) -> Callable[[], bool]:
    """Returns a function that is true for as long as nothing can have written to the tensor."""
    is_foreign = not is_on_device(tensor) and has_foreign_memory(bring_home(tensor))
    held = _DeviceCopy(is_lent=False) if is_foreign else _lend(tensor)
    return lambda: held.is_lent and not held.has_changed


class Resident:
    """Tensors that a program takes, and may return anew. A lent one costs next to nothing."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors, self._places = tensors, {id(x): at for at, x in enumerate(tensors)}
        self._copies = [_DeviceCopy(is_lent=False)] * len(tensors)

    def arrays(self, sharding: NamedSharding) -> list[jax.Array]:
        self._is_on_cpu = platform(sharding.mesh) in HOST_PLATFORMS  # type: ignore[arg-type]
        return [
            array
            if (array := held.array) is not None
            and array.sharding.mesh is sharding.mesh  # type: ignore[attr-defined]
            and vars(tensor).get("_device_copy") is held  # `swap_tensors` may have taken it
            else self._upload(at, sharding)
            for at, (tensor, held) in enumerate(zip(self.tensors, self._copies, strict=True))
        ]

    def _upload(self, at: int, sharding: NamedSharding) -> jax.Array:
        tensor, self._copies[at] = self.tensors[at], _DeviceCopy(is_lent=False)
        if is_on_device(tensor):
            local = replicated(own_mesh(sharding.mesh))  # type: ignore[arg-type]
            return global_arrays.as_copies_on(lend(tensor, local), sharding)
        held = vars(tensor).get("_device_copy")
        if held is None or held.array is None or held.array.sharding != sharding:
            array = global_arrays.place(to_numpy(bring_home(tensor)), sharding)
            # TorchScript and NumPy may write to the memory. On the CPU it can be kept current.
            is_read = is_held_outside_python(tensor) and not is_fused(tensor)
            if self._is_on_cpu and (is_read or has_foreign_memory(tensor)):
                return array
            if not (held := _lend(tensor)).is_lent:
                return array
            held.array = array
        self._copies[at] = held
        return held.array

    def take(self, arrays: Sequence[jax.Array], positions: Sequence[int] | None = None) -> None:
        """Give new values to the tensors that `arrays` last gave, or to some of them."""
        for at, array in zip(
            itertools.count() if positions is None else positions, arrays, strict=False
        ):
            held, tensor = self._copies[at], self.tensors[at]
            if held.is_lent:
                held.update(tensor, array, self._is_on_cpu)
            elif is_on_device(tensor):
                take_back(tensor, global_arrays.as_own_copies(array))
                torch.autograd.graph.increment_version(tensor)
            else:
                _overwrite(tensor, array)

    def places_of(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        return [self._places[id(tensor)] for tensor in tensors]

    def unwatched(self) -> list[torch.Tensor]:
        """Those that `arrays` could not lend, of which some may share memory."""
        return [x for x, held in zip(self.tensors, self._copies, strict=True) if not held.is_lent]


def check_apart(
    written: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
    names: Mapping[str, torch.Tensor],
) -> None:
    """A program has a copy of each tensor, so a write to one would not reach another's elements."""
    by_storage, is_written = defaultdict(dict), set(map(id, written))  # type: ignore[var-annotated]
    for tensor in others:
        if type(tensor) not in _HOME and not is_on_device(tensor) and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()][id(tensor)] = tensor
    for sharing in (own for own in by_storage.values() if len(own) > 1):
        by_start = sorted(sharing.values(), key=torch.Tensor.data_ptr)
        for at, first in enumerate(by_start):
            end = np.lib.array_utils.byte_bounds(_elements(first))[1]
            for second in itertools.takewhile(lambda x: x.data_ptr() < end, by_start[at + 1 :]):  # noqa: B023
                pair = {id(first), id(second)}
                if pair & is_written and np.shares_memory(_elements(first), _elements(second)):
                    named = " and ".join(name for name, x in names.items() if id(x) in pair)
                    raise NotImplementedError(
                        f"{named or 'A tensor'}: two tensors are on the same memory, and the step "
                        "writes to one. To tie weights, give both modules the same Parameter, or "
                        "take the view in forward."
                    )


def _elements(tensor: torch.Tensor) -> np.ndarray:
    """An array on the same bytes, whatever their type."""
    sizes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(sizes[tensor.element_size()]).numpy()


def _overwrite(tensor: torch.Tensor, array: jax.Array) -> None:
    with without_torch_function():
        home, values = tensor.detach(), array.addressable_data(0)
        if home.dtype != torch.float32 or home.is_inference():
            home.copy_(to_torch(values))
        else:  # `copy_` would leave torch's threads spinning on the cores that XLA needs next
            np.copyto(home.numpy(), values)
            torch.autograd.graph.increment_version(home)
