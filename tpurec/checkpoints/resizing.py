"""Shows a saved table and its optimizer state with the rows of a table that grew or was renumbered.

Nothing is read until a block of the present rows is asked for.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tpurec.checkpoints.contents import Contents, RowIndex, SavedArray
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.compat import managed_collision as mch
from tpurec.embeddings.transfer import even_blocks
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter
from tpurec.tensors.sources import Constant

Saved = SavedArray | torch.Tensor


class MovedRows(NamedTuple):
    """For each row of a table, the saved row whose weights it takes.

    Rows that are new are filled with `initial` or take saved row 0, and start with fresh optimizer
    state. Loading reads each chunk about once if the sources of the other rows ascend.
    """

    sources: np.ndarray
    is_new: np.ndarray
    initial: float | None = None


def tables_in(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights of all embedding tables, sharded or not, by each key that they have."""
    plain = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    entries = model.state_dict(keep_vars=True).items()
    return {key: x for key, x in entries if isinstance(x, TableParameter) or id(x) in plain}


def managed_among(tables: Mapping[str, torch.Tensor], model: nn.Module) -> set[str]:
    """Every key of the tables that have an id mapping, also those outside the mapping's wrapper."""
    managed = {id(tables[key]) for key, _ in mch.state_keys(model) if key in tables}
    return {key for key, table in tables.items() if id(table) in managed}


def _constant(saved: Saved) -> float | None:
    return saved.source.constant() if isinstance(saved, TableTensor) else None


def _read(saved: Saved, start: int, stop: int) -> torch.Tensor:
    """A handle would make all its rows to give a few."""
    if (value := _constant(saved)) is None:
        return saved[start:stop]
    return torch.full((stop - start, *saved.shape[1:]), value, dtype=saved.dtype, device="cpu")


def _bounds(rows: RowIndex, count: int) -> tuple[int, int]:
    return (slice(None) if rows is ... else rows).indices(count)[:2]


@dataclass(eq=False)
class Grown(SavedArray):
    """Saved rows, and then `rest` up to `count` rows: a number, or the rows of a tensor.

    With `shares_last`, the last row is a copy of the last saved one.
    """

    saved: Saved
    rest: float | torch.Tensor
    count: int
    shares_last: bool

    def __post_init__(self) -> None:
        self.shape = (self.count, *self.saved.shape[1:])
        self.dtype = (self.rest if isinstance(self.rest, torch.Tensor) else self.saved).dtype

    @property
    def spans(self) -> list[range]:
        """The rows that come from the checkpoint."""
        last = [range(self.count - 1, self.count)] if self.shares_last else []
        return [range(self.saved.shape[0]), *last]

    def __getitem__(self, rows: RowIndex) -> torch.Tensor:
        (start, stop), known = _bounds(rows, self.count), self.saved.shape[0]
        if stop <= known:
            return _read(self.saved, start, stop).to(self.dtype)
        values = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        first = max(start, known)
        end = stop - (self.shares_last and stop == self.count)
        if start < first:
            values[: first - start] = _read(self.saved, start, first)
        if first < end:
            rest = self.rest[first:end].cpu() if isinstance(self.rest, torch.Tensor) else self.rest
            values[first - start : end - start] = rest
        if end < stop:
            values[-1:] = _read(self.saved, known - 1, known)
        return values


