"""`tpurec.load`."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from etils import epath
from torch import nn

from tpurec.checkpoints.arrays import ChunkedArray
from tpurec.checkpoints.contents import Contents, DamagedCheckpoint, unwrapped
from tpurec.checkpoints.encoding import decode
from tpurec.checkpoints.folders import check_tree, locate, read_manifest
from tpurec.checkpoints.matching import optimizer_faults, report_gaps, weight_faults
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.checkpoints.restoring import Restorer
from tpurec.checkpoints.writing import finish_pending
from tpurec.embeddings import processes
from tpurec.modules.discovery import our_collections


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None) -> Any:
    """Load a checkpoint into `model` and its optimizers, and return its `extra`.

    It may have been saved under any plan and on any devices, by `tpurec.save`, `torch.save` or
    `torch.distributed.checkpoint`. Names, shapes and checksums are checked before anything
    changes. All processes call this together.

    Args:
        optimizer: an optimizer or a list of them. Those attached in backward are always loaded.

    Raises:
        DamagedCheckpoint: a file is missing, cut short or altered.
    """
    finish_pending()
    with torch.inference_mode(False), torch.no_grad():
        with processes.together("load a checkpoint"):
            where, model = locate(path), unwrapped(model)
        for collection in our_collections(model).values():
            collection.table_parameters()  # on meta, this puts them on their shards
        optimizers = Optimizers(model, optimizer)
        contents = _in_all_processes(lambda: _open(where))
        _refuse(where, weight_faults(contents.weights, model))
        _refuse(where, optimizer_faults(contents, optimizers))
        _in_all_processes(lambda: _run(contents.checks[processes.rank() :: processes.count()]))
        restorer = _in_all_processes(lambda: Restorer(contents, model, optimizers))
        _refuse(where, restorer.restore_dense())
        restorer.restore_optimizers()
        restorer.restore_tables()
    report_gaps(contents, optimizers, where)
    return contents.extra


def read_extra(path: str | os.PathLike[str]) -> Any:
    """The `extra` that `tpurec.save` was given. Only the manifest is read and checked."""
    return read_manifest(locate(path))["extra"]


def _open(path: epath.Path) -> Contents:
    manifest = read_manifest(path)
    checks: list[Callable[[], object]] = [functools.partial(check_tree, path, manifest)]

    def open_array(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> ChunkedArray:
        array = ChunkedArray(path / manifest["arrays"] / name, shape, dtype)
        checks.extend(array.checks())
        return array

    contents = decode(manifest, open_array)
    contents.checks = checks
    return contents


def _run(checks: Sequence[Callable[[], object]]) -> None:
    for check in checks:
        check()


def _refuse(path: epath.Path, faults: list[str]) -> None:
    if faults:
        raise ValueError(f"{path} does not fit this model. {' '.join(faults[:5])}")


def _in_all_processes(read: Callable[[], Any]) -> Any:
    """Damage that one process finds is raised as such in all, so all can try another checkpoint."""
    result = damage = None
    with processes.before_exchange():
        try:
            result = read()
        except DamagedCheckpoint as error:
            damage = str(error)
    for found in filter(None, processes.gather("check a checkpoint", damage)):
        raise DamagedCheckpoint(found)
    return result
