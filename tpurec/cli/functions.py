"""Calls the `file.py:function` that `tpurec plan` is given, without allocating its weights."""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tpurec.modules.sharding.planning import list_tables
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.spec.report import printable
from tpurec.planners.spec.topologies import Topology
from tpurec.step.planning import list_step

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)

_LARGE_IN_MODULE, _LARGE = 2**20, 2**24
"""The elements from which a new tensor is taken for weights: in a module's constructor, or not."""


class _WeightsOnMeta(TorchFunctionMode):
    """Puts weights on the meta device. A batch and small buffers keep their values."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES and kwargs.get("device") is None:
            blank = func(*args, **kwargs | {"device": "meta"})
            least = 1 if func is torch.empty else _LARGE_IN_MODULE
            if blank.numel() >= (least if _is_constructing() else _LARGE):
                return blank
        return func(*args, **kwargs)


def _is_constructing() -> bool:
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in frames)


def list_function(
    module: str,
    name: str,
    topology: Topology | None,
    dense_optimizer: str | None,
    batch_size: int | None,
) -> TableList:
    """The tables that the function returns and, if it returns a batch too, the model's tower."""
    sys.path.insert(0, str(Path(module).parent if module.endswith(".py") else Path.cwd()))
    problem = "gave no model"
    advice = (
        "It must take no arguments, and return a module, (module, example_batch) or a list of "
        "TorchRec's configs."
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):
            is_file = module.endswith(".py")
            names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
            if name not in names:
                raise AttributeError(f"{module} has no function {name!r}")
            made = _called(names[name])
            if _has_batch(made):
                model, batch = made
                if batch is None:
                    raise ValueError("its example batch is None")
                problem = "gave a model that cannot be captured with its example batch"
                advice = "Return the model alone to plan only its tables."
                listed = list_step(model, batch, topology, None, dense_optimizer, None, batch_size)
            else:
                listed = list_tables(made)
    except Exception as error:
        cause = printable(" ".join(str(error).split()).rstrip("."))
        raise ValueError(
            f"{module}:{name} {problem}: {type(error).__name__}: {cause}. {advice}"
        ) from None
    if not listed.tables:
        raise ValueError(f"What {module}:{name} returns has no tables.")
    return listed


def _has_batch(made: object) -> bool:
    return isinstance(made, tuple | list) and bool(made) and isinstance(made[0], nn.Module)


def _called(function: Callable[[], Any]) -> Any:
    """On the meta device. One that gives a batch is called again, so that the batch has values."""
    with contextlib.suppress(Exception), torch.device("meta"):  # making a batch may need values
        if not _has_batch(made := function()):
            return made
    with _WeightsOnMeta():
        return function()