@dataclass(eq=False)
class _Moved(SavedArray):
    """Saved rows in other places. New rows are `initial`, or without one their source."""

    saved: Saved
    initial: float | None
    moved: MovedRows
    read: Callable[[Saved, int, int], torch.Tensor]

    def __post_init__(self) -> None:
        self.shape, self.dtype = (len(self.moved.sources), *self.saved.shape[1:]), self.saved.dtype
        self._chunk = len(even_blocks(self.saved.shape[0], math.prod(self.shape[1:]))[0])

    @functools.cached_property
    def _new_row(self) -> torch.Tensor:
        if self.initial is None:
            return self.read(self.saved, 0, self._chunk)[0].clone()
        return torch.tensor(self.initial, dtype=self.dtype, device="cpu")

    def __getitem__(self, rows: RowIndex) -> torch.Tensor:
        sources, is_new = self.moved.sources[rows], self.moved.is_new[rows]
        values = torch.empty((len(sources), *self.shape[1:]), dtype=self.dtype, device="cpu")
        if is_new.any():
            values[torch.from_numpy(np.flatnonzero(is_new))] = self._new_row
        places = np.flatnonzero(~is_new)
        cuts = np.flatnonzero(np.diff(sources[places] // self._chunk)) + 1
        for run in np.split(places, cuts) if len(places) else ():
            start = int(sources[run[0]]) // self._chunk * self._chunk
            chunk = self.read(self.saved, start, min(start + self._chunk, self.saved.shape[0]))
            values[torch.from_numpy(run)] = chunk[torch.from_numpy(sources[run] - start)]
        return values


def _initial_state(settings: Mapping[str, Any], key: str) -> float:
    setting = {"sum": "initial_accumulator_value", "step_size": "lr"}.get(key)  # Adagrad, Rprop
    return float(settings.get(setting, 0)) if setting else 0.0


def _resize(
    contents: Contents,
    key: str,
    optimizers: Optimizers,
    view: Callable[[Saved, Any], SavedArray],
    fresh: torch.Tensor | float | None,
) -> None:
    """`view` is given the weights with `fresh`, and the rows' state with its initial value."""
    known = contents.weights[key].shape[0]
    contents.weights[key] = view(contents.weights[key], fresh)
    if key not in contents.trained or key not in optimizers.holders:
        return
    state: dict[str, Any] = contents.trained[key].state
    settings = {**optimizers.holders[key].group, **contents.trained[key].settings}
    for name, saved in state.items():
        if isinstance(saved, Saved) and tuple(saved.shape[:1]) == (known,):
            initial = _initial_state(settings, name)
            state[name] = resized = view(saved, initial)
            if _constant(saved) == initial:
                state[name] = TableTensor(Constant(resized.shape, resized.dtype, initial))


def grow_table(
    contents: Contents, key: str, table: torch.Tensor, optimizers: Optimizers, shares_last: bool
) -> None:
    """Lengthen a saved table by `table`'s further rows, and its state by fresh rows."""
    view = functools.partial(Grown, count=len(table), shares_last=shares_last)
    _resize(contents, key, optimizers, view, table)


def move_rows(
    contents: Contents, model: nn.Module, optimizers: Optimizers, moves: Mapping[str, MovedRows]
) -> None:
    """Renumber the rows of some saved tables. The usual checks then judge the shapes."""
    tables = tables_in(model)
    managed = managed_among(tables, model)
    if strays := [key for key in moves if key not in tables or key in managed]:
        raise ValueError(
            f"Cannot move the rows of {strays}. Name tables by their keys in the state dict, and "
            "none that has managed collision."
        )
    by_table = {id(tables[key]): moved for key, moved in moves.items()}
    read = functools.lru_cache(maxsize=1)(_read)  # two blocks may need one chunk
    for key, table in tables.items():
        saved, moved = contents.weights.get(key), by_table.get(id(table))
        if moved is not None and isinstance(saved, Saved) and saved.shape:
            _check(key, moved, saved.shape[0], len(table))
            view = functools.partial(_Moved, moved=moved, read=read)
            _resize(contents, key, optimizers, view, moved.initial)


def _check(key: str, moved: MovedRows, saved_rows: int, rows: int) -> None:
    sources, is_new, _ = moved
    if [(x.dtype, x.shape) for x in moved[:2]] != [(np.int64, (rows,)), (np.bool_, (rows,))]:
        raise ValueError(f"{key} has {rows} rows. Give each an int64 source and a bool is_new.")
    if not 0 <= sources.min() <= sources.max() < saved_rows or sources[is_new].any():
        raise ValueError(
            f"The sources of {key} must be among its {saved_rows} saved rows, and 0 for new rows."
        )
