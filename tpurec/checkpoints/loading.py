"""`tpurec.load`: opens a checkpoint, checks it against the model, and only then restores it."""

import copy
import functools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tpurec.buckets import REQUESTS_AT_ONCE, AnyPath, BucketPath, names_in
from tpurec.checkpoints.arrays import ChunkedArray
from tpurec.checkpoints.contents import (
    Contents,
    DamagedCheckpoint,
    SavedArray,
    Trained,
    as_numpy,
    decode,
    id_mappings,
    materialise,
    unwrapped,
)
from tpurec.checkpoints.folders import check_tree, locate, read_manifest
from tpurec.checkpoints.importing import import_checkpoint
from tpurec.checkpoints.matching import (
    meta_faults,
    name_faults,
    optimizer_faults,
    report_gaps,
    slots_of,
    weight_faults,
)
from tpurec.checkpoints.optimizers import Holder, OptimizerOrList, Optimizers, stored_rows
from tpurec.checkpoints.partial import PartialLoad
from tpurec.checkpoints.resizing import Grown, MovedRows, move_rows
from tpurec.checkpoints.saving import finish_pending
from tpurec.checkpoints.torch_files import DCP_METADATA
from tpurec.compat.optimizers import warmup_parameter
from tpurec.compat.parameters import swap_contents
from tpurec.compat.pytree import tree_map_only
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.transfer import Block, Part, write_blocks
from tpurec.modules.sharding.discovery import our_collections
from tpurec.optim.binding import Binding
from tpurec.optim.held import drop_held_gradients
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter

_CHECKS_AT_ONCE = 4
_Value = TypeVar("_Value")


def load(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList = None,
    *,
    strict: bool = True,
    key: str | None = None,
) -> Any:
    """Load a checkpoint into `model` and its optimizers, and return its `extra`.

    It may have been saved under any plan and on any devices, by `tpurec.save`, `torch.save` or
    `torch.distributed.checkpoint`. Names, shapes and checksums are checked before anything
    changes. All processes call this together.

    Args:
        optimizer: an optimizer or a list of them. Those attached in backward are always loaded.
        strict: if False, load what matches, and the saved rows of a table that has grown. A
            warning names the rest, which keeps its values.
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
    where, contents, model, optimizers = _prepare(path, model, optimizer, key, strict)
    partial = (
        None if strict else _in_all_processes(lambda: PartialLoad(contents, model, optimizers))
    )
    restore(where, contents, model, optimizers, partial)
    report_gaps(contents, optimizers, where, partial.notes() if partial else None)
    return contents.extra


def load_moved(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList,
    moves: Mapping[str, MovedRows],
) -> Any:
    """A strict `load`, except that the tables with these keys take their rows from other places."""
    where, contents, model, optimizers = _prepare(path, model, optimizer, None, strict=True)
    with processes.together("move a checkpoint's rows"):
        move_rows(contents, model, optimizers, moves)
    restore(where, contents, model, optimizers)
    report_gaps(contents, optimizers, where)
    return contents.extra


def _prepare(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList,
    key: str | None,
    strict: bool,
) -> tuple[AnyPath, Contents, nn.Module, Optimizers]:
    finish_pending()
    with processes.together("load a checkpoint"):
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r}.")
        where, model = locate(path), unwrapped(model)
        materialise(model)
        optimizers = Optimizers(model, optimizer)
    contents = _in_all_processes(lambda: _open(where, model, optimizers, key, strict))
    return where, contents, model, optimizers


def restore(
    where: object,
    contents: Contents,
    model: nn.Module,
    optimizers: Optimizers,
    partial: PartialLoad | None = None,
) -> None:
    """Check all of `contents`, and only then load it. With `partial`, it may lack entries."""
    with torch.inference_mode(False), torch.no_grad():
        faults = partial.faults() if partial else weight_faults(contents.weights, model)
        _refuse(where, faults + meta_faults(model))
        _refuse(where, [] if partial else optimizer_faults(contents, optimizers))
        _in_all_processes(lambda: _run_checks(contents))
        restorer = _in_all_processes(lambda: _Restorer(contents, model, optimizers))
        _refuse(where, restorer.restore_dense(partial))
        drop_held_gradients(model)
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


def _open(
    path: AnyPath, model: nn.Module, optimizers: Optimizers, key: str | None, strict: bool
) -> Contents:
    names = names_in(path)
    if path.is_file() or any(name == DCP_METADATA or name.endswith(".distcp") for name in names):
        if isinstance(path, BucketPath):
            raise ValueError(f"{path} is a checkpoint of torch's. Copy it to a local disk first.")
        return import_checkpoint(path, model, optimizers, key, strict)
    if key is not None:
        raise ValueError(f"key= is for torch's files; {path} holds one model. Leave it out.")
    return open_checkpoint(path)


def open_checkpoint(path: AnyPath) -> Contents:
    """One of `tpurec.save`'s. Only the manifest is read yet, and each chunk is checked as it is."""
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


