"""Eager lookups and updates on CPU devices, where the caller runs the kernels itself.

A process can read all its shards, so nothing is packed or exchanged. XLA would add only that, a
compilation for each size of batch, and a hand-over between threads.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query, check_ids
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.kernels import cpu
from tpurec.embeddings.kernels.cpu import jagged
from tpurec.embeddings.kernels.cpu.grouping import scratch_size
from tpurec.embeddings.kernels.cpu.threads import (
    ThreadTeam,
    count_parts,
    openmp_team,
    run_with_scratch,
    share_of_cores,
)
from tpurec.embeddings.kernels.cpu.updating import NO_SUMS, OWN_SUMS, update_kernel
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.runtime import processes, targets
from tpurec.embeddings.storage import NativeStorage
from tpurec.planners.sizing.stacks import MAX_ROWS, Stack
from tpurec.planners.spec.tables import DTYPE_BYTES

MAX_GRADIENT = 2**31 - 1
"""Its elements are numbered in int32."""

_COPIED_BYTES = 2**21
"""About a core's second cache."""


def suits(engines: Sequence[Engine], exchange_dtype: str) -> bool:
    """Not if an exchange was asked for, or would round the rows."""
    is_free = targets.exchange_switch() == "auto" and exchange_dtype == "float32"
    return (is_free or engines[0].mesh.size == 1) and all(
        isinstance(engine.storages["weight"], NativeStorage)
        and not (stack.kind.on_sparsecore or stack.kind.sums_across_shards)
        and all(len(piece.columns) == stack.kind.width for piece in stack.pieces)
        and all(piece.rows * stack.owners(piece) <= MAX_ROWS for piece in stack.pieces)
        for engine in engines
        for stack in [engine.stack]
    )


class InlineLookup:
    """A query on tables of this process, in stacks that `suits` accepts."""

    def __init__(self, query: Query, engines: Sequence[Engine]) -> None:
        self._query, self._no_rows = query, np.zeros(len(query.features), np.int64)
        self._stacks = {
            number: _StackRoutes(query, engine.stack)
            for number, engine in enumerate(engines)
            if engine.stack.pieces_by_table.keys() & query.features_by_table.keys()
        }

    def look_up(self, arrays: Sequence[Arrays], batch: IdBatch, out: np.ndarray) -> None:
        """The ids need not have been checked: this does it as it reads them."""
        bags = self._bags(batch)
        for number, stack in self._stacks.items():
            if not stack.pool(out, arrays[number], bags) and self._query.out_of_range == "raise":
                check_ids(self._query, batch)

    def update(
        self,
        arrays: Sequence[Arrays],
        batch: IdBatch,
        gradient: np.ndarray,
        settings: Mapping[int, np.ndarray],
    ) -> None:
        """Writes into `arrays`. Nobody else can hold them, since any other update consumes them."""
        bags, gradient = self._bags(batch), cpu.frozen(np.ascontiguousarray(gradient, np.float32))
        for number, stack in reversed(self._stacks.items()):
            if number in settings:
                stack.update(arrays[number], bags, gradient, cpu.frozen(settings[number]))

    def _bags(self, batch: IdBatch) -> jagged.Bags:
        query, offsets, spans = self._query, batch.offsets, batch.spans
        if not query.pooled:
            offsets, spans = np.arange(len(batch.ids) + 1), batch.id_spans
        weights = cpu.NO_WEIGHTS if batch.weights is None else cpu.frozen(batch.weights)
        first_rows = self._no_rows if query.pooled else batch.first_rows(query)
        return batch.ids, weights, offsets, spans, first_rows, query.out_of_range == "wrap"


def _team() -> ThreadTeam:
    """torchrun leaves each process one thread of OpenMP's, however many cores there are."""
    return openmp_team() if processes.count() == 1 else share_of_cores(processes.count())


