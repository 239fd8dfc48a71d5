"""The bytes that hosts send each other: JSON, followed by the bytes of its arrays.

A message holds plain values and the classes that are registered here. Unlike a pickle, it cannot
make its reader import a module or call a function of the sender's choice.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Kind = TypeVar("Kind", bound=type)

_PLAIN = {type(None), bool, int, float, str}
_SIZE_BYTES = 8

_writers: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_readers: dict[str, Callable[..., object]] = {}


def register(kind: type, fields_of: Callable[[Any], Any], build: Callable[..., object]) -> None:
    """Let values of `kind` be sent as `fields_of(value)`, and received as `build(*fields)`."""
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    _writers[kind], _readers[name] = (name, fields_of), build


def sendable(kind: Kind) -> Kind:
    """Register a named tuple or a dataclass."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        register(kind, lambda value: [getattr(value, name) for name in names], kind)
    else:
        register(kind, tuple, kind)
    return kind


register(list, iter, lambda *items: list(items))
register(tuple, iter, lambda *items: items)
register(dict, dict.items, lambda *items: dict(items))
register(range, lambda own: (own.start, own.stop, own.step), range)
register(bytes, lambda own: [np.frombuffer(own, np.uint8)], np.ndarray.tobytes)


def encode(value: object) -> bytes:
    """Equal values of equal types, in equal order, give equal bytes."""
    buffers: list[memoryview] = []

    def tree(value: object) -> object:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            is_numpys = value.dtype.isbuiltin != 2
            dtype = value.dtype.str if is_numpys else value.dtype.name  # bfloat16 has only a name
            return ["array" if isinstance(value, np.ndarray) else "scalar", dtype, *value.shape]
        known = next((_writers[own] for own in type(value).__mro__ if own in _writers), None)
        if known:
            return [known[0], *map(tree, known[1](value))]
        if isinstance(value, int | float | str):  # an enum's member, say
            return value
        raise TypeError(f"A {type(value).__name__} cannot be sent to the other processes.")

    text = json.dumps(tree(value), separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(_SIZE_BYTES, "little"), text, *buffers])


def decode(message: bytes) -> Any:
    at = _SIZE_BYTES + int.from_bytes(message[:_SIZE_BYTES], "little")

    def value(tree: object) -> object:
        nonlocal at
        if not isinstance(tree, list):
            return tree
        name, *fields = tree
        if name not in ("array", "scalar"):
            return _readers[name](*map(value, fields))
        dtype, *shape = fields
        array = np.frombuffer(message, np.dtype(dtype), int(np.prod(shape)), at)
        at += array.nbytes
        return array.reshape(shape).copy() if name == "array" else array[0]

    try:
        return value(json.loads(message[_SIZE_BYTES:at]))
    except (ValueError, LookupError, TypeError) as error:
        raise RuntimeError(
            f"Another process sent a message that this one cannot read ({error!r:.200}). Run the "
            "same program and the same tpurec in all."
        ) from None