def _in_all_processes(read: Callable[[], _Value]) -> _Value:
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


def _read(value: _Value) -> _Value:
    return tree_map_only(SavedArray, lambda array: array[...], value)


class _Restorer:
    """The loading of checked contents, in three stages: dense weights, optimizers and tables.

    Making one reads all that is not a table's, and changes nothing.
    """

    def __init__(self, contents: Contents, model: nn.Module, optimizers: Optimizers) -> None:
        self._contents, self._model, self._optimizers = contents, model, optimizers
        current = model.state_dict(keep_vars=True)
        self._tables = {
            key: entry for key, entry in current.items() if isinstance(entry, TableParameter)
        }
        self._dense = copy.copy(current)  # which keeps the modules' versions
        self._dense.clear()
        self._dense.update(
            _read(
                {key: entry for key, entry in contents.weights.items() if key not in self._tables}
            )
        )
        self._warmups, self._hidden = _read(contents.warmups), _read(contents.hidden)
        self._trained = {}
        for name, holder in optimizers.holders.items():
            if saved := contents.trained.get(name):
                settings = _read(saved.settings)
                slots = slots_of(holder, settings)
                state = {key: v if key in slots else _read(v) for key, v in saved.state.items()}
                self._trained[name] = Trained(saved.optimizer, settings, state)
        self._parts: dict[TableStore, dict[Part, SavedArray | torch.Tensor]] = defaultdict(dict)

    def restore_dense(self, partial: PartialLoad | None) -> list[str]:
        """Go through the modules' own hooks. If they object, put back what was there."""
        before = self._model.state_dict(keep_vars=True)
        for key, value in list(before.items()):
            if key in self._tables or is_lazy(value):
                del before[key]
            elif isinstance(value, torch.Tensor) and value.is_meta:
                _give_memory(before.pop(key))
            else:
                is_tensor = isinstance(value, torch.Tensor)
                before[key] = value.detach().clone() if is_tensor else copy.deepcopy(value)
        while faults := self._load_dense(partial):
            self._model.load_state_dict(before, strict=False)
            if not partial or not (withdrawn := partial.withdraw_offers()):
                return faults
            for key in withdrawn:
                del self._dense[key]
        for path, module in id_mappings(self._model).items():
            if path in self._hidden:
                module.load_checkpoint_state(self._hidden[path])
        return []

    def _load_dense(self, partial: PartialLoad | None) -> list[str]:
        try:
            missing, unexpected = self._model.load_state_dict(self._dense, strict=False)
        except (RuntimeError, ValueError, AssertionError) as error:
            return [str(error)]
        to_come = self._tables.keys() & self._contents.weights.keys()
        missing = [key for key in missing if key not in to_come]
        if partial:
            partial.note_names(missing, unexpected)
        return [] if partial else name_faults(missing, unexpected)

    def restore_optimizers(self) -> None:
        for optimizer, state in zip(self._optimizers.warmups, self._warmups, strict=False):
            optimizer.state.pop(warmup_parameter(optimizer), None)
            if state:
                optimizer.state[warmup_parameter(optimizer)] = state
            optimizer.post_load_state_dict()
        for name, saved in self._trained.items():
            self._restore_state(self._optimizers.holders[name], saved)

    def _restore_state(self, holder: Holder, saved: Trained) -> None:
        parameter: Any = holder.parameter
        holder.group.update(saved.settings)
        if not saved.state and parameter not in holder.optimizer.state:
            return
        # TorchRec's wrappers share this dict, and handles to the shards stay good.
        state, slots = holder.optimizer.state[parameter], slots_of(holder, {})
        stored = {
            key: value
            for key, value in saved.state.items()
            if key in slots and value is not None
            if holder.in_backward or not isinstance(value, TableTensor)  # a constant can stay one
        }
        kept = {key: state[key] for key in stored if stored_rows(state.get(key))}
        state.clear()
        for key, value in saved.state.items():
            if key not in stored:
                state[key] = _beside(parameter, value)
        state.update(kept)
        if stored or (slots and holder.in_backward):
            if stored and "step" not in state:  # torch's SGD shows by its buffer that it has begun
                state["step"] = torch.tensor(1.0, device="cpu")
            Binding(parameter, holder.optimizer, holder.group, holder.in_backward).prepare()
        for key, value in stored.items():
            part = parameter.table, slots[key][0]
            constant = value.source.constant() if isinstance(value, TableTensor) else None
            if constant is None:
                self._parts[parameter.store][part] = value
            else:
                parameter.store.fill(*part, Fill(constant))

    def restore_tables(self) -> None:
        for key, table in self._tables.items():
            if key in self._contents.weights:
                self._parts[table.store][table.table, "weight"] = self._contents.weights[key]
                torch.autograd.graph.increment_version(table)
        collections = our_collections(self._model)
        # Pooled ones first, since only their sizes are numbers of samples.
        for path in sorted(collections, key=lambda path: not collections[path].pooled):
            store = collections[path].store
            if not store.is_small and path in self._contents.batch_sizes:
                # No batch has come yet to be planned for, so the saved run's stands in.
                store.layout(self._contents.batch_sizes[path] * store.results_per_sample)
        for store, parts in self._parts.items():
            _write_parts(store, parts, self._contents.reads_at_once)


