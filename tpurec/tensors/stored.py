"""Rows that live in a `TableStore`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tpurec.compat.fields import OpOverload, schema
from tpurec.embeddings import store as stores
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.runtime import processes
from tpurec.planners.spec.tables import Slot
from tpurec.tensors.sources import Source, View, gathering, may_gather

aten = torch.ops.aten


class StoredRows(Source):
    """A range of rows of a table's weights, or of one slot of its optimizer state."""

    def __init__(self, store: stores.TableStore, table: str, slot: Slot, rows: range | None = None):
        self.store, self.table, self.slot = store, table, slot
        num_rows, width = store.shape(table, slot)
        self.rows = range(num_rows) if rows is None else rows
        self._is_whole = len(self.rows) == num_rows
        dtype = store.tables[table].dtype if slot == "weight" else "float32"
        super().__init__((len(self.rows), width), getattr(torch, dtype))

    def read(self) -> torch.Tensor:
        if self._is_whole and processes.count() > 1 and not self._may_gather():
            raise RuntimeError(
                f"Table {self.table!r} is spread over {processes.count()} processes, so one of "
                "them cannot read it. Call tpurec.save(path, model) in all of them or, for a "
                "model that fits on each host, tpurec.unshard(model). To compute with it, use "
                "tpurec.compile or tpurec.top_k."
            )
        return self.read_rows(self.rows)

    def write(self, values: torch.Tensor) -> None:
        if values.numel() > stores.SMALL_ELEMENTS:
            warnings.warn(
                f"An operation on table {self.table!r} copied all of it to the host and back. "
                "Slices of rows, copy_, fill_, uniform_, normal_ and arithmetic with numbers or "
                "whole tables avoid that.",
                stacklevel=2,
            )
        self.write_rows(self.rows, values)

    def copy_from(self, other: "Source | torch.Tensor") -> None:
        """Overwrite all rows, without gathering `other` if it is stored too."""
        is_large = not self.store.is_small
        if isinstance(other, StoredRows) and other.shape == self.shape and is_large:
            origin = other.store, other.table, other.slot
            if origin != (self.store, self.table, self.slot):
                for block in stores.row_blocks(*self.shape):
                    self.write_rows(self.rows[block], other.read_rows(other.rows[block]))
                return
        constant = other.constant() if isinstance(other, Source) else None
        if constant is not None and self._is_whole:
            self.store.fill(self.table, self.slot, Fill(shift=constant))
        else:
            with gathering():
                values = other.read() if isinstance(other, Source) else other
            self.write_rows(self.rows, values.broadcast_to(self.shape))

    def shortcut(self, op: OpOverload, *args: Any, **kwargs: Any) -> Source | torch.Tensor | None:
        if op in (aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.index.Tensor):
            return self._take_rows(op, *args)
        if op is aten.copy_.default:
            self.copy_from(args[0])
        elif op is aten.index_put_.default:
            return self._put_rows(*args)
        elif self.store.is_small:  # run by torch itself, which gives TorchRec's random numbers
            if op not in _FILLS:
                return None
            # The old values are not read, since that would allocate the table.
            blank = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            self.write_rows(self.rows, op(blank, *args, **kwargs))
        elif self._is_whole and op in _FILLS:
            self.store.fill(self.table, self.slot, _FILLS[op](*args, **kwargs))
        elif _changes_each_element(op, (*args, *kwargs.values())):
            for block in stores.row_blocks(*self.shape):
                self.write_rows(
                    self.rows[block], op(self.read_rows(self.rows[block]), *args, **kwargs)
                )
        else:
            return None
        return self

    def _may_gather(self) -> bool:
        return may_gather.get() or (self.store.gathers_when_all_read and processes.all_come())

    def _take_rows(self, op: OpOverload, *args: Any) -> Source | torch.Tensor | None:
        if op is aten.index.Tensor:
            ids = self._ids(args[0])
            return (
                None if ids is None else self.read_rows(ids.ravel()).view(*ids.shape, self.shape[1])
            )
        if not args or args[0] != 0:
            return None
        if op is aten.index_select.default:
            ids = self._ids(args[1:]) if args[1].dim() == 1 and (args[1] >= 0).all() else None
            return None if ids is None else self.read_rows(ids)
        if op is aten.slice.Tensor:
            rows = self.rows[slice(*(*args[1:], None, None)[:3])]
            return StoredRows(self.store, self.table, self.slot, rows) if rows.step == 1 else None
        row = self.rows[args[1]]
        one_row = StoredRows(self.store, self.table, self.slot, range(row, row + 1))
        like = torch.empty(self.shape[1], dtype=self.dtype, device="meta")
        return View(one_row, lambda rows: rows[0], like)

    def _put_rows(
        self, indices: list[object], values: Any, accumulate: bool = False
    ) -> Source | None:
        ids = self._ids(indices)
        if ids is None or isinstance(values, Source):
            return None
        distinct, places = np.unique(ids, return_inverse=True)
        rows = self.read_rows(distinct).index_put_((torch.from_numpy(places),), values, accumulate)
        self.write_rows(distinct, rows)
        return self

    def _ids(self, indices: Sequence[object]) -> np.ndarray | None:
        """The table's ids for `self[indices]`, if that is one tensor of valid row numbers."""
        index, count = indices[0], len(self.rows)
        if len(indices) != 1 or type(index) is not torch.Tensor or index.dtype != torch.int64:
            return None
        if not index.dim() or not index.numel() or index.min() < -count or index.max() >= count:
            return None
        return self.rows.start + index.numpy() % count

    def read_rows(self, ids: np.ndarray | range) -> torch.Tensor:
        """A copy of some rows, by their ids in the whole table."""
        return torch.from_numpy(self.store.read(self.table, self.slot, ids)).to(self.dtype)

    def write_rows(self, ids: np.ndarray | range, values: torch.Tensor) -> None:
        rounded = values.detach().to("cpu", self.dtype).float()
        self.store.write(self.table, self.slot, ids, rounded.numpy())


