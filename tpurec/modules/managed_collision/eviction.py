"""Gives rows that pass to other ids new weights, and their optimizer's initial state."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpurec.optim.binding import Binding
from tpurec.optim.fused import fused_binding
from tpurec.optim.ordinary import ordinary_bindings
from tpurec.optim.rules import UnsupportedOptimizerError
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot
from tpurec.tensors.parameter import TableParameter

_RECORD = "_evictions"


@dataclass
class _Record:
    """A table learns of an ordinary optimizer only when that steps, maybe with loaded state.

    So the rows evicted since the last update, which raises the table's version, are remembered.
    """

    optimizer: Callable[[], Any] = lambda: None
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    version: int = -1

    def rows_since_update(self, table: TableParameter) -> np.ndarray:
        return self.rows if self.version == table._version else self.rows[:0]


def watch(table: TableParameter) -> None:
    """From now on, note which optimizer steps `table`."""
    _watch_steps()
    if _RECORD not in vars(table):
        vars(table)[_RECORD] = _Record()


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: note_optimizer(optimizer))


def note_optimizer(optimizer: Any) -> None:
    if hasattr(optimizer, "params"):  # TorchRec's wrappers pass the step on to a plain optimizer
        return
    for binding in ordinary_bindings(optimizer):
        record = vars(binding.parameter).get(_RECORD)
        if record is not None and record.optimizer() is not optimizer:
            record.optimizer = weakref.ref(optimizer)
            if len(rows := record.rows_since_update(binding.parameter)):
                _reset_state(binding.parameter, rows)


def draw_rows(config: Any, count: int, dtype: torch.dtype) -> np.ndarray:
    """New rows from the table's `init_fn`, which finds the values that a new table has."""
    rows = torch.randn(count, config.embedding_dim, device="cpu")
    try:
        returned = config.init_fn(rows)
        if isinstance(returned, torch.Tensor):
            rows.copy_(returned)
    except Exception as error:
        raise ValueError(
            f"The init_fn of table {config.name!r} failed on {count} evicted rows: {error}\nIt "
            "must fill any number of rows. Load pretrained weights with load_state_dict instead."
        ) from error
    return rows.to(dtype).float().numpy()


def reset_rows(table: TableParameter, rows: np.ndarray, values: np.ndarray, silently: bool) -> None:
    """`silently` hides the change from autograd, as writing through `.data` does."""
    record = vars(table)[_RECORD]
    record.rows = np.union1d(record.rows_since_update(table), rows)
    _reset_state(table, rows)
    table.store.write(table.table, "weight", rows, values)
    if not silently:
        torch.autograd.graph.increment_version(table)
    record.version = table._version


def keep_rows(table: TableParameter, rows: np.ndarray) -> Callable[[], None]:
    """A function that gives `rows` their present weights and optimizer state again."""
    store, name = table.store, table.table
    slots: list[Slot] = ["weight", *_settle_state(table)]
    kept = {slot: store.read(name, slot, rows) for slot in slots}

    def put_back() -> None:
        vars(table)[_RECORD].version = -1
        for slot, values in kept.items():
            store.write(name, slot, rows, values)

    return put_back


def _binding(table: TableParameter) -> Binding | None:
    optimizer = vars(table)[_RECORD].optimizer()
    ordinary = () if optimizer is None else ordinary_bindings(optimizer)
    return fused_binding(table) or next((one for one in ordinary if one.parameter is table), None)


def _settle_state(table: TableParameter) -> dict[Slot, float]:
    """Move state that was loaded to the shards. Returns each slot there, with its initial value."""
    binding, initial = _binding(table), {}
    if binding is not None and binding.optimizer.state.get(table):
        with contextlib.suppress(UnsupportedOptimizerError):
            initial["momentum2"] = binding.rule().initial_momentum2
            binding.prepare()
    slots = OPTIMIZER_STATE[table.store.tables[table.table].optimizer]
    return {slot: initial.get(slot, 0) for slot in slots}


def _reset_state(table: TableParameter, rows: np.ndarray) -> None:
    store, name = table.store, table.table
    for slot, initial in _settle_state(table).items():
        shape = len(rows), store.shape(name, slot)[1]
        store.write(name, slot, rows, np.full(shape, initial, np.float32))
    binding = _binding(table)
    if binding is not None and not binding.fused:
        try:
            binding.rule()
        except UnsupportedOptimizerError:  # torch steps the table, and keeps its state on the host
            for value in binding.optimizer.state.get(table, {}).values():
                if isinstance(value, torch.Tensor) and value.shape[:1] == table.shape[:1]:
                    value[torch.from_numpy(rows)] = 0
