"""Takes a model's arguments and results apart into tensors, and puts them together again.

The compiled step and the export to LiteRT both do so.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor, Pipelineable

CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)

Leaf: TypeAlias = torch.Tensor | KeyedJaggedTensor

Structure: TypeAlias = str | tuple[type, Any]
"""The mark of a leaf, or a type with a constant's value or with pairs of a key and a structure."""

_LEAF = "leaf"
_RECORDS = (Pipelineable, KeyedTensor, JaggedTensor)


def flatten(
    value: object, leaves: list[Leaf], opens: Callable[[object], bool] | None = None
) -> Structure:
    """Append the tensors and `KeyedJaggedTensor`s in `value` to `leaves`; return its structure.

    With `opens`, any other object that it is false of is kept in the structure as a constant.
    """
    if isinstance(value, Leaf):
        leaves.append(value)
        return _LEAF
    if isinstance(value, CONSTANTS):
        return type(value), value
    if opens and not opens(value):
        return object, value
    if isinstance(value, tuple | list):
        items: Iterable[tuple[object, object]] = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        items = (
            fields.items() if opens is None else (fields | getattr(value, "__dict__", {})).items()
        )
    elif isinstance(value, _RECORDS):
        items = vars(value).items()
    else:
        raise TypeError(
            f"A compiled step cannot take or return a {type(value).__name__}. Use tensors, "
            "KeyedJaggedTensors, numbers and strings, in tuples, lists, dicts or dataclasses."
        )
    return type(value), tuple((key, flatten(item, leaves, opens)) for key, item in items)


def unflatten(structure: Structure, leaves: Iterator[object]) -> Any:
    if isinstance(structure, str):
        return next(leaves)
    kind, content = structure
    if kind is object or issubclass(kind, CONSTANTS):
        return content
    items = {key: unflatten(item, leaves) for key, item in content}
    if issubclass(kind, tuple | list):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    if issubclass(kind, Mapping):
        return kind(items)  # type: ignore[call-arg]
    record: object = object.__new__(kind)
    for name, item in items.items():
        object.__setattr__(record, name, item)
    return record


def leaf_names(structure: Structure, name: str) -> Iterator[str]:
    """For each leaf, the field or key that holds it. The items of `name` are `name_0` and so on."""
    if isinstance(structure, str):
        yield name
    elif isinstance(structure[1], tuple):
        for key, item in structure[1]:
            yield from leaf_names(item, key if isinstance(key, str) else f"{name}_{key}")


def named(structure: object) -> Any:
    """A structure as plain data, for a process that has no batch to take it from."""
    if type(structure) is tuple:
        return tuple(map(named, structure))
    if isinstance(structure, enum.Enum):
        return {"member": (named(type(structure)), structure.value)}
    if isinstance(structure, type):
        return {"class": (structure.__module__, structure.__qualname__)}
    if isinstance(structure, torch.device):
        return {"device": str(structure)}
    return structure


def resolved(plain: object) -> Any:
    """The inverse of `named`. It imports nothing, and takes only classes that `flatten` does."""
    if isinstance(plain, tuple):
        return tuple(map(resolved, plain))
    if not isinstance(plain, dict):
        return plain
    if "device" in plain:
        return torch.device(plain["device"])
    kind = _class_named(*plain["member"][0]["class"] if "member" in plain else plain["class"])
    return kind(plain["member"][1]) if "member" in plain and issubclass(kind, enum.Enum) else kind


def _class_named(module: str, name: str) -> type:
    kind: object = type(None)
    if (module, name) != ("builtins", "NoneType"):
        kind = sys.modules.get(module)
        for part in name.split("."):
            kind = getattr(kind, "__dict__", {}).get(part)
    allowed = (*CONSTANTS, *_RECORDS, tuple, list, Mapping)
    if not isinstance(kind, type) or not (
        issubclass(kind, allowed) or dataclasses.is_dataclass(kind)
    ):
        raise TypeError(
            f"This process has no batch left, and cannot find the class of the others' batches, "
            f"{module}.{name}. Define it at the top of a module that every process imports."
        )
    return kind