class StateRows(Source):
    """One slot of a table's optimizer state. It keeps its values if another takes the slot."""

    def __init__(self, rows: StoredRows) -> None:
        super().__init__(rows.shape, rows.dtype)
        self.held: StoredRows | torch.Tensor = rows

    def move_to_host(self) -> None:
        with gathering():
            self.held = self.read()

    def read(self) -> torch.Tensor:
        return self.held.read() if isinstance(self.held, Source) else self.held

    def write(self, values: torch.Tensor) -> None:
        if isinstance(self.held, Source):
            self.held.write(values)
        else:
            self.held = values

    def shortcut(self, op: OpOverload, *args: Any, **kwargs: Any) -> Source | torch.Tensor | None:
        if not isinstance(self.held, Source) or op.is_view:  # a view must follow a later move
            return None
        result = self.held.shortcut(op, *args, **kwargs)
        return self if result is self.held else result


def _seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**32, (), generator=generator, device="cpu"))


_FILLS: dict[object, Callable[..., Fill]] = {
    aten.zero_.default: Fill,
    aten.fill_.Scalar: Fill,
    aten.uniform_.default: lambda low=0.0, high=1.0, generator=None: Fill(
        low, high - low, "uniform", _seed(generator)
    ),
    aten.normal_.default: lambda mean=0.0, std=1.0, generator=None: Fill(
        mean, std, "normal", _seed(generator)
    ),
}


def _changes_each_element(op: OpOverload, operands: Sequence[object]) -> bool:
    """Whether `op` works in place with nothing but numbers, and so can go block by block."""
    has_arrays = any(isinstance(x, Source | torch.Tensor) and len(x.shape) for x in operands)
    in_place = schema(op).name.endswith("_") and torch.Tag.pointwise in op.tags
    return (in_place or op in _FILLS) and not has_arrays
