"""Tells which Python values a guard compares, follows or leaves alone."""

import dis
import functools
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter, itemgetter
from types import CellType, CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from tpurec.compat.fields import version
from tpurec.dense.residence import bring_home
from tpurec.step.arguments import CONSTANTS

LARGE = 4096
"""From so many items on, a value is not compared in full at each step, if that can be helped."""

MISSING = object()

_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "tpurec", "jax", "numpy", "sympy"}
_LIBRARIES |= sys.stdlib_module_names
_STATEFUL_MODULES = {"os", "random", "numpy", "numpy.random"}
_ATOMS = (*CONSTANTS, bytes, complex, np.generic)
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF"}


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_opaque(value: object) -> bool:
    """Libraries' own state, which is large, and changes without changing a result."""
    if isinstance(value, ModuleType):
        return is_library(value.__name__) and value.__name__ not in _STATEFUL_MODULES
    if isinstance(value, type):
        return is_library(value.__module__)
    is_ours = str(type(value).__module__).startswith("tpurec.")
    is_state = is_ours and not isinstance(value, nn.Module | torch.Tensor)
    return is_state or isinstance(value, (*_ATOMS, logging.Logger, ManagedCollisionModule))


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether it is a number or a text, or a small nest of them."""
    if depth and type(value) in (list, tuple, dict) and len(value) < LARGE:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(is_plain(item, depth - 1) for item in items)
    return isinstance(value, _ATOMS)


def is_large_and_flat(value: Any) -> bool:
    """Whether it is a large array, or a large container of items that cannot change."""
    if isinstance(value, np.ndarray):
        return value.size >= LARGE and not value.dtype.hasobject
    if not isinstance(value, dict | list | tuple | set) or len(value) < LARGE:
        return False
    return _are_immutable(value.values() if isinstance(value, dict) else value)


def _are_immutable(items: Collection[Any]) -> bool:
    kinds = set(map(type, items))
    if not all(kind is tuple or issubclass(kind, _ATOMS) for kind in kinds):
        return False
    return tuple not in kinds or _are_immutable([y for x in items if type(x) is tuple for y in x])


def frozen(value: Any) -> object:
    """A copy that is equal only to that of a value with the same types, order and bits."""
    if isinstance(value, dict):
        return dict, frozen(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), *map(frozen, value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return type(value), repr(value) if isinstance(value, float) else value


def containers_in(value: object) -> Iterator[Collection[Any]]:
    """The parts of a plain value that can change."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, tuple):
            yield from (value, items) if isinstance(value, dict) else (value,)
        for item in items:
            yield from containers_in(item)


def content_of(tensor: torch.Tensor) -> object:
    """Its bytes, since it can also change through memory that it shares."""
    if tensor.requires_grad:
        return None
    if type(bring_home(tensor)) not in (torch.Tensor, nn.Parameter) or tensor.is_meta:
        return version(tensor)
    if tensor.layout != torch.strided:
        return version(tensor)
    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, copy.view(-1).view(torch.uint8).numpy().tobytes()


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return MISSING


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    skipped = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
    return [step for step in dis.get_instructions(code) if step.opname not in skipped]


def names_in(code: CodeType, opname: str) -> set[str]:
    return {step.argval for step in _instructions(code) if step.opname == opname}


def is_only_called(code: CodeType, name: str) -> bool:
    """Whether a global is used for nothing but to be called, or to be given to `isinstance`."""
    callee = None
    for step in _instructions(code):
        if step.opname == "LOAD_GLOBAL" and (step.arg or 0) & 1:  # the flag of one that is called
            callee = step.argval
        elif step.opname == "LOAD_GLOBAL" and step.argval == name and callee != "isinstance":
            return False
        elif step.opname not in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF"):
            callee = None
    return True


def enclosing_calls(frame: FrameType) -> set[str]:
    """The names of the functions whose arguments a frame is just computing."""
    steps: list[Any] = [own for own in _instructions(frame.f_code) if own.positions.lineno]  # type: ignore[union-attr]
    now = next(step for step in reversed(steps) if step.offset <= frame.f_lasti)
    calls = {_start(own) for own in steps if own.offset > now.offset and "CALL" in own.opname}
    loads = (own for own in steps if own.offset < now.offset and own.opname in _LOADS)
    last_names = {_start(step): step.argval for step in loads}
    return {name for start, name in last_names.items() if start in calls}


def _start(step: Any) -> tuple[int, int]:
    return step.positions.lineno, step.positions.col_offset


def parts_read(name: str, codes: Iterable[CodeType]) -> list[Callable[[Any], object]] | None:
    """What these functions take of values called `name`: lengths, shapes and fixed items.

    It is None if they do anything else with one.
    """
    parts = []
    for code in codes:
        steps = _instructions(code) if name in (*code.co_names, *code.co_freevars) else []
        for at, step in enumerate(steps):
            if step.opname in _LOADS and step.argval == name:
                if (part := _part_read(steps, at)) is None:
                    return None
                parts.append(part)
    return parts or None


def _part_read(steps: list[dis.Instruction], at: int) -> Callable[[Any], object] | None:
    first, *later = steps[at + 1 : at + 3]
    if first.opname == "LOAD_CONST" and later and later[0].opname == "BINARY_SUBSCR":
        return itemgetter(first.argval)
    if first.opname == "LOAD_ATTR" and first.argval in ("shape", "size", "ndim", "dtype"):
        return attrgetter(first.argval)
    while steps[at].opname == "LOAD_ATTR":
        at -= 1
    callee = steps[at - 1]
    is_len = (callee.opname, callee.argval, first.opname, first.argval)
    return len if is_len == ("LOAD_GLOBAL", "len", "CALL", 1) else None
