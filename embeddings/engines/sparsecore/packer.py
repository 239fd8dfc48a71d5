"""Sizes SparseCore's limits from the data, and splits a batch that no limit could hold."""

from typing import Any, cast

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.sparsecore.calls import Call, Limits, aligned
from tpurec.embeddings.engines.sparsecore.preprocessor import SortedEntries
from tpurec.embeddings.kernels.operands import Entries
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.packing.flattening import Packer
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.sparsecore import ALIGNMENT, MAX_CALL_ROWS, distinct_ids_limit, passes_for


class SparseCorePacker(Packer):
    """A packer whose buffers are the operands of SparseCore's calls."""

    def __init__(self, query: Query, stack: Stack) -> None:
        super().__init__(query, stack)
        self._partitions = stack.num_devices * stack.cores
        self._most_distinct = distinct_ids_limit(stack.kind.width, stack.num_devices, stack.cores)

    def pack(
        self, batch: IdBatch, samples: int, capacities: Capacities, with_positions: bool
    ) -> tuple[Call, np.ndarray | None]:
        cores = self.stack.cores
        bags_per_core = -(-samples // cores) * len(self.feature_shards)
        flat = self.flatten(batch, samples, with_positions)
        ordered = SortedEntries(flat, self._partitions)
        numbered = flat.entries.rows.shape[1] if ordered.is_traced else 0
        if (total := cores * max(numbered, bags_per_core)) > MAX_CALL_ROWS:
            raise ValueError(
                f"This batch has {total:,} bags or weighted ids for one device's SparseCores, and "
                f"the limit is {MAX_CALL_ROWS:,}. Use a smaller batch or more devices."
            )

        passes = capacities.sizes.get("passes", 1)
        while True:
            counts = ordered.count(passes)
            if (most_distinct := int(counts.distinct.max())) <= self._most_distinct:
                break
            wanted = passes_for(passes * most_distinct, self._most_distinct)
            passes = max(wanted, 2 * capacities.sizes.get("passes", 0))  # rarely: it recompiles
        capacities.sizes["passes"] = passes

        needed = int(aligned(counts.entries).sum(1).max()) + ALIGNMENT
        size = capacities.fit((passes, "buffer"), needed)
        ids = capacities.fit((passes, "ids"), int(counts.merged.max()))
        distinct = capacities.fit((passes, "distinct"), most_distinct, self._most_distinct)
        sizes = len(self.feature_shards), bags_per_core, max(ids, distinct), distinct
        pointers, rows, bags, weights, id_positions = ordered.write(counts, cores, size)
        by_pass = weights.swapaxes(0, 1) if ordered.is_traced else list(weights)
        entries = Entries(*cast(Any, (list(rows), list(bags), by_pass)))
        call = Call(entries, list(pointers), Limits(cores, self._partitions, *sizes))
        return call, None if id_positions is None else id_positions.swapaxes(0, 1)
