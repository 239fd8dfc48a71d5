"""Turns the arguments of `plan` and `size` into tables and a topology."""

import contextlib
import importlib
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpurec.planners.files.documents import as_bytes, is_structured
from tpurec.planners.files.table_lists import TableList, read_table_list
from tpurec.planners.files.topology_files import read_topology
from tpurec.planners.spec.topologies import Topology, slice_topology

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def load_tables(
    source: str, optimizer: str | None, sample: Path | None, reserve: str | None
) -> TableList:
    function = None if Path(source).exists() else _FUNCTION.fullmatch(source)
    listed = _from_function(*function.groups()) if function else read_table_list(Path(source))
    if optimizer is not None:
        listed = listed.with_optimizer(optimizer)
    if reserve is not None:
        listed = replace(listed, reserved_bytes=as_bytes(reserve, "--reserve"))
    if sample is not None:
        from tpurec.training.click_logs.samples import measure_tables

        listed, note = measure_tables(listed, sample)
        print(note, file=sys.stderr)
    return listed


def load_topology(name: str | None) -> Topology:
    if name is None:
        from tpurec.embeddings.runtime.mesh import make_mesh, topology_of

        return topology_of(make_mesh())
    return read_topology(Path(name)) if is_structured(Path(name)) else slice_topology(name)


def _from_function(module: str, name: str) -> TableList:
    """The function runs on the meta device, so that its tables take no memory."""
    import torch

    from tpurec.modules.sharding.planning import list_tables

    sys.path.insert(0, str(Path(module).parent if module.endswith(".py") else Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            is_file = module.endswith(".py")
            names: Any = (
                runpy.run_path(module) if is_file else vars(importlib.import_module(module))
            )
            if name not in names:
                raise AttributeError(f"{module} has no function {name!r}")
            with torch.device("meta"):
                listed = list_tables(names[name]())
    except Exception as error:
        raise ValueError(
            f"{module}:{name} gave no model: {type(error).__name__}: {error}. It must take no "
            "arguments, and return a module or a list of TorchRec's configs."
        ) from None
    if not listed.tables:
        raise ValueError(f"What {module}:{name} returns has no embedding collection.")
    return listed
