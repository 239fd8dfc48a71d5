"""The memory of tensors on the "tpu" device.

They are ordinary torch tensors, whose sizes, strides and offset point into a storage. The storage
has no bytes: it holds a JAX array that lists them in order. A write replaces that array, so all
views see it.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Sharding

from tpurec.compat.device_storage import new_tensor, redirect_files, restride
from tpurec.embeddings.runtime.mesh import Devices, chosen_devices, make_mesh, own_mesh, replicated
from tpurec.embeddings.runtime.targets import check_attached
from tpurec.tensors.conversion import to_numpy, to_torch
from tpurec.tensors.strides import StridedView

_WIDE = {torch.int64, torch.uint64, torch.float64, torch.complex128}
_STORAGE_METHODS = ("data_ptr", "cpu", "clone")


def exactly(dtypes: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """A block in which JAX keeps these dtypes, where it would narrow those of 64 bits."""
    return jax.enable_x64(not _WIDE.isdisjoint(dtypes))


def everywhere() -> Sharding:
    """A whole copy on each of the devices that "tpu" now spans, which are this process's."""
    return _replicated_on(chosen_devices())


@functools.cache
def _replicated_on(devices: Devices | None) -> Sharding:
    check_attached(mesh := make_mesh(devices))
    return replicated(own_mesh(mesh))


class DeviceStorage:
    """A storage's content. `array` may have any shape, and is None until something is written.

    `is_sole_holder` says that nothing else refers to the array, so a step may consume it.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.hold(None, torch.uint8)
        self._storage = weakref.proxy(storage)
        # `torch.save` and `copy.deepcopy` call these, and refuse a subclass of the storage.
        vars(storage).update({name: getattr(self, name) for name in _STORAGE_METHODS}, memory=self)
        redirect_files(storage, lambda data: self.hold(upload(data), torch.uint8))

    def hold(self, array: jax.Array | None, dtype: torch.dtype) -> None:
        self.array, self.dtype_held, self.is_sole_holder = array, dtype, False

    def hand_out(self) -> jax.Array | None:
        """The array, for another holder. It moves first if `use_devices` has chosen anew."""
        self.is_sole_holder = False
        if self.array is not None and self.array.sharding.device_set != everywhere().device_set:
            with exactly([self.dtype_held]):
                self.array = jax.device_put(self.array, everywhere())
        return self.array

    def data_ptr(self) -> int:
        """Not an address, but like one it tells which tensors share memory."""
        return id(self)

    def cpu(self) -> torch.UntypedStorage:
        data = torch.zeros(self._storage.nbytes(), dtype=torch.uint8, device="cpu")
        if self.array is not None:
            data[: self.array.nbytes] = to_torch(self.array).reshape(-1).view(torch.uint8)
        return data.untyped_storage()

    def clone(self) -> torch.UntypedStorage:
        copied = empty([self._storage.nbytes()], [1], torch.uint8)
        memory_of(copied).hold(self.hand_out(), self.dtype_held)
        return copied.untyped_storage()


def memory_of(tensor: torch.Tensor) -> DeviceStorage:
    return vars(tensor.untyped_storage())["memory"]


def is_on_device(tensor: torch.Tensor) -> bool:
    """False for table handles, and for TorchTPU's tensors, whose device has the same name."""
    return tensor.device.type == "tpu" and "memory" in vars(tensor.untyped_storage())


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = new_tensor((0,), dtype)
    DeviceStorage(tensor.untyped_storage())
    return restride(tensor, shape, strides, 0)


def operand(tensor: torch.Tensor) -> tuple[jax.Array | None, np.int32]:
    """What `StridedView.read` takes. The offset is data, so a loop over rows compiles once."""
    return memory_of(tensor).hand_out(), np.int32(tensor.storage_offset())


def dtypes_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
    return tensor.dtype, memory_of(tensor).dtype_held


_read = jax.jit(StridedView.read, static_argnums=0)
_write = jax.jit(StridedView.write, static_argnums=0)


def array_of(tensor: torch.Tensor) -> jax.Array:
    """The tensor's values. If they have 64 bits, JAX keeps them only inside `exactly`."""
    view, (array, offset) = StridedView.of(tensor), operand(tensor)
    if array is not None and _is_verbatim(view, array, memory_of(tensor).dtype_held):
        return array
    with exactly(dtypes_of(tensor)):
        return _read(view, array, offset)


def assign(tensor: torch.Tensor, values: jax.Array, dtype: torch.dtype) -> None:
    """Write `values`, which are of `dtype`, to the tensor, converted and broadcast."""
    view, memory = StridedView.of(tensor), memory_of(tensor)
    if not _is_verbatim(view, values, dtype):
        held, offset = (None, np.int32(0)) if view.fills_memory else operand(tensor)
        with exactly([dtype, *dtypes_of(tensor)]):
            values = _write(view, held, offset, values)
    memory.hold(values, tensor.dtype)


def _is_verbatim(view: StridedView, array: jax.Array, dtype: torch.dtype) -> bool:
    return view.dtype == dtype and view == _contiguous(array.shape, dtype)


@functools.lru_cache(maxsize=4096)
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> StridedView:
    return StridedView.of(torch.empty(shape, dtype=dtype, device="meta"))


def from_array(array: jax.Array, dtype: torch.dtype) -> torch.Tensor:
    """A tensor of `dtype` on the device. The array, which may be narrower, stays where it is."""
    tensor = empty(array.shape, _contiguous(array.shape, dtype).strides, dtype)
    assign(tensor, array, getattr(torch, array.dtype.name))
    return tensor


def upload(tensor: torch.Tensor) -> jax.Array:
    """A copy of a CPU tensor, whole on every device."""
    with exactly([tensor.dtype]):
        values = to_numpy(tensor.resolve_conj().resolve_neg())
        return jax.device_put(values, everywhere())


def lend(tensor: torch.Tensor, sharding: Sharding) -> jax.Array:
    """The tensor's values in 32 bits, for a compiled step that may consume the array."""
    memory = memory_of(tensor)
    if tensor.dtype in _WIDE:
        return jax.device_put(to_numpy(tensor), sharding)
    held: Any = memory.array
    is_ready = memory.is_sole_holder and held.sharding == sharding
    if is_ready and _is_verbatim(StridedView.of(tensor), held, memory.dtype_held):
        return held
    return take_back(tensor, jax.device_put(array_of(tensor), sharding).copy())


def take_back(tensor: torch.Tensor, array: jax.Array) -> jax.Array:
    """Make an array that nothing else refers to the tensor's value."""
    assign(tensor, array, getattr(torch, array.dtype.name))
    memory_of(tensor).is_sole_holder = memory_of(tensor).array is array
    return array
