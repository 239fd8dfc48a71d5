"""One query over all the stacks that it reads."""

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.base import Buffers, Engine
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.planners.spec.buffers import capacity_for, power_of_two
from tpurec.planners.spec.buffers import samples_per_device as even_share

_MAX_SLICES = 64
"""Beyond these, one gather compiles much faster."""


class ColumnSelection:
    """A matrix's `columns`, as slices, which are free where order is kept. -1 gives zeros."""

    def __init__(self, columns: np.ndarray) -> None:
        left, right = columns[:-1], columns[1:]
        continues = np.where(left < 0, right < 0, right == left + 1)
        runs = np.split(columns, np.flatnonzero(~continues) + 1)
        self._columns, self._runs = columns, [(int(run[0]), len(run)) for run in runs]

    def of(self, matrix: Any) -> Any:
        if len(self._runs) > _MAX_SLICES and not isinstance(matrix, np.ndarray):
            indices = np.where(self._columns < 0, matrix.shape[1], self._columns)
            return jnp.take(matrix, indices, axis=1, mode="fill", fill_value=0)
        zeros = matrix.__array_namespace__().zeros
        blocks = [
            matrix[:, first : first + size] if first >= 0 else zeros((len(matrix), size), "float32")
            for first, size in self._runs
        ]
        return side_by_side(blocks)


def side_by_side(blocks: Sequence[Any]) -> Any:
    return blocks[0] if len(blocks) == 1 else blocks[0].__array_namespace__().concat(blocks, axis=1)


Item = TypeVar("Item")
ByStack = dict[int, Item]
"""Something for each stack that a query reads, keyed by the stack's number."""

Sizes = tuple[int, ByStack[list[tuple[Hashable, int]]]]
"""The padded number of samples, and the capacity of each buffer."""


@dataclass(frozen=True)
class PackedBatch:
    """A batch in buffers for `samples` result rows on each device. Of all, `size` are real.

    With several processes, `size` counts the rows of the batch that was packed, `id_positions` are
    those of this process's devices, and `sizes` must be equal in all. An eager lookup leaves the
    ids that it has exchanged in `dist_input`, for backward.
    """

    router: "Router"
    size: int
    samples: int
    buffers: ByStack[Buffers]
    id_positions: ByStack[np.ndarray]
    is_global: bool = False
    sizes: Sizes = (0, {})
    dist_input: ByStack[Buffers] = field(default_factory=dict)


