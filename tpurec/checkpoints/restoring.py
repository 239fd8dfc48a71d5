"""Puts a checkpoint's contents into a model and its optimizers."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tpurec.checkpoints.contents import Contents, SavedArray, Trained, as_numpy, id_mappings
from tpurec.checkpoints.matching import name_faults, slots_of
from tpurec.checkpoints.optimizers import Holder, Optimizers, stored_rows
from tpurec.compat.optimizers import warmup_parameter
from tpurec.compat.parameters import swap_contents
from tpurec.compat.pytree import tree_map_only
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.transfer import Block, Part, write_blocks
from tpurec.modules.sharding.discovery import our_collections
from tpurec.optim.binding import Binding
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter

_Tree = TypeVar("_Tree")


def _read(value: _Tree) -> _Tree:
    return tree_map_only(SavedArray, lambda array: array[...], value)


class Restorer:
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

    def restore_dense(self) -> list[str]:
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
        try:
            missing, unexpected = self._model.load_state_dict(self._dense, strict=False)
            faults = name_faults([key for key in missing if key not in self._tables], unexpected)
        except (RuntimeError, ValueError, AssertionError) as error:
            faults = [str(error)]
        if faults:
            self._model.load_state_dict(before, strict=False)
            return faults
        for path, module in id_mappings(self._model).items():
            if path in self._hidden:
                module.load_checkpoint_state(self._hidden[path])
        return []

    def restore_optimizers(self) -> None:
        for optimizer, saved in zip(self._optimizers.warmups, self._warmups, strict=False):
            optimizer.state.pop(warmup_parameter(optimizer), None)
            if saved:
                optimizer.state[warmup_parameter(optimizer)] = saved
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
            self._parts[table.store][table.table, "weight"] = self._contents.weights[key]
            torch.autograd.graph.increment_version(table)
        for path, collection in our_collections(self._model).items():
            store = collection.store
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

    write_blocks(store, parts, give, at_once)


def _beside(parameter: torch.Tensor, value: _Tree) -> _Tree:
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