class _StackRoutes:
    """Where the rows lie that a query reads in one stack."""

    def __init__(self, query: Query, stack: Stack) -> None:
        self._kind = kind = stack.kind
        self._places = np.zeros((len(stack.pieces), stack.num_devices, 2), np.int64)
        routes = []
        for number, piece in enumerate(stack.pieces):
            owners, holders = stack.owners(piece), len(piece.devices)
            self._places[number, :holders] = np.transpose(stack.runs(piece))
            for index in query.features_by_table.get(piece.table, ()):
                feature = query.features[index]
                column = query.first_columns[index] + piece.columns.start
                own = index, feature.num_embeddings, feature.mean, column
                routes.append((*own, number, piece.rows, owners, holders // owners))
        self._routes = np.array(routes, jagged.ROUTE)
        self._has_means = bool(self._routes["mean"].any())
        self._width = cpu.fixed_width((stack.rows_per_device * stack.num_devices, kind.width))
        self._zeros = np.zeros(kind.width, np.float32)
        self._known: tuple[list[weakref.ref], np.ndarray, np.ndarray] | None = None

    def pool(self, out: np.ndarray, arrays: Arrays, bags: jagged.Bags) -> bool:
        """Returns whether all ids were in range."""
        kernel, team = jagged.pooling_kernel(self._kind.dtype, self._width), _team()
        _, starts = self._addresses(arrays)
        cost = jagged.total_cost(bags[2], bags[3], self._routes)
        parts = count_parts(cost * (self._kind.width + cpu.ROW_COST), team)
        outside = np.zeros(parts, np.int64)
        work = functools.partial(kernel, out, bags, self._routes, starts, self._zeros, outside)
        run_with_scratch(work, parts, team, 2 * len(bags[0]))
        return not np.count_nonzero(outside)

    def update(
        self, arrays: Arrays, bags: jagged.Bags, gradient: np.ndarray, settings: np.ndarray
    ) -> None:
        kind, team, (addresses, _) = self._kind, _team(), self._addresses(arrays)
        routes = self._routes
        if np.count_nonzero(settings[:, 0]) < len(settings):  # some are not active
            routes = routes[settings[routes["piece"], 0] > 0]
        kernel = update_kernel(kind.optimizer, kind.dtype, self._width)
        cost = jagged.total_cost(bags[2], bags[3], routes)
        parts = count_parts(cost * (kind.width + cpu.ROW_COST), team)
        copied, size = min(len(gradient), _COPIED_BYTES // (4 * kind.width)), scratch_size(cost)
        is_weighted = self._has_means or len(bags[1]) > 0
        operands = bags, routes, self._places, gradient.shape[1], copied, is_weighted, parts
        floats = (copied + 1) * kind.width

        def work(part: int, scratch: np.ndarray) -> None:
            # Backwards, since the rows that were looked up last are still in the cache.
            grouped = jagged.group_bags(*operands, parts - 1 - part, scratch[-size:])
            rows = scratch.view(np.float32)[:floats].reshape(-1, kind.width)
            kernel(addresses, settings, gradient, 4, *grouped, rows, OWN_SUMS, NO_SUMS)

        run_with_scratch(work, parts, team, size + floats)

    def _addresses(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Of each [device, slot], and of the weights of each [piece, run]."""
        known = self._known
        if known is None or any(
            old() is not new for old, new in zip(known[0], arrays.values(), strict=True)
        ):
            addresses = np.zeros((self._places.shape[1], len(cpu.SLOTS)), np.int64)
            for slot, array in arrays.items():
                for shard in array.block_until_ready().addressable_shards:
                    device = (shard.index[0].start or 0) // len(shard.data)
                    addresses[device, cpu.SLOTS.index(slot)] = shard.data.unsafe_buffer_pointer()
            devices, rows = np.moveaxis(self._places, 2, 0)
            starts = addresses[devices, 0] + rows * self._kind.width * DTYPE_BYTES[self._kind.dtype]
            known = self._known = list(map(weakref.ref, arrays.values())), addresses, starts
        return known[1:]
