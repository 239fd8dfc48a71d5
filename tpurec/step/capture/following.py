"""Finds, while a model is captured, the Python values that it may read, and guards them.

Each function that runs names the globals and the attributes that it may read, and those are
followed from the model, however deep they lie. Submodules are followed only once they are asked
for, so those that are not called cost nothing.
"""

import builtins
import contextvars
import copy
import functools
import gc
import pickle
import random
import sys
import threading
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MappingView
from operator import attrgetter, methodcaller
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from tpurec.compat.fields import MEMBERS, dict_version, script_attributes, without_torch_function
from tpurec.compat.hooks import GLOBAL_BACKWARD_HOOKS, GLOBAL_FORWARD_HOOKS, STATE_DICT_HOOKS
from tpurec.dense.capture import calling_line
from tpurec.dense.gradients import check_no_function_runs
from tpurec.dense.lowerings.registry import source_line
from tpurec.dense.markers import outside_capture
from tpurec.step.capture.guards import (
    Guard,
    Guards,
    LargeTensor,
    Members,
    OfKeys,
    SameObject,
    SameValue,
)
from tpurec.step.capture.python_values import (
    LARGE,
    MISSING,
    cell_value,
    content_of,
    frozen,
    is_large_and_flat,
    is_library,
    is_opaque,
    is_plain,
    names_in,
    parts_read,
)
from tpurec.step.capture.snapshot import CACHES, Snapshot

_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"}
_ANY_NAME = object()
"""Among the names, once the user's code reads attributes by names that cannot be seen."""

_ACCESSORS = {"__getattr__", "__getitem__", "__len__", "__contains__", "__setattr__"}
"""Methods that use a module's members, and hand out none but the one that they return."""

_C_METHOD, _GET_MEMBER = type(().__len__), nn.Module.__getattr__.__code__
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CALLABLE_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    _C_METHOD: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CACHED_FUNCTION = type(functools.cache(id))


