"""Tells which Python values a guard compares, follows or leaves alone."""

import dis
import logging
import sys
from types import CellType, CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from tpurec.compat.fields import version
from tpurec.step.arguments import CONSTANTS

_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "tpurec", "jax", "numpy", "sympy"}
_LIBRARIES |= sys.stdlib_module_names
_STATEFUL_MODULES = {"os", "random", "numpy", "numpy.random"}

MISSING = object()


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_opaque(value: object) -> bool:
    """Libraries' own state, which is large, and changes without changing a result."""
    if isinstance(value, ModuleType):
        return is_library(value.__name__) and value.__name__ not in _STATEFUL_MODULES
    if isinstance(value, type):
        return is_library(value.__module__)
    is_ours = type(value).__module__.startswith("tpurec.")
    is_state = is_ours and not isinstance(value, nn.Module | torch.Tensor)
    return is_state or isinstance(value, (*CONSTANTS, logging.Logger, ManagedCollisionModule))


def is_plain(value: Any, depth: int = 8) -> bool:
    if depth and type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(is_plain(item, depth - 1) for item in items)
    return isinstance(value, (*CONSTANTS, bytes, np.generic))


def content_of(array: np.ndarray | torch.Tensor) -> bytes | int | None:
    """The bytes of a small array, which can also change through memory that it shares."""
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if type(array) is not torch.Tensor or array.requires_grad or array.is_meta:
        return None if array.requires_grad else version(array)
    if array.numel() > 2**16 and not array.is_inference():
        return version(array)
    copy = array.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy.view(-1).view(torch.uint8).numpy().tobytes()


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return MISSING


def globals_read(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
