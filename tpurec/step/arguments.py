"""Takes a step's arguments and results apart into tensors, and puts them together again."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor, Pipelineable

CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)

_LEAF = "leaf"
_RECORDS = (Pipelineable, KeyedTensor, JaggedTensor)


def flatten(value: Any, leaves: list[Any]) -> Any:
    """Append the tensors and `KeyedJaggedTensor`s in `value` to `leaves`; return its structure."""
    if isinstance(value, torch.Tensor | KeyedJaggedTensor):
        leaves.append(value)
        return _LEAF
    if isinstance(value, CONSTANTS):
        return type(value), value
    if isinstance(value, tuple | list):
        items: Any = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, _RECORDS):
        items = vars(value).items()
    else:
        raise TypeError(
            f"A compiled step cannot take or return a {type(value).__name__}. Use tensors, "
            "KeyedJaggedTensors, numbers and strings, in tuples, lists, dicts or dataclasses."
        )
    return type(value), tuple((key, flatten(item, leaves)) for key, item in items)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure == _LEAF:
        return next(leaves)
    kind, content = structure
    if issubclass(kind, CONSTANTS):
        return content
    items = {key: unflatten(item, leaves) for key, item in content}
    if issubclass(kind, tuple | list):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    if issubclass(kind, Mapping):
        return kind(items)
    record = object.__new__(kind)
    for name, item in items.items():
        object.__setattr__(record, name, item)
    return record
