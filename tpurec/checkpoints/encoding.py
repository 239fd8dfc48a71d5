"""`Contents` as JSON, in which arrays are only named. Nothing here runs code from a file."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tpurec.checkpoints.contents import Contents, SavedArray, Trained, dtype_name
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.sources import Constant

MAX_NAME = 200
"""An array's name is a folder's, for which file systems allow 255 bytes."""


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

    def value(encoded: object) -> Any:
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
