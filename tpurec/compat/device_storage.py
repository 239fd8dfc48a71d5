"""Tensors on the "tpu" device, whose storage has a size but no bytes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

new_tensor = torch._C._acc.create_empty_tensor
"""Makes a tensor of a shape and a dtype on the device, and calls no kernel."""


def restride(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Change the tensor in place. Its memory grows if it must, and keeps what it holds."""
    return torch.ops.aten.set_.source_Storage_storage_offset._op_dk(
        torch._C.DispatchKey.Meta, tensor, tensor.untyped_storage(), offset, shape, strides
    )


def redirect_files(storage: torch.UntypedStorage, load: Callable[[Tensor], None]) -> None:
    """Have torch's older file format save `storage.cpu()`, and hand `load` the bytes it reads."""
    proxy = weakref.proxy(storage)

    def set_from_file(*args: Any) -> None:
        data = torch.empty(proxy.nbytes(), dtype=torch.uint8, device="cpu")
        data.untyped_storage()._set_from_file(*args)
        load(data)

    vars(storage)["_write_file"] = lambda *args: proxy.cpu()._write_file(*args)
    vars(storage)["_set_from_file"] = set_from_file
