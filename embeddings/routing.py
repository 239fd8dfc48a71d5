"""One query over all the stacks that it reads."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.engines.tensorcore import reduces_across_shards
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.packing import Buffers, Packer
from tpurec.planners.buffers import MAX_BUFFER_ENTRIES, capacity_for, power_of_two
from tpurec.planners.buffers import samples_per_device as even_share

_MAX_SLICES = 64
"""Beyond these, one gather compiles much faster."""

ByStack = dict[int, Any]
"""Something for each stack that a query reads, keyed by the stack's number."""


@dataclass(frozen=True)
class PackedBatch:
    """`samples` is the padded number of result rows on each device, of which `size` are real."""

    router: "Router"
    size: int
    samples: int
    buffers: dict[int, Buffers]
    origins: ByStack


class Router:
    """Packs a query's batches on the host, and maps its result to and from the stacks' rows."""

    def __init__(self, query: Query, engines: Sequence[Engine]) -> None:
        self.query, self._engines = query, engines
        self.num_devices = engines[0].mesh.size
        packers = (Packer(query, e.stack, reduces_across_shards(e.stack)) for e in engines)
        self._packers = {number: packer for number, packer in enumerate(packers) if packer.lanes}
        self._capacities: dict[int, dict[int, int]] = {}
        self._sequence_samples = 0

        first_columns = query.first_columns
        self._result_columns = {}
        for number, packer in self._packers.items():
            columns = np.full((len(packer.lanes), packer.stack.kind.width), -1)
            for lane, (read, piece) in packer.lanes.items():
                columns[lane, : len(piece.columns)] = first_columns[read] + np.array(piece.columns)
            self._result_columns[number] = columns.ravel()

    def pack(self, batch: IdBatch, with_origins: bool = False, exact: bool = False) -> PackedBatch:
        """Pack checked ids. Unless `exact`, batches of similar size get one padded size."""
        size = batch.num_results(self.query)
        samples = even_share(size, self.num_devices)
        if not exact and self.query.pooled:
            samples = power_of_two(samples)
        elif not exact:
            samples = self._sequence_samples = capacity_for(samples, self._sequence_samples)

        capacities = self._capacities.get(samples) or dict.fromkeys(self._packers, 0)
        while True:
            packed = {
                number: packer.pack(batch, samples, capacities[number], with_origins)
                for number, packer in self._packers.items()
            }
            needs = {number: needed for number, (_, _, needed) in packed.items()}
            if all(max(1, needs[number]) <= capacities[number] for number in needs):
                break
            capacities = self._grow(capacities, needs, samples, size)
        self._capacities[samples] = capacities
        buffers = {number: own for number, (own, _, _) in packed.items()}
        origins = {number: own for number, (_, own, _) in packed.items()}
        return PackedBatch(self, size, samples, buffers, origins)

    def _grow(
        self, capacities: dict[int, int], needs: dict[int, int], samples: int, size: int
    ) -> dict[int, int]:
        """Since this recompiles anyway, make room for a full batch, in nearly full stacks too."""
        grown = {}
        for number, current in capacities.items():
            when_full = needs[number] * samples // max(1, min(size, samples))
            grown[number] = capacity_for(2 * when_full if current else when_full, current)
            packer = self._packers[number]
            entries = max(grown[number] * self.num_devices, samples * len(packer.lanes))
            if entries > MAX_BUFFER_ENTRIES:
                raise ValueError(
                    f"This batch needs buffers of {entries:,} entries on one device, and the "
                    f"limit is {MAX_BUFFER_ENTRIES:,}. Use a smaller batch or more devices."
                )
        return grown

    def deliver(self, buffers: ByStack) -> ByStack:
        return {number: self._engines[number].deliver(one) for number, one in buffers.items()}

    def lookup(self, arrays: Sequence[Arrays], delivered: ByStack, samples: int) -> ByStack:
        return {
            number: self._engines[number].lookup(
                arrays[number]["weight"], delivered[number], samples * len(packer.lanes)
            )
            for number, packer in self._packers.items()
        }

    def assemble(self, pooled: ByStack, samples: int) -> jax.Array:
        """The stacks' pooled rows as the query's result, padded to `samples` rows a device."""
        blocks = [
            pooled[number].reshape(self.num_devices * samples, -1) for number in self._packers
        ]
        if not self.query.pooled:  # each id is zero in all stacks but its own
            return functools.reduce(jnp.add, (block[:, : self.query.width] for block in blocks))
        result_columns = np.concatenate(list(self._result_columns.values()))
        order = np.argsort(result_columns, kind="stable")[-self.query.width :]
        return _select_columns(jnp.concatenate(blocks, axis=1), order)

    def split(self, gradient: jax.Array) -> ByStack:
        """The transpose of `assemble`."""
        return {
            number: _select_columns(gradient, columns).reshape(
                -1, self._engines[number].stack.kind.width
            )
            for number, columns in self._result_columns.items()
        }

    def gain_gradients(
        self, arrays: Sequence[Arrays], delivered: ByStack, gradients: ByStack
    ) -> ByStack:
        return {
            number: self._engines[number].gain_gradients(
                arrays[number]["weight"], delivered[number], gradients[number]
            )
            for number in self._packers
        }


def _select_columns(matrix: jax.Array, columns: np.ndarray) -> jax.Array:
    """`matrix[:, columns]` as slices, which are free where the order is kept. -1 gives zeros."""
    left, right = columns[:-1], columns[1:]
    continues = np.where(left < 0, right < 0, right == left + 1)
    runs = np.split(columns, np.flatnonzero(~continues) + 1)
    if len(runs) > _MAX_SLICES:
        indices = np.where(columns < 0, matrix.shape[1], columns)
        return jnp.take(matrix, indices, axis=1, mode="fill", fill_value=0)
    return jnp.concatenate(
        [
            jnp.zeros((len(matrix), len(run))) if run[0] < 0 else matrix[:, run[0] : run[-1] + 1]
            for run in runs
        ],
        axis=1,
    )
