"""One eager update of a store's tables."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.batches import FeatureSpec, IdBatch, Query
from tpurec.embeddings.lookup.layout import Lookup
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.embeddings.store import TableStore
from tpurec.optim.binding import Binding
from tpurec.tensors.gradient import RowGradient


@dataclass
class Update:
    """The gradients of whole lookups and of single tables, with which `run` steps each once."""

    store: TableStore
    bindings: dict[str, Binding] = field(default_factory=dict)
    lookups: list[tuple[Lookup, np.ndarray]] = field(default_factory=list)
    _rows: dict[str, RowGradient] = field(default_factory=dict)

    def add_rows(self, binding: Binding, gradient: RowGradient) -> None:
        self.bindings[binding.parameter.table] = binding
        earlier = self._rows.get(binding.parameter.table)
        self._rows[binding.parameter.table] = (
            gradient if earlier is None else earlier.plus(gradient)
        )

    @one_at_a_time
    @uninterrupted()  # so that the tables and their counts of steps move together
    def run(self) -> None:
        if not self.bindings:
            return
        for binding in self.bindings.values():
            binding.check_resumed()
        settings = {table: binding.prepare() for table, binding in self.bindings.items()}
        if processes.count() > 1:
            what = "their tables' learning rates, other settings or the lookups that they train on"
            values = list(settings), np.array([*settings.values()], np.float64).tobytes()
            lookups = [lookup.number for lookup, _ in self.lookups]
            processes.check_equal("update tables", (*values, lookups), what)
        self.store.update_after([*self._row_lookups(), *self.lookups], settings)
        for binding in self.bindings.values():
            binding.commit()

    def _row_lookups(self) -> Iterator[tuple[Lookup, np.ndarray]]:
        """Row gradients travel as the gradient of a sequence lookup, one for each width."""
        by_width = defaultdict(list)
        for table in self.store.tables.values():
            if table.name in self._rows:
                shape = table.num_embeddings, table.embedding_dim
                by_width[table.embedding_dim].append(FeatureSpec(table.name, table.name, *shape))
        for features in by_width.values():
            gradients = [self._rows[feature.table] for feature in features]
            batch = IdBatch(
                ids=np.concatenate([gradient.ids.numpy() for gradient in gradients]),
                offsets=np.cumsum([0, *(len(gradient.ids) for gradient in gradients)]),
                spans=np.array([(index, index + 1) for index in range(len(features))]),
                is_global=True,
            )
            values = np.concatenate([gradient.values.numpy() for gradient in gradients])
            yield Lookup(_row_query(tuple(features)), batch), values


@functools.lru_cache(maxsize=256)
def _row_query(features: tuple[FeatureSpec, ...]) -> Query:
    """Queries are compared by identity, and an equal one must find the compiled program."""
    return Query(features, pooled=False)