class Router:
    """A query on some engines. It packs batches, and maps results to and from stacks' rows."""

    def __init__(self, query: Query, engines: Sequence[Engine]) -> None:
        self.query, self._engines = query, engines
        self.mesh, self.num_devices = engines[0].mesh, engines[0].mesh.size
        packers = (engine.packer(query) for engine in engines)
        self._packers = {
            number: packer for number, packer in enumerate(packers) if packer.feature_shards
        }
        self._capacities: dict[int, dict[int, Capacities]] = defaultdict(
            lambda: {number: Capacities() for number in self._packers}
        )
        self._sequence_samples = 0

        self.feature_shards = {n: len(own.feature_shards) for n, own in self._packers.items()}
        by_stack = {}
        for number, packer in self._packers.items():
            columns = np.full((len(packer.feature_shards), packer.stack.kind.width), -1)
            for at, (feature, piece) in packer.feature_shards.items():
                columns[at, : len(piece.columns)] = query.first_columns[feature] + piece.columns
            by_stack[number] = columns.ravel()
        self._from_result = {n: ColumnSelection(columns) for n, columns in by_stack.items()}
        blocks = [np.concatenate([*by_stack.values()])] if query.pooled else by_stack.values()
        self._to_result = [
            ColumnSelection(np.argsort(own, kind="stable")[-query.width :]) for own in blocks
        ]

    def pack(
        self, batch: IdBatch, with_positions: bool = False, exact: bool = False
    ) -> PackedBatch:
        """Pack checked ids. Unless `exact`, batches of similar size get one padded size."""
        samples = even_share(batch.num_results(self.query), self.devices_for(batch))
        if not exact and self.query.pooled:
            samples = power_of_two(samples)
        elif not exact:
            samples = capacity_for(samples, self._sequence_samples)
        purpose = f"look up table {self.query.features[0].table!r}"
        while True:
            with processes.before_exchange():
                packed = self._pack_at(batch, samples, with_positions)
            offers = processes.gather(purpose, packed.sizes)
            if all(offer == offers[0] for offer in offers):
                break
            samples = self._grow_to(offers)
        if not exact and not self.query.pooled:
            self._sequence_samples = samples
        return packed

    def pack_alone(self, batch: IdBatch) -> PackedBatch:
        """`pack`, exact if pooled, with no exchange. It serves only if all get the same `sizes`."""
        samples = even_share(batch.num_results(self.query), self.devices_for(batch))
        if not self.query.pooled:
            samples = self._sequence_samples = capacity_for(samples, self._sequence_samples)
        return self._pack_at(batch, samples, with_positions=False)

    def _pack_at(self, batch: IdBatch, samples: int, with_positions: bool) -> PackedBatch:
        size = batch.num_results(self.query)
        packed = self._pack_own(batch, size, samples, with_positions)
        buffers = global_arrays.join({n: own for n, (own, _) in packed.items()}, self.mesh)
        id_positions = {number: own for number, (_, own) in packed.items()}
        sizes: Sizes = samples, {}
        if processes.count() > 1:  # in one order, so that equal sizes make equal messages
            by_stack = self._capacities[samples].items()
            sizes = samples, {n: sorted(own.sizes.items(), key=repr) for n, own in by_stack}
        return PackedBatch(self, size, samples, buffers, id_positions, batch.is_global, sizes)

    def devices_for(self, batch: IdBatch | PackedBatch) -> int:
        """How many devices the batch is spread over."""
        return self.num_devices // (1 if batch.is_global else processes.count())

    def _pack_own(
        self, batch: IdBatch, size: int, samples: int, with_positions: bool
    ) -> ByStack[Any]:
        capacities = self._capacities[samples]
        while True:
            for own in capacities.values():
                own.begin(filled=max(1, min(size, samples)) / samples)
            packed = {
                number: packer.pack(batch, samples, capacities[number], with_positions)
                for number, packer in self._packers.items()
            }
            if not any(own.outgrown for own in capacities.values()):
                return packed
            for own in capacities.values():
                own.make_room()

    def _grow_to(self, offers: Sequence[Sizes]) -> int:
        """Take on the largest `sizes` of any process. Returns their `samples`."""
        samples = max(theirs for theirs, _ in offers)
        for by_stack in (sizes for theirs, sizes in offers if theirs == samples):
            for number, own in self._capacities[samples].items():
                own.adopt(dict(by_stack[number]))
        return samples

    def forward(
        self, arrays: Sequence[Arrays], buffers: ByStack[Buffers], samples: int
    ) -> tuple[jax.Array, ByStack[Buffers], ByStack[jax.Array]]:
        """Trace a whole lookup: the ids go to their owners, and pooled rows come back.

        Returns:
            The padded result; the ids at their owners, which an update takes; and each stack's
            pooled rows, which an update in the same program must wait for.
        """
        dist_input = self.input_dist(buffers)
        pooled: ByStack[jax.Array] = {}
        for number, count in self.feature_shards.items():
            engine, weight = self._engines[number], arrays[number]["weight"]
            own = engine.in_turn(dist_input[number], pooled)
            by_bag = engine.lookup(weight, own, samples * count)
            # A TPU would pad narrow rows to 128 columns, so a sample's features go side by side.
            pooled[number] = by_bag.reshape(self.num_devices * samples, -1)
        return self.assemble(pooled), dist_input, pooled

    def input_dist(
        self, buffers: ByStack[Buffers], known: ByStack[Buffers] | None = None
    ) -> ByStack[Buffers]:
        """`known` are the stacks whose ids are at their owners already."""
        known = known or {}
        return {n: known.get(n) or self._engines[n].input_dist(one) for n, one in buffers.items()}

    def assemble(self, pooled: ByStack[Item]) -> Item:
        """The stacks' pooled rows as the query's result."""
        blocks = [pooled[number] for number in self._packers]
        if self.query.pooled:
            return self._to_result[0].of(side_by_side(blocks))
        # Each id is zero in all stacks but its own.
        return functools.reduce(operator.add, map(ColumnSelection.of, self._to_result, blocks))

    def split(self, gradient: Item) -> ByStack[Item]:
        """The transpose of `assemble`."""
        return {
            number: columns.of(gradient).reshape(-1, self._engines[number].stack.kind.width)
            for number, columns in self._from_result.items()
        }

    def per_sample_weight_grads(
        self, arrays: Sequence[Arrays], dist_input: ByStack[Buffers], gradient: jax.Array
    ) -> ByStack[jax.Array]:
        """The gradient of each entry's weight, from that of the result."""
        return {
            n: self._engines[n].per_sample_weight_grads(arrays[n]["weight"], dist_input[n], own)
            for n, own in self.split(gradient).items()
        }