class Follower:
    """The follower of one capture of `forward`. Give it `observe` as a profile function."""

    def __init__(self, forward: Any, state: Mapping[str, object], snapshot: Snapshot) -> None:
        self._snapshot, self._root = snapshot, forward.forward.__code__
        self._paths = {id(module): path for path, module in forward.named_modules()}
        self._inputs = set(map(id, state.values()))
        self._guards: list[Guard] = []
        self._generators: list[Guard] = []
        self._drawn_at = ""
        self._iterators: dict[int, str] = {}
        self._unseen_iterators: dict[int, str] = {}
        self._large: list[tuple[str, Any, Guard]] = []
        self._state: list[torch.Tensor] = []
        self._names: set[Hashable] = set()
        self._computed_names: set[Hashable] = set()
        self._users_names: set[str] = set()
        self._waiting: dict[Hashable, list[Callable[[], None]]] = defaultdict(list)
        self._seen: dict[Hashable, object] = {}
        self._injected: list[tuple[dict[str, Any], str]] = []
        self._is_running = self.reads_grad_mode = False
        self._visit("model", forward.model)
        self._visit("loss_fn", forward.loss_fn)
        for hooks in (*GLOBAL_FORWARD_HOOKS, *GLOBAL_BACKWARD_HOOKS):
            self._visit("the hooks of all modules", hooks)

    def add(self, guard: Guard) -> None:
        self._guards.append(guard)

    def hold(self, module: nn.Module) -> None:
        """Guard which parameters, buffers and submodules it has."""
        if not self._is_new((id(module), MEMBERS), module):
            return
        path = self._paths[id(module)]
        for members in (own for own in map(vars(module).get, MEMBERS) if isinstance(own, dict)):
            before: Any = self._snapshot.before(members)
            self.add(Members(path, members, before))
            for name, member in before.items():
                if isinstance(member, torch.Tensor):
                    self._state.append(member)
                    self._visit_attributes(f"{path}.{name}", member)

    def stop(self) -> None:
        """Call when the model has returned or raised."""
        self._is_running = False
        for space, name in self._injected:
            space.pop(name, None)

    def guards(self) -> Guards:
        """A value that the model changes keeps its guard from before, so each step is captured."""
        for guard in self._generators:
            if not guard.holds():
                raise NotImplementedError(
                    f"The model draws from {guard.path}{self._drawn_at}, which a compiled step "
                    "would do only once. Draw with torch, or pass the number as a tensor."
                )
        for iterator, name in self._unseen_iterators.items():
            if name in self._users_names and iterator in self._iterators:
                self._advance(iterator)
        for name, value, whole in self._large:
            self.add(self._narrowed(name, value, whole))
        layouts = functools.partial(_layouts, self._state)
        self.add(Guard("the shape or type of a parameter or a buffer", layouts, layouts()))
        return Guards(self._guards)

    def observe(self, frame: FrameType, event: str, argument: Any) -> None:
        """It runs before the frame does, so it sees values as they were."""
        code = frame.f_code
        if code is self._root and event in ("call", "return"):
            self._is_running = event == "call"
        if not self._is_running:
            return
        if self._generators and not self._drawn_at:
            self._look_for_draws(frame.f_back if event == "call" else frame)
        if event == "call":
            self._enter(frame, code)
        elif event == "return" and code.co_name in _ACCESSORS and id(argument) in self._paths:
            self._visit("", argument)
        elif event == "c_call" and not is_library(frame.f_globals.get("__name__")):
            self.reads_grad_mode |= argument is torch.is_grad_enabled
            if argument.__module__ == "time" or argument.__qualname__ in ("open", "datetime.now"):
                warnings.warn(
                    "A compiled step reads the clock, or opens a file, only when it is captured.",
                    stacklevel=2,
                )

    def _look_for_draws(self, frame: Any) -> None:
        is_users = not is_library(frame.f_globals.get("__name__"))
        if is_users and not all(map(Guard.holds, self._generators)):
            self._drawn_at = source_line([(frame.f_code.co_filename, frame.f_lineno)])

    def _enter(self, frame: FrameType, code: CodeType) -> None:
        if code.co_name == "__getattr__" or not set(MEMBERS).isdisjoint(code.co_names):
            self._enter_members(frame, code)
        if code.co_name == "__setattr__" and "name" in code.co_varnames:
            self._snapshot.lines[frame.f_locals.get("name")] = calling_line()
        if id(frame) in self._iterators:
            self._advance(id(frame))
        if code in self._names:
            return
        module = frame.f_globals.get("__name__", "")
        if str(module).startswith(("tpurec.step", "tpurec.dense")):
            self._names.add(code)
            return
        self._want(code, code.co_name, *code.co_names)
        if code.co_name in _REFLECTION:
            self._want(_ANY_NAME)
        if code.co_qualname.startswith("SystemRandom."):  # as a new generator does
            self.add(Guard("a random number from the system", object, None))
        if is_library(module):
            return
        check_no_function_runs()
        self._users_names.update(code.co_names, code.co_freevars)
        for constant in code.co_consts:
            self._want_computed(constant)
        if _REFLECTION.intersection(code.co_names):
            self._want(_ANY_NAME)
        if not set(MEMBERS).isdisjoint(code.co_names):
            self._want(MEMBERS)
        for name in names_in(code, "IMPORT_NAME"):
            self._visit(name, sys.modules.get(name))
        self._snapshot.keep(frame.f_globals)
        names = names_in(code, "LOAD_GLOBAL") | names_in(code, "STORE_GLOBAL")
        if "globals" in names:
            names |= {name for name in frame.f_globals if not name.startswith("__")}
        for name in names:
            self._watch_entry(f"{module}.{name}", frame.f_globals, name)
            if name in ("getattr", "hasattr", "next") and name not in frame.f_globals:
                frame.f_globals[name] = functools.partial(self._call_builtin, name)
                self._injected.append((frame.f_globals, name))

    def _enter_members(self, frame: FrameType, code: CodeType) -> None:
        for module in map(frame.f_locals.get, code.co_varnames[: code.co_argcount]):
            if not isinstance(module, nn.Module):
                continue
            if self._paths.get(id(module)):
                self.hold(module)
                if code.co_name not in _ACCESSORS:
                    self._visit_children(module)
            elif code is _GET_MEMBER and id(module) in self._seen and id(module) not in self._paths:
                name = frame.f_locals["name"]  # of a criterion or a teacher, say
                for members in map(vars(module).__getitem__, MEMBERS):
                    self._watch_entry(f"{type(module).__name__}.{name}", members, name)

    def _call_builtin(self, name: str, *args: Any) -> object:
        """Stands for a builtin, whose arguments a profile function is not shown."""
        if self._is_running and args and (profile := sys.getprofile()):
            sys.setprofile(None)
            try:
                if name != "next":
                    self._want_computed(*args[1:2])
                elif id(args[0]) in self._iterators:
                    self._advance(id(args[0]))
            finally:
                sys.setprofile(profile)
        return getattr(builtins, name)(*args)

    def _advance(self, iterator: int) -> None:
        self.add(Guard(f"the next item of {self._iterators.pop(iterator)}", object, None))

    def _want(self, *names: Hashable) -> None:
        for name in names:
            self._names.add(name)
            for follow in self._waiting.pop(name, ()):
                follow()

    def _want_computed(self, text: object = None) -> None:
        """A text may name attributes."""
        for part in text if isinstance(text, tuple) else ():
            self._want_computed(part)
        if isinstance(text, str):
            self._computed_names.update(names := (text, *text.split(".")))
            self._want(*names)

    def _when(self, name: Hashable, follow: Callable[..., None], *args: object) -> None:
        if name in self._names:
            follow(*args)
        else:
            self._waiting[name].append(functools.partial(follow, *args))

    def _is_new(self, key: Hashable, owner: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = owner  # kept, so that its id is not reused
        return is_new

    def _watch_entry(self, path: str, space: Mapping[str, object], name: str) -> None:
        if self._is_new((id(space), name), space):
            read = functools.partial(space.get, name, MISSING)
            self._watch(path, read, name, space, self._snapshot.before(space).get(name, MISSING))

    def _watch(
        self,
        path: str,
        read: Callable[[], object],
        name: str = "",
        space: object = None,
        value: Any = MISSING,
    ) -> None:
        """`name` is what code calls the value, and `value` what it was before the capture."""
        value = read() if value is MISSING and space is None else value
        if is_plain(value):
            self.add(SameValue(path, read, value, space))
            self._snapshot.keep(value)
            self._want_computed(value)
            return
        self.add(SameObject(path, read, value, space))
        if is_large_and_flat(value):
            self._large.append((name, value, _whole(path, value)))
        else:
            self._visit(path, value)
            iterator = getattr(value, "__self__", None) if type(value) is _C_METHOD else value
            if id(iterator) in self._iterators and not _shows_progress(iterator):
                self._unseen_iterators[id(iterator)] = name

    def _narrowed(self, name: str, value: object, whole: Guard) -> Guard:
        """A guard on just what the model takes of a large value, such as its length."""
        is_hidden = name in self._computed_names or _ANY_NAME in self._names
        codes = (code for code in self._names if isinstance(code, CodeType))
        parts = None if is_hidden or not whole.holds() else parts_read(name, codes)

        def read() -> object:
            try:
                return [frozen(part(value)) for part in parts or ()]
            except (LookupError, AttributeError, TypeError):
                return None

        return whole if parts is None or read() is None else Guard(whole.path, read, read())

    def _visit(self, path: str, value: Any) -> None:
        if is_opaque(value) or not self._is_new(id(value), value):
            return
        if id(value) in self._paths:
            path = self._paths[id(value)]
            self._when(MEMBERS, self._visit_children, value)
        if id(value) in self._paths or not is_opaque(type(value)):
            self.add(
                SameObject(f"the class of {path}", functools.partial(type, value), type(value))
            )
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            state = functools.partial(pickle.dumps, value)
            self._generators.append(Guard(path.removesuffix(".__self__"), state, state()))
            return
        self._visit_content(path, value)
        for part in _CALLABLE_PARTS.get(type(value), ()):
            self._visit(f"{path}.{part}", getattr(value, part))
        self._visit_attributes(path, value)

    def _visit_children(self, module: nn.Module) -> None:
        self.hold(module)
        for child in self._snapshot.before(vars(module)[MEMBERS[-1]]).values():
            self._visit("", child)

    def _visit_content(self, path: str, value: Any) -> None:
        what = f"the content of {path}"
        if id(value) in self._inputs:
            self._state.append(value)
        elif isinstance(value, torch.Tensor):
            read = functools.partial(content_of, value)
            content, size = outside_capture(lambda: (read(), value.numel()))
            is_large = size >= LARGE and isinstance(content, tuple)
            self.add(LargeTensor(what, value, content) if is_large else Guard(what, read, content))
        elif isinstance(value, np.ndarray | set | frozenset):
            self.add(_whole(what, value))
            items = value.flat if isinstance(value, np.ndarray) else value
            for item in () if getattr(value, "dtype", object) != object else items:  # noqa: E721
                self._visit(f"an item of {path}", item)
        elif isinstance(value, MappingView) and hasattr(value, "mapping"):
            self._visit(path, value.mapping)
        elif isinstance(value, attrgetter | methodcaller):
            self._want_computed(value.__reduce__()[1])
        elif isinstance(value, dict | MappingProxyType | list | tuple | deque):
            self._visit_items(path, value)
        elif isinstance(value, FunctionType):
            self._when(value.__code__, self._visit_function, value)
        elif isinstance(value, contextvars.ContextVar):
            self._watch(path, functools.partial(_value_of, value))
        elif isinstance(value, weakref.ref):
            self._watch(f"{path}()", value)
        elif isinstance(value, _CACHED_FUNCTION):  # a hit runs no code, and returns one of these
            for held in gc.get_referents(value):
                for result in list(held.values()) if isinstance(held, dict) else [held]:
                    self._visit(f"a result of {path}", result)
        elif isinstance(value, torch.jit.ScriptModule):
            state = functools.partial(_script_state, value)
            self.add(Guard(what, state, outside_capture(state)))
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            self._iterators[id(value)] = path
            if isinstance(value, GeneratorType):
                self._iterators[id(value.gi_frame)] = path
            elif hasattr(value, "__length_hint__"):
                self.add(Guard(what, value.__length_hint__, value.__length_hint__()))
        elif (memory := _bytes_of(value)) is not None:
            self.add(Guard(what, functools.partial(_bytes_of, value), memory))

    def _visit_items(self, path: str, items: Any) -> None:
        self._snapshot.keep(items)
        if isinstance(items, Mapping):
            keys: Any = list(items)
            self.add(OfKeys(path, functools.partial(list, items), keys, items))
        else:
            keys = range(len(items))
            self.add(Guard(path, items.__len__, len(items)))
        for key in keys:
            read = functools.partial(items.__getitem__, key)
            self._watch(f"{path}[{key!r}]", read, "", items, read())
            self._visit(f"a key of {path}", key)

    def _visit_function(self, function: FunctionType) -> None:
        name, code = function.__qualname__, function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(cell_value, cell)
            self._watch(f"{variable} in the closure of {name}", read, variable)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch(f"{name}.{part}", functools.partial(getattr, function, part))

    def _visit_attributes(self, path: str, owner: Any) -> None:
        space = getattr(owner, "__dict__", None)
        if isinstance(owner, threading.local):  # each thread has a dict of its own
            self._watch(path, functools.partial(vars, owner))
        elif isinstance(space, Mapping):
            self._snapshot.keep(space)
            known = frozenset(self._snapshot.before(space))
            is_own = id(owner) in self._paths
            for name in known.difference((*MEMBERS, *CACHES, *STATE_DICT_HOOKS) if is_own else ()):
                entry = (f"{path}.{name}", space, name)
                self._when(name, self._watch_entry, *entry)
                if not str(name).startswith("__"):
                    self._when(_ANY_NAME, self._watch_entry, *entry)
            added = functools.partial(_has_new_names, space, known, self._names)
            self.add(OfKeys(f"which attributes {path} has", added, False, space))
        for kind in owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__:
            self._visit(kind.__name__, kind)
            for name in () if is_opaque(kind) else vars(kind).get("__slots__", ()):
                if isinstance(vars(kind).get(name), MemberDescriptorType):
                    read = functools.partial(getattr, owner, name, MISSING)
                    self._when(name, self._watch, f"{path}.{name}", read, name)


def _shows_progress(iterator: object) -> bool:
    """Any other can be advanced unseen, by a loop or by `zip`."""
    return isinstance(iterator, GeneratorType) or hasattr(iterator, "__length_hint__")


def _whole(path: str, value: Any) -> Guard:
    if isinstance(value, np.ndarray):
        return Guard(path, functools.partial(frozen, value), frozen(value))
    if type(value) in (dict, defaultdict, Counter):
        return Guard(path, functools.partial(dict_version, value), dict_version(value))
    return Guard(path, lambda: value, copy.copy(value))


def _has_new_names(space: Mapping[str, object], known: frozenset[str], read: set[Hashable]) -> bool:
    return not read.isdisjoint(space.keys() - known - {"_device_copy"})


def _layouts(tensors: Iterable[torch.Tensor]) -> list[object]:
    with without_torch_function():
        return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _value_of(variable: contextvars.ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _bytes_of(value: Any) -> bytes | None:
    try:
        return memoryview(value).tobytes()
    except (TypeError, ValueError):
        return None


def _script_state(module: torch.jit.ScriptModule) -> list[object]:
    return [frozen(value) for value in script_attributes(module) if is_plain(value)]
