"""The tables' part of a step's update."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack, Router
from tpurec.step.program.clipping import Learned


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
