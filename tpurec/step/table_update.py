"""The tables' part of a step's update, and its optional delay by one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack, Router
from tpurec.embeddings.store import TableStore
from tpurec.step.clipping import Learned


class Lookup(NamedTuple):
    """A site's static side. `collection` indexes the program's layouts."""

    collection: int
    router: Router
    samples: int


class TableUpdate(NamedTuple):
    """The static side: each collection's layout and plan, and the lookups that learn."""

    layouts: tuple[TableLayout, ...] = ()
    plans: tuple[UpdatePlan, ...] = ()
    lookups: tuple[Lookup, ...] = ()

    def trace(
        self,
        tables: Sequence[list[Arrays]],
        learned: Sequence[Learned],
        settings: Sequence[ByStack[jax.Array]],
        readers: Sequence[tuple[int, ByStack[jax.Array]]] = (),
    ) -> list[list[Arrays]]:
        """`readers` are the program's results that read a collection's weights, with its index."""
        updated = list(tables)
        for index, (layout, plan) in enumerate(zip(self.layouts, self.plans, strict=True)):
            pairs = [
                (one.dist_input, lookup.router.split(one.gradient))
                for lookup, one in zip(self.lookups, learned, strict=True)
                if lookup.collection == index
            ]
            after = [result for collection, result in readers if collection == index]
            updated[index] = layout.trace_update(plan, tables[index], pairs, settings[index], after)
        return updated


@dataclass
class DelayedUpdate:
    """One batch's table update, which waits on the devices to run beside the next one's tower."""

    stores: Sequence[TableStore] = ()
    update: TableUpdate = TableUpdate()  # noqa: RUF009  # immutable
    learned: list[Learned] = field(default_factory=list)
    settings: Sequence[ByStack[Any]] = ()
    _programs: dict[TableUpdate, jax.stages.Wrapped] = field(default_factory=dict)

    def apply_now(self) -> None:
        stores, update, operands = self.stores, self.update, (self.learned, self.settings)
        if not stores:
            return
        self.stores, self.update, self.learned, self.settings = (), TableUpdate(), [], ()
        if update.layouts != tuple(store.layout() for store in stores):
            raise RuntimeError(
                "The tables were planned or stacked anew inside run(stale_rows=True), so the last "
                "batch's update of them could not be applied. Make such changes between runs."
            )
        if update not in self._programs:
            placements = [layout.placements() for layout in update.layouts]
            program = jax.jit(update.trace, out_shardings=placements, donate_argnums=0)
            self._programs[update] = program
        tables = self._programs[update]([store.materialize() for store in stores], *operands)
        for store, arrays in zip(stores, tables, strict=True):
            store.replace_arrays(arrays)
