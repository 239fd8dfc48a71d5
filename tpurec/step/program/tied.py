"""Tables that the tower computes with as a whole, as it does with a tied output layer.

Such a table has a gradient for every row, which is an array like its weights. The gradients of its
lookups are added to that, so that its optimizer steps once.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tpurec.dense.padding.arrays import Extent, Padded, joined
from tpurec.embeddings.batches import IdBatch, Query, Terms, terms_of
from tpurec.embeddings.kernels.operands import PADDING, Arrays
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.lookup.whole import WholeTable
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.step.program.clipping import Learned

MAX_EXCHANGED_ELEMENTS = 2**28
"""Unless a table stays where it is, a device may hold a copy of it, and of its gradient."""


class Tied(NamedTuple):
    """The static side. `collection` indexes the program's layouts, and `member` its settings."""

    collection: int
    stack: int
    whole: WholeTable
    member: int | None

    @classmethod
    def of(
        cls,
        collection: int,
        layout: TableLayout,
        table: str,
        shape: Sequence[int],
        member: int | None,
    ) -> "Tied":
        stack = layout.stack_of[table]
        return cls(collection, stack, WholeTable(layout.engines[stack], table, shape[0]), member)

    def check_size(self, width: int, line: str) -> None:
        whole = self.whole
        stays = whole.stays and whole.engine.stack.kind.engine != "host"
        if not stays and whole.num_rows * width > MAX_EXCHANGED_ELEMENTS:
            raise NotImplementedError(
                f"The model computes with all of table {whole.table!r}{line}. Beyond "
                f"{MAX_EXCHANGED_ELEMENTS:,} weights, that needs the table row_wise in device "
                "memory. Constrain its plan so, or look up just the rows that the model needs."
            )

    def read(self, tables: Sequence[Sequence[Arrays]]) -> jax.Array:
        return self.whole.read(tables[self.collection][self.stack]["weight"])

    def as_tensor(self, array: jax.Array) -> jax.Array | Padded:
        whole, width = self.whole, array.shape[1]
        if whole.owners == 1:
            return array
        rows = Extent(whole.num_rows, len(array), dealt=(whole.owners, whole.first_run))
        return Padded(array, ((rows,), joined([Extent(width, width)])))


LookupTerms = dict[tuple[int, int], Terms]
"""What the lookups add to a table's gradient, by lookup and feature."""


def lookup_terms(
    tied: Tied,
    lookups: Sequence[tuple[int, Query, IdBatch]],
    capacities: Capacities,
    compile_key: Hashable,
) -> LookupTerms:
    """`lookups` give the number of their collection, their query and their ids."""
    found = {}
    for number, (collection, query, batch) in enumerate(lookups):
        for index, read in enumerate(query.features):
            if (collection, read.table) == (tied.collection, tied.whole.table):
                found[number, index] = terms_of(query, batch, index)
    name = tied.collection, tied.whole.table
    needs = {(name, *key): len(own.rows) for key, own in found.items()}
    sizes = capacities.fit_all(needs, compile_key)
    return {key: _padded(own, sizes[name, *key]) for key, own in found.items()}


def _padded(terms: Terms, size: int) -> Terms:
    spare = (0, size - len(terms.rows))
    return Terms(
        np.pad(terms.results, spare).astype(np.int32),
        np.pad(terms.rows, spare, constant_values=PADDING).astype(np.int32),
        np.pad(terms.weights, spare),
    )


def with_lookups(
    tied: Tied,
    gradient: jax.Array,
    terms: LookupTerms,
    queries: Sequence[Query],
    learned: Sequence[Learned],
) -> jax.Array:
    for (number, index), (sources, ids, weights) in terms.items():
        query, (_, rows, position_weights) = queries[number], learned[number]
        if query.pooled:
            rows = rows[:, query.first_columns[index] :][:, : gradient.shape[1]]
        factors = weights if position_weights is None else position_weights[weights.astype(int)]
        places = tied.whole.places(ids)  # type: ignore[arg-type]
        gradient = gradient.at[places].add(rows[sources] * factors[:, None], mode="drop")
    return gradient
