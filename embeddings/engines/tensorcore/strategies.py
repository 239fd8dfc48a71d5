"""The three ways in which a stack's rows reach the devices that ask for them.

Each is the buffers of a batch, with methods that one device runs on its own share:

- `input_dist` brings the ids to their owners; the other methods are called on its result.
- `at_owner` gives the entries that this device pools, and their number of bags.
- `output_dist` turns those bags' sums into pooled rows; `output_dist_backward` is its transpose.
- `per_sample_weight_grads` has the layout that `entries` had before `input_dist`.
- `sum_column_shards` sums a value for each of the owner's entries across column shards.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpurec.embeddings.engines.tensorcore import exchange
from tpurec.embeddings.engines.tensorcore.exchange import AllToAll
from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries, scaled, take
from tpurec.embeddings.storage import Storage


class OwnRows(NamedTuple):
    """Buffers for a device that has every row: it is alone, or the stack is replicated."""

    entries: Entries

    def input_dist(self, comm: AllToAll) -> "OwnRows":
        return self

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return self.entries._replace(column_groups=None), num_pooled

    def output_dist(self, comm: AllToAll, sums: jax.Array, num_pooled: int) -> jax.Array:
        return sums

    def output_dist_backward(self, comm: AllToAll, gradients: jax.Array) -> jax.Array:
        return gradients

    def per_sample_weight_grads(
        self, comm: AllToAll, storage: Storage, weight: jax.Array, gradients: jax.Array
    ) -> jax.Array:
        return storage.weight_gradients(weight, self.entries, gradients)

    def sum_column_shards(self, values: jax.Array) -> jax.Array:
        return exchange.sum_column_shards(
            values, jnp.asarray(self.entries.column_groups)[None], len(values)
        )


class PartialSums(NamedTuple):
    """Buffers whose entries [owner, place] travel. An owner returns a sum for each of their bags.

    That suits long bags on few devices.
    """

    entries: Entries
    targets: Buffer  # int32 [owner, sum]: the pooled row that each sum is added to
    id_counts: Buffer  # int32 [owner]
    sum_counts: Buffer  # int32 [owner]

    def input_dist(self, comm: AllToAll) -> "PartialSums":
        ids, sums = comm.both_ways(self.id_counts, self.sum_counts)
        return PartialSums(comm.send_entries(self.entries, ids), self.targets, ids, sums)

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return exchange.merge_sources(self.entries, self.targets.shape[1]), self.targets.size

    def output_dist(self, comm: AllToAll, sums: jax.Array, num_pooled: int) -> jax.Array:
        received = comm.rows_to_sources(sums, self.sum_counts)
        return jax.ops.segment_sum(received, self.targets.ravel(), num_pooled)

    def output_dist_backward(self, comm: AllToAll, gradients: jax.Array) -> jax.Array:
        return comm.rows_to_owners(take(gradients, self.targets.ravel()), self.sum_counts)

    def per_sample_weight_grads(
        self, comm: AllToAll, storage: Storage, weight: jax.Array, gradients: jax.Array
    ) -> jax.Array:
        by_sum = self.output_dist_backward(comm, gradients)
        by_entry = storage.weight_gradients(weight, self.at_owner(0)[0], by_sum)
        return exchange.swap(by_entry.reshape(self.entries.rows.shape))

    def sum_column_shards(self, values: jax.Array) -> jax.Array:
        return exchange.sum_column_shards(values, self.entries.column_groups, len(values))


class DistinctRows(NamedTuple):
    """Buffers in which each distinct id travels once, and its row comes back.

    The entries stay at home and index those rows. Suits short bags, and ids that repeat.
    """

    entries: Entries
    wanted: Buffer  # int32 [owner, place]
    column_groups: Buffer | None  # as `wanted`
    counts: Buffer  # int32 [owner]

    def input_dist(self, comm: AllToAll) -> "DistinctRows":
        (counts,) = comm.both_ways(self.counts)
        return self._replace(wanted=comm.send(self.wanted, counts, PADDING), counts=counts)

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return exchange.one_bag_each(self.wanted.ravel()), self.wanted.size

    def output_dist(self, comm: AllToAll, sums: jax.Array, num_pooled: int) -> jax.Array:
        rows, bags, weights, _ = self.entries
        by_entry = scaled(take(comm.rows_to_sources(sums, self.counts), rows), weights)
        return jax.ops.segment_sum(by_entry, bags, num_pooled)

    def output_dist_backward(self, comm: AllToAll, gradients: jax.Array) -> jax.Array:
        by_row = exchange.sum_by_row(self.entries, gradients, self.wanted.size)
        return comm.rows_to_owners(by_row, self.counts)

    def per_sample_weight_grads(
        self, comm: AllToAll, storage: Storage, weight: jax.Array, gradients: jax.Array
    ) -> jax.Array:
        received = comm.rows_to_sources(storage.read(weight, self.wanted.ravel()), self.counts)
        as_table = Storage(storage.mesh, len(received), storage.row_shape, "float32")
        return as_table.weight_gradients(received, self.entries, gradients)

    def sum_column_shards(self, values: jax.Array) -> jax.Array:
        return exchange.sum_column_shards(values, self.column_groups, len(self.entries.rows))


DistStrategy = OwnRows | PartialSums | DistinctRows
