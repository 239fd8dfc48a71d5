"""Watches the Python values that a graph bakes in, so that a change is noticed.

The values are found while the model is captured. Each function that runs names the globals and
the attributes that it may read, and those are followed from the model, however deep they lie.
"""

import copy
import functools
import pickle
import random
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tpurec.dense.gradients import check_no_function_runs
from tpurec.dense.markers import outside_capture
from tpurec.step.arguments import CONSTANTS
from tpurec.step.python_values import (
    MISSING,
    cell_value,
    content_of,
    globals_read,
    is_library,
    is_opaque,
    is_plain,
)

_REFLECTION = {"getattr", "vars", "__dict__", "asdict"}
_ANY_NAME = object()
"""Among the names, once the user's code reads attributes by computed ones."""

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_CALLABLE_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Guard(NamedTuple):
    """A value as it was at capture, and a way to read it again."""

    path: str
    read: Callable[[], object]
    value: object
    by_value: bool = True

    def holds(self) -> bool:
        now = self.read()
        if now is self.value or not self.by_value:
            return now is self.value
        try:
            return type(now) is type(self.value) and bool(now == self.value)
        except (RuntimeError, ValueError):  # a list now holds arrays
            return False

    def explain(self) -> str:
        now = self.read()
        shown = isinstance(now, CONSTANTS) and isinstance(self.value, CONSTANTS)
        return f"{self.path} changed" + (f" from {self.value!r} to {now!r}" if shown else "")


class Guards:
    """The guards of one captured graph."""

    def __init__(self, model: nn.Module, roots: Mapping[str, object]) -> None:
        self._guards: list[Guard] = []
        self._generators: list[Guard] = []
        self._names: set[Hashable] = {"_modules", "_forward_hooks", "_forward_pre_hooks"}
        self._waiting: dict[Hashable, list[Callable[[], None]]] = defaultdict(list)
        self._seen: dict[Hashable, object] = {}
        self._own_modules = set(map(id, model.modules()))
        for path, root in roots.items():
            self._visit(path, root)

    def broken(self) -> Guard | None:
        return next((guard for guard in self._guards if not guard.holds()), None)

    def close(self) -> None:
        """Call when capture has ended.

        A value that the model changes keeps its guard from before, so every step is captured.
        """
        self._waiting.clear()
        self._seen.clear()
        for guard in self._generators:
            if not guard.holds():
                raise NotImplementedError(
                    f"The model draws from {guard.path}, which a compiled step would do only once. "
                    "Draw with torch, or pass the number as a tensor."
                )

    def observe(self, frame: FrameType, event: str, callee: Any) -> None:
        """A profile function. It runs before the frame does, so it sees values as they were."""
        code = frame.f_code
        module = frame.f_globals.get("__name__", "")
        if event == "c_call" and callee.__module__ == "time" and not is_library(module):
            warnings.warn("A compiled step reads the clock only when it is captured.", stacklevel=2)
        if event != "call" or code in self._names:
            return
        if module.startswith(("tpurec.step", "tpurec.dense")):
            self._names.add(code)
            return
        self._want(code, *code.co_names)
        if not is_library(module):
            check_no_function_runs()
            self._want(*(constant for constant in code.co_consts if isinstance(constant, str)))
            if _REFLECTION.intersection(code.co_names):
                self._want(_ANY_NAME)
            for name in globals_read(code):
                self._watch_entry(f"{module}.{name}", frame.f_globals, name)

    def _want(self, *names: Hashable) -> None:
        for name in names:
            self._names.add(name)
            for follow in self._waiting.pop(name, ()):
                follow()

    def _when(self, name: Hashable, follow: Callable[..., None], *args: object) -> None:
        if name in self._names:
            follow(*args)
        else:
            self._waiting[name].append(functools.partial(follow, *args))

    def _is_new(self, key: Hashable, owner: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = owner  # kept, so that its id is not reused
        return is_new

    def _watch_entry(
        self, path: str, space: Mapping[str, object], name: str, value: object = MISSING
    ) -> None:
        if self._is_new((id(space), name), space):
            self._watch(path, functools.partial(space.get, name, MISSING), value)

    def _watch(self, path: str, read: Callable[[], object], value: object = MISSING) -> None:
        value = read() if value is MISSING else value
        if is_plain(value):
            self._guards.append(Guard(path, read, copy.deepcopy(value)))
            if isinstance(value, str):  # which may name an attribute
                self._want(value)
        else:
            self._guards.append(Guard(path, read, value, by_value=False))
            self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        if is_opaque(value) or not self._is_new(id(value), value):
            return
        if isinstance(value, torch.Tensor | np.ndarray):
            content = functools.partial(content_of, value)
            self._guards.append(Guard(f"the content of {path}", content, outside_capture(content)))
            return
        if isinstance(value, _GENERATORS):
            state = functools.partial(pickle.dumps, value)
            self._generators.append(Guard(path.removesuffix(".__self__"), state, state()))
            return
        if isinstance(value, dict | list | tuple | deque):
            keys: Any = list if isinstance(value, dict) else lambda items: range(len(items))
            self._guards.append(Guard(path, functools.partial(keys, value), keys(value)))
            for key in keys(value):
                is_child = path.endswith("._modules")
                own = f"{path.removesuffix('_modules')}{key}" if is_child else f"{path}[{key!r}]"
                self._watch(own, functools.partial(value.__getitem__, key))
        elif isinstance(value, set):
            self._guards.append(Guard(path, value.copy, value.copy()))
        elif isinstance(value, FunctionType):
            self._when(value.__code__, self._visit_function, value)
        for part in _CALLABLE_PARTS.get(type(value), ()):
            self._visit(f"{path}.{part}", getattr(value, part))
        self._visit_attributes(path, value)

    def _visit_function(self, function: FunctionType) -> None:
        name = function.__qualname__
        for variable, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._watch(f"{variable} in the closure of {name}", functools.partial(cell_value, cell))
        self._visit(f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__))

    def _visit_attributes(self, path: str, owner: Any) -> None:
        space = getattr(owner, "__dict__", {})
        ignored = ("_parameters", "_buffers") if id(owner) in self._own_modules else ()
        for name, value in list(space.items()):
            if name not in ignored:
                entry = (f"{path}.{name}", space, name, value)
                self._when(name, self._watch_entry, *entry)
                if isinstance(value, CONSTANTS) and not str(name).startswith("__"):
                    self._when(_ANY_NAME, self._watch_entry, *entry)
        if hasattr(owner, "__dict__"):
            added = functools.partial(self._added, space, frozenset(space))
            self._guards.append(Guard(f"which attributes {path} has", added, False))
        for kind in owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__:
            self._visit(kind.__name__, kind)
            for name in () if is_opaque(kind) else vars(kind).get("__slots__", ()):
                if isinstance(vars(kind).get(name), MemberDescriptorType):
                    read = functools.partial(getattr, owner, name, MISSING)
                    self._when(name, self._watch, f"{path}.{name}", read)

    def _added(self, space: Mapping[str, object], known: frozenset[str]) -> bool:
        return not known.issuperset(space) and not self._names.isdisjoint(space.keys() - known)
