"""`tpurec.load`: opens a checkpoint, checks it against the model, and only then restores it."""

import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn

from tpurec.buckets import REQUESTS_AT_ONCE, AnyPath, BucketPath
from tpurec.checkpoints.arrays import ChunkedArray
from tpurec.checkpoints.contents import Contents, DamagedCheckpoint, materialise, unwrapped
from tpurec.checkpoints.encoding import decode
from tpurec.checkpoints.folders import check_tree, locate, read_manifest
from tpurec.checkpoints.importing import import_checkpoint
from tpurec.checkpoints.matching import optimizer_faults, report_gaps, weight_faults
from tpurec.checkpoints.optimizers import OptimizerOrList, Optimizers
from tpurec.checkpoints.restoring import Restorer
from tpurec.checkpoints.torch_files import DCP_METADATA
from tpurec.checkpoints.writing import finish_pending
from tpurec.embeddings.runtime import processes

_CHECKS_AT_ONCE = 4
_Result = TypeVar("_Result")


def load(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList = None,
    *,
    key: str | None = None,
) -> Any:
    """Load a checkpoint into `model` and its optimizers, and return its `extra`.

    It may have been saved under any plan and on any devices, by `tpurec.save`, `torch.save` or
    `torch.distributed.checkpoint`. Names, shapes and checksums are checked before anything
    changes. All processes call this together.

    Args:
        optimizer: an optimizer or a list of them. Those attached in backward are always loaded.
        key: where the state dict is, if a file of torch's has several that fit, as "ema/model".

    Raises:
        DamagedCheckpoint: a file is missing, cut short or altered.

    Example:
        >>> import torch, torchrec, tpurec
        >>> config = torchrec.EmbeddingBagConfig(10, 4, name="ads", feature_names=["ad"])
        >>> stock = torchrec.EmbeddingBagCollection([config])
        >>> torch.save({"model": stock.state_dict(), "epoch": 3}, "stock.pt")
        >>> tables = tpurec.EmbeddingBagCollection([config])
        >>> tpurec.load("stock.pt", tables)
        {'epoch': 3}
        >>> torch.testing.assert_close(tables.state_dict(), stock.state_dict())
    """
    finish_pending()
    with processes.together("load a checkpoint"):
        where, model = locate(path), unwrapped(model)
        materialise(model)
        optimizers = Optimizers(model, optimizer)
    contents = _in_all_processes(lambda: _open(where, model, optimizers, key))
    restore(where, contents, model, optimizers)
    report_gaps(contents, optimizers, where)
    return contents.extra


def restore(where: object, contents: Contents, model: nn.Module, optimizers: Optimizers) -> None:
    """Check all of `contents`, and only then load it."""
    with torch.inference_mode(False), torch.no_grad():
        _refuse(where, weight_faults(contents.weights, model))
        _refuse(where, optimizer_faults(contents, optimizers))
        _in_all_processes(lambda: _run_checks(contents))
        restorer = _in_all_processes(lambda: Restorer(contents, model, optimizers))
        _refuse(where, restorer.restore_dense())
        restorer.restore_optimizers()
        restorer.restore_tables()


def read_extra(path: str | os.PathLike[str] | AnyPath) -> Any:
    """The `extra` that `tpurec.save` was given. Only the manifest is read and checked.

    Example:
        >>> import torch, tpurec
        >>> from tpurec.checkpoints import read_extra
        >>> _ = tpurec.save("linear", torch.nn.Linear(2, 1), extra={"step": 7})
        >>> read_extra("linear")
        {'step': 7}
    """
    return read_manifest(locate(path))["extra"]


def _open(path: AnyPath, model: nn.Module, optimizers: Optimizers, key: str | None) -> Contents:
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    if path.is_file() or any(name == DCP_METADATA or name.endswith(".distcp") for name in names):
        if isinstance(path, BucketPath):
            raise ValueError(f"{path} is a checkpoint of torch's. Copy it to a local disk first.")
        return import_checkpoint(path, model, optimizers, key)
    if key is not None:
        raise ValueError(f"key= is for torch's files; {path} holds one model. Leave it out.")
    manifest = read_manifest(path)
    checks: list[Callable[[], object]] = [functools.partial(check_tree, path, manifest)]

    def open_array(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> ChunkedArray:
        array = ChunkedArray(path / manifest["arrays"] / name, shape, dtype)
        checks.extend(array.checks())
        return array

    contents = decode(manifest, open_array)
    contents.checks = checks
    contents.reads_at_once = REQUESTS_AT_ONCE if isinstance(path, BucketPath) else 1
    return contents


def _run_checks(contents: Contents) -> None:
    """The processes divide them among themselves."""
    checks = contents.checks[processes.rank() :: processes.count()]
    with ThreadPoolExecutor(max(_CHECKS_AT_ONCE, contents.reads_at_once)) as threads:
        for _ in threads.map(operator.call, checks):
            pass


def _refuse(path: object, faults: list[str]) -> None:
    if faults:
        raise ValueError(f"{path} does not fit this model. {' '.join(faults[:5])}")


def _in_all_processes(read: Callable[[], _Result]) -> _Result:
    """Damage that one process finds is raised as such in all, so all can try another checkpoint."""
    damage = None
    with processes.before_exchange():
        try:
            result = read()
        except DamagedCheckpoint as error:
            damage = str(error)
    for found in filter(None, processes.gather("check a checkpoint", damage)):
        raise DamagedCheckpoint(found)
    return result
