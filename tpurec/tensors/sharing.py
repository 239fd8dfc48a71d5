"""Lets a CPU tensor use the memory of an array on a CPU device, while programs update that."""

import ctypes
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from tpurec.compat.fields import swap_memory, without_torch_function


@dataclass
class _Buffer:
    """An array's bytes, which it keeps alive. DLPack would stop a program from consuming them."""

    array: jax.Array
    __array_interface__: dict[str, Any]


class SharedMemory:
    """A tensor's storage, which points to the latest array's buffer until `end` is called."""

    def __init__(self, storage: torch.UntypedStorage, has_copies: bool) -> None:
        self._storage, self._has_copies = storage, has_copies
        self._address = self._own_address = storage.data_ptr()
        self._own: torch.UntypedStorage | None = None
        self._buffer: _Buffer

    @classmethod
    def of(cls, tensor: torch.Tensor, array: jax.Array) -> "SharedMemory | None":
        """None unless the two have the same bytes in the same order."""
        with without_torch_function():
            storage = tensor.untyped_storage()
            fits = tensor.is_contiguous() and 0 < array.nbytes == tensor.nbytes == storage.nbytes()
        return cls(storage, array.sharding.num_devices > 1) if fits else None

    def follow(self, array: jax.Array) -> None:
        """Call it uninterrupted. A program that has consumed the last array has kept its place."""
        address = (array.addressable_data(0) if self._has_copies else array).unsafe_buffer_pointer()
        if address == self._address:
            self._buffer.array = array
            return
        layout = {"data": (address, False), "shape": (array.nbytes,), "typestr": "|u1"}
        self._address, self._buffer = address, _Buffer(array, layout | {"version": 3})
        other = torch.from_numpy(np.asarray(self._buffer)).untyped_storage()
        swap_memory(self._storage, other)
        if self._own is None:
            self._own = other

    def end(self) -> None:
        """Give the storage its own memory, with the latest values. It runs no torch operator."""
        if self._own is not None and self._storage.data_ptr() != self._own_address:
            values = np.asarray(self._buffer.array.addressable_data(0))
            ctypes.memmove(self._own_address, values.ctypes.data, values.nbytes)
            swap_memory(self._storage, self._own)
