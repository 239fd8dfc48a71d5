"""What a checkpoint holds, whichever program wrote it, and how that is put as JSON.

The JSON only names arrays. Nothing here runs code from a file.
"""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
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
from tpurec.tensors.sources import Constant

RowIndex = slice | EllipsisType
"""A slice of an array's rows, or with `...` all of it, which is how a scalar is read."""

MAX_NAME = 200
"""An array's name is a folder's, for which file systems allow 255 bytes."""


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


class Encoder:
    """A writer of `Contents` as JSON, which gathers in `arrays` the tensors that the JSON names."""

    def __init__(self) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        self._taken: set[str] = set()

    def encode(self, contents: Contents) -> dict[str, object]:
        return {
            "weights": self._fields(contents.weights, "model"),
            "trained": {
                key: {
                    "optimizer": trained.optimizer,
                    "settings": self._fields(trained.settings, f"settings.{key}"),
                    "state": self._fields(trained.state, f"optimizer.{key}"),
                }
                for key, trained in contents.trained.items()
            },
            "warmups": [self._fields(state, "warmup") for state in contents.warmups],
            "hidden": {at: self._fields(x, f"hidden.{at}") for at, x in contents.hidden.items()},
            "batch_sizes": contents.batch_sizes,
            "extra": contents.extra,
        }

    def _fields(self, fields: Mapping[str, object], path: str) -> dict[str, object]:
        return {key: self._value(value, f"{path}.{key}") for key, value in fields.items()}

    def _value(self, value: object, path: str) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, list | tuple):
            items = [self._value(item, f"{path}.{at}") for at, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [self._value([*item], f"{path}.{item[0]}") for item in value.items()]}
        raise TypeError(
            f"Cannot save {path}, which is a {type(value).__name__}. Nothing is pickled: it takes "
            "only tensors, numbers and strings, and lists, tuples and dicts of them."
        )

    def _tensor(self, tensor: torch.Tensor, path: str) -> dict[str, object]:
        if tensor.is_meta:
            raise ValueError(
                f"Cannot save {path}, which is on the meta device and has no values. Give the "
                'model memory with to_empty(device="cpu"), and initialise or load it.'
            )
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"Cannot save {path}, a sparse or quantised tensor. Make it plain.")
        fields: dict[str, object] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        if isinstance(tensor, TableTensor) and tensor.source.constant() is not None:
            return fields | {"constant": tensor.source.constant()}
        if not tensor.numel() or not (tensor.dim() or tensor.is_complex()):
            return fields | {"values": tensor.tolist()}
        name = re.sub(r"[^\w.-]", "_", path, flags=re.ASCII)[:MAX_NAME]
        if name.lower() in self._taken:  # some file systems ignore letter case
            name += f"~{len(self.arrays)}"
        self._taken.add(name.lower())
        self.arrays[name] = tensor
        return fields | {"array": name}


def decode(
    document: Mapping[str, Any],
    open_array: Callable[[str, tuple[int, ...], torch.dtype], SavedArray],
) -> Contents:
    """`open_array` is given each array's name, shape and dtype."""

    def fields(encoded: Mapping[str, object]) -> dict[str, object]:
        return {key: value(item) for key, item in encoded.items()}

    def value(encoded: Any) -> Any:
        match encoded:
            case list():
                return list(map(value, encoded))
            case {"tuple": items}:
                return tuple(map(value, items))
            case {"dict": items}:
                return dict(map(value, items))
            case {"dtype": name, "shape": shape}:
                return tensor(encoded, tuple(shape), getattr(torch, name))
        return encoded

    def tensor(encoded: Mapping[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> object:
        if "constant" in encoded:
            return TableTensor(Constant(shape, dtype, encoded["constant"]))
        if "values" in encoded:
            return torch.tensor(encoded["values"], dtype=dtype, device="cpu").reshape(shape)
        return open_array(encoded["array"], shape, dtype)

    return Contents(
        fields(document["weights"]),
        {
            key: Trained(saved["optimizer"], fields(saved["settings"]), fields(saved["state"]))
            for key, saved in document["trained"].items()
        },
        list(map(fields, document["warmups"])),
        {path: fields(state) for path, state in document["hidden"].items()},
        document["batch_sizes"],
        document["extra"],
    )
