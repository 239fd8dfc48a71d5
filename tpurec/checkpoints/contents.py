"""What a checkpoint holds, whichever program wrote it."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tpurec.compat.state_dicts import compiled_module
from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.modules.sharding.discovery import our_collections
from tpurec.tensors.handle import TableTensor

RowIndex = slice | EllipsisType
"""A slice of an array's rows, or with `...` all of it, which is how a scalar is read."""


class DamagedCheckpoint(ValueError):
    """The error for a checkpoint that has a file missing, cut short or altered."""


class SavedArray(abc.ABC):
    """A tensor in a file, of which only the rows that are asked for are read."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abc.abstractmethod
    def __getitem__(self, rows: RowIndex) -> torch.Tensor: ...


@dataclass
class Trained:
    """What an optimizer keeps for one parameter. `optimizer` is its class's name, where known."""

    optimizer: str | None
    settings: dict[str, Any]
    state: dict[str, Any]


@dataclass
class Contents:
    """All that a checkpoint holds, in memory or still in its files.

    `weights` is a state dict, and `trained` has its parameters' keys.

    `warmups` has the state of each `WarmupOptimizer`, outermost first. By module path, `hidden`
    has what id mappings keep outside their state dict, and `batch_sizes` what large collections
    were planned for. `checks` raise `DamagedCheckpoint`, and `notes` are for the user.
    `reads_at_once` is more than 1 where each read waits long, as in a bucket.
    """

    weights: dict[str, Any]
    trained: dict[str, Trained] = field(default_factory=dict)
    warmups: list[dict[str, Any]] = field(default_factory=list)
    hidden: dict[str, dict[str, Any]] = field(default_factory=dict)
    batch_sizes: dict[str, int] = field(default_factory=dict)
    extra: dict[str, Any] | None = None
    checks: Sequence[Callable[[], object]] = ()
    is_imported: bool = False
    notes: list[str] = field(default_factory=list)
    reads_at_once: int = 1


def unwrapped(model: object) -> nn.Module:
    """The module whose keys have no prefix from `torch.compile` or data parallelism."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model itself, an nn.Module, not a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    inner = compiled_module(model)
    return model if inner is None else unwrapped(inner)


def id_mappings(model: nn.Module) -> dict[str, ManagedCollisions]:
    return {path: m for path, m in model.named_modules() if isinstance(m, ManagedCollisions)}


def materialise(model: nn.Module) -> None:
    """Give tables and id mappings that are still on the meta device their initial values."""
    for collection in our_collections(model).values():
        collection.table_parameters()
    for module in id_mappings(model).values():
        module.mappings()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(dtype_name(dtype))


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The same bits on the host, in any dtype. It may share the tensor's memory."""
    values = tensor.source.read() if isinstance(tensor, TableTensor) else tensor.detach().cpu()
    flat = values.resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    return flat.numpy().view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def as_tensor(values: np.ndarray) -> torch.Tensor:
    flat = torch.from_numpy(values.reshape(-1).view(np.uint8))
    return flat.view(getattr(torch, values.dtype.name)).reshape(values.shape)
