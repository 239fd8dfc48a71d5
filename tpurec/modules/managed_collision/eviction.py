"""Gives rows that pass to other ids new weights, and their optimizer's initial state.

A table learns of an ordinary optimizer only when that steps, maybe with state that it has loaded.
So the table remembers the rows evicted since its last update, which raises its version.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tpurec.compat.fields import version
from tpurec.optim.binding import Binding
from tpurec.optim.fused import fused_binding
from tpurec.optim.ordinary import ordinary_bindings
from tpurec.optim.rules import UnsupportedOptimizerError
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot
from tpurec.tensors.parameter import TableParameter


@functools.cache
def watch_steps() -> None:
    """From now on, note which optimizer steps each table."""
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: note_optimizer(optimizer))


def note_optimizer(optimizer: Optimizer) -> None:
    """If `optimizer` is new to a table, reset its state of the rows evicted in the meantime."""
    for table in (binding.parameter for binding in ordinary_bindings(optimizer)):
        if table.stepped_by is None or table.stepped_by() is not optimizer:
            table.stepped_by = weakref.ref(optimizer)
            if len(rows := _evicted_since_update(table)):
                _reset_state(table, rows)


def _evicted_since_update(table: TableParameter) -> np.ndarray:
    evicted_at, rows = table.evicted
    return rows if evicted_at == version(table) else rows[:0]


def draw_rows(config: BaseEmbeddingConfig, count: int, dtype: torch.dtype) -> np.ndarray:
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
    evicted = np.union1d(_evicted_since_update(table), rows)
    _reset_state(table, rows)
    table.store.write(table.table, "weight", rows, values)
    if not silently:
        torch.autograd.graph.increment_version(table)
    table.evicted = version(table), evicted


def keep_rows(table: TableParameter, rows: np.ndarray) -> Callable[[], None]:
    """A function that gives `rows` their present weights and optimizer state again."""
    store, name = table.store, table.table
    slots: list[Slot] = ["weight", *_settle_state(table)]
    kept = {slot: store.read(name, slot, rows) for slot in slots}

    def put_back() -> None:
        table.evicted = TableParameter.evicted
        for slot, values in kept.items():
            store.write(name, slot, rows, values)

    return put_back


def _binding(table: TableParameter) -> Binding | None:
    optimizer = table.stepped_by() if table.stepped_by else None
    ordinary = () if optimizer is None else ordinary_bindings(optimizer)
    return fused_binding(table) or next((b for b in ordinary if b.parameter is table), None)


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