def _write_parts(
    store: TableStore, parts: Mapping[Part, SavedArray | torch.Tensor], at_once: int
) -> None:
    def give(block: Block) -> np.ndarray:
        dtype = store.tables[block.table].dtype if block.slot == "weight" else "float32"
        rows = parts[block.table, block.slot][block.rows.start : block.rows.stop]
        return as_numpy(rows.to(getattr(torch, dtype)))

    grown = {p: x.spans for p, x in parts.items() if isinstance(x, Grown) and p[1] == "weight"}
    write_blocks(store, parts, give, at_once, grown)


def _beside(parameter: torch.Tensor, value: _Value) -> _Value:
    """As in torch, counts stay on the CPU and the rest follows its parameter."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(parameter, TableParameter) and isinstance(tensor, TableTensor):
            return tensor
        is_like = tensor.shape == parameter.shape and tensor.is_floating_point()
        dtype = parameter.dtype if is_like and tensor.dim() else tensor.dtype
        return tensor.to(parameter.device if is_like or tensor.dim() else "cpu", dtype, copy=True)

    return tree_map_only(torch.Tensor, move, value)


def _give_memory(tensor: torch.Tensor) -> None:
    """The object stays the same, so optimizers that hold it keep working."""
    with torch.inference_mode(False):
        blank = torch.zeros_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
    swap_contents(tensor, blank)
