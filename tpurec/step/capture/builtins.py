"""Python's `int`, `float`, `len`, `type` and `isinstance`, while a model's sizes are symbolic.

The real ones must return plain numbers, which would tie the graph to one batch's sizes. A global of
the same name takes their place in the user's modules, until the capture ends.
"""

import builtins
import functools
import math
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from tpurec.compat.tracing import is_traced
from tpurec.step.capture.python_values import is_library, is_only_called, names_in

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _LikeItsBase(type):
    """Makes `isinstance` take a stand-in for the type that it stands for."""

    def __instancecheck__(cls, value: object) -> bool:
        return _isinstance(value, cls.__base__)


class _Int(int, metaclass=_LikeItsBase):
    """Gives a symbol for a symbol or an integer tensor."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        number = _symbolic(*args, *kwargs)
        return int(*args, **kwargs) if number is None else torch.sym_int(number)


class _Float(float, metaclass=_LikeItsBase):
    """Likewise."""

    def __new__(cls, *args: Any) -> Any:
        number = _symbolic(*args)
        return float(*args) if number is None else torch.sym_float(number)


class _Type(type, metaclass=_LikeItsBase):
    """Gives the type of the number that a symbol stands for."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        found = type(*args, **kwargs)
        return _PLAIN.get(found, found)


def _symbolic(value: Any = None, *others: object) -> Any:
    if not others and is_traced(value) and value.dtype in (torch.int32, torch.int64):
        return value.item()
    return value if not others and isinstance(value, torch.SymInt | torch.SymFloat) else None


def _len(value: Any) -> int:
    return value.shape[0] if is_traced(value) and value.dim() else len(value)


def _isinstance(value: object, kinds: Any) -> bool:
    plain = _PLAIN.get(type(value))
    return isinstance(value, kinds) or (plain is not None and isinstance(plain(), kinds))


def sqrt(number: Any, real: Any = math.sqrt) -> Any:
    """Stands for `math.sqrt`."""
    return (
        torch.sym_sqrt(number) if type(number) in (torch.SymInt, torch.SymFloat) else real(number)
    )


_STAND_INS = {"int": _Int, "float": _Float, "len": _len, "type": _Type, "isinstance": _isinstance}


class Builtins:
    """Give it each event of a profile function, and call `stop` at the end."""

    def __init__(self) -> None:
        self._spaces: dict[int, dict[str, Any]] = {}
        self.why_plain: str | None = None
        """What the model did that would have gone otherwise with a plain number."""

    def observe(self, frame: FrameType | None, event: str, argument: object) -> None:
        """They serve only functions that merely call them, since `type(n) is int` must hold."""
        if frame and (why := _why_plain(frame, event, argument)):
            self.why_plain = why
        frame = frame.f_back if frame and event == "return" else frame
        if frame is None or event not in ("call", "return"):
            return
        space = frame.f_globals
        module = str(space.get("__name__"))
        if is_library(module) and not module.startswith("torchrec.sparse"):
            return
        self._spaces[id(space)] = space
        _take_out(space)
        for name in _replaceable(frame.f_code):
            if frame.f_builtins.get(name) is vars(builtins)[name]:
                space.setdefault(name, _STAND_INS[name])

    def stop(self) -> None:
        for space in self._spaces.values():
            _take_out(space)


def _why_plain(frame: FrameType, event: str, argument: object) -> str | None:
    """An error counts even if the model catches it, since it then takes another path."""
    code = frame.f_code
    if event == "c_exception" and _is_models(frame):
        owners = getattr(argument, "__module__", None), type(getattr(argument, "__self__", 0))
        return f"{code.co_name} met an error in torch" if "torch" in str(owners) else None
    if event != "call":
        return None
    if code is torch.SymInt.__hash__.__code__ and frame.f_back and _is_models(frame.f_back):
        return f"{frame.f_back.f_code.co_name} takes a number for a key"
    if code is np.isscalar.__code__ and type(frame.f_locals["element"]) in _PLAIN:
        return "numpy.isscalar tests a number's type"
    if _is_models(frame) and _matches_numbers(code):
        return f"{code.co_name} matches a number's type"
    return None


def _is_models(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return not is_library(module) or module.startswith("torch.nn.modules")


def _take_out(space: dict[str, Any]) -> None:
    for name, stand_in in _STAND_INS.items():
        if space.get(name) is stand_in:
            del space[name]


@functools.lru_cache(maxsize=4096)
def _matches_numbers(code: CodeType) -> bool:
    return bool(names_in(code, "MATCH_CLASS") and names_in(code, "LOAD_GLOBAL") & {"int", "float"})


@functools.lru_cache(maxsize=4096)
def _replaceable(code: CodeType) -> list[str]:
    names = names_in(code, "LOAD_GLOBAL") & _STAND_INS.keys()
    return [name for name in names if is_only_called(code, name)]
