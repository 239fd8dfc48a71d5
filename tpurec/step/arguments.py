"""Takes a model's arguments and results apart into tensors, and puts them together again.

The compiled step and the export to LiteRT both do so.
"""

import dataclasses
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor, Pipelineable

from tpurec.compat.symbols import SYMBOLIC

CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)

Leaf: TypeAlias = torch.Tensor | KeyedJaggedTensor

Structure: TypeAlias = str | tuple[type, Any]
"""The mark of a leaf, or a type with a constant's value or with pairs of a key and a structure."""

_LEAF, _FACTORY = "leaf", "__default_factory__"
_RECORDS = (Pipelineable, KeyedTensor, JaggedTensor)


class Arguments(NamedTuple):
    """A call's positional and keyword arguments, taken apart."""

    structure: Structure
    leaves: list[Leaf]


def flatten(
    value: object, leaves: list[Leaf], opens: Callable[[object], bool] | None = None
) -> Structure:
    """Append the tensors and `KeyedJaggedTensor`s in `value` to `leaves`; return its structure.

    With `opens`, any other object that it is false of is kept in the structure as a constant.
    """
    if isinstance(value, (torch.Tensor, *SYMBOLIC)) or KeyedJaggedTensor in type(value).__mro__:
        leaves.append(value)
        return _LEAF
    if isinstance(value, CONSTANTS):
        return type(value), value
    if opens and not opens(value):
        return object, value
    kind, items = type(value), items_of(value, with_added=opens is not None)
    content = tuple((key, flatten(item, leaves, opens)) for key, item in items)
    if isinstance(value, defaultdict) and opens is None:
        return kind, ((_FACTORY, (object, value.default_factory)), *content)
    return kind, content


def items_of(value: object, with_added: bool = False) -> Iterable[tuple[object, object]]:
    """A container's keys and items. `with_added` includes a dataclass's other attributes."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, (dict, Mapping)):
        return value.items()
    kind: type = type(value)
    if (names := _field_names(kind)) is not None:
        fields = {name: getattr(value, name) for name in names}
        return (fields | getattr(value, "__dict__", {}) if with_added else fields).items()
    if isinstance(value, _RECORDS):
        return vars(value).items()
    raise TypeError(
        f"A compiled step cannot take or return a {type(value).__name__}. Use tensors, "
        "KeyedJaggedTensors, numbers and strings, in tuples, lists, dicts or dataclasses."
    )


@functools.lru_cache(maxsize=256)
def _field_names(kind: type) -> list[str] | None:
    return (
        [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
    )


def first_places(leaves: list[Leaf]) -> tuple[int, ...]:
    """For each leaf, where it first appears, since one tensor may be passed twice."""
    places: dict[int, int] = {}
    return tuple(places.setdefault(id(leaf), at) for at, leaf in enumerate(leaves))


def unflatten(structure: Structure, leaves: Iterator[object]) -> Any:
    if isinstance(structure, str):
        return next(leaves)
    kind, content = structure
    if kind in (tuple, list):
        return kind([unflatten(item, leaves) for _, item in content])
    if kind is object or issubclass(kind, CONSTANTS):
        return content
    items = {key: unflatten(item, leaves) for key, item in content}
    if issubclass(kind, tuple | list):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    if _FACTORY in items:
        return kind(items.pop(_FACTORY), items)  # type: ignore[call-arg]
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
