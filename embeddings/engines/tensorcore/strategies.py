"""The three ways in which a stack's rows reach the devices that ask for them.

Each is the buffers of a batch, with methods that one device runs on its own share:

- `deliver` brings the ids to their owners; the other methods are called on its result.
- `at_owner` gives the entries that this device pools, and their number of bags.
- `to_source` turns those bags' sums into the pooled rows; `to_owner` is its transpose.
- `gain_gradients` has the layout that `entries` had before delivery.
- `add_twins` sums a value for each of the owner's entries across column shards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tpurec.embeddings.engines.tensorcore import exchange
from tpurec.embeddings.engines.tensorcore.exchange import Wire
from tpurec.embeddings.kernels.operands import PADDING, Entries, scaled, take

ReadRows = Callable[[jax.Array], jax.Array]


class OwnRows(NamedTuple):
    """The device has every row: it is alone, or the stack is replicated."""

    entries: Entries

    def deliver(self, wire: Wire) -> "OwnRows":
        return self

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return self.entries._replace(twins=None), num_pooled

    def to_source(self, wire: Wire, sums: jax.Array, num_pooled: int) -> jax.Array:
        return sums

    def to_owner(self, wire: Wire, gradients: jax.Array) -> jax.Array:
        return gradients

    def gain_gradients(self, wire: Wire, read: ReadRows, gradients: jax.Array) -> jax.Array:
        return (read(self.entries.rows) * take(gradients, self.entries.bags)).sum(-1)

    def add_twins(self, values: jax.Array) -> jax.Array:
        return exchange.add_twins(values, self.entries.twins[None], len(values))


class PartialSums(NamedTuple):
    """Entries [owner, place] travel, and an owner returns one sum for each bag that it has ids of.

    `targets` names the pooled row that each sum is added to. Suits long bags on few devices.
    """

    entries: Entries
    targets: Any
    id_counts: Any
    sum_counts: Any

    def deliver(self, wire: Wire) -> "PartialSums":
        ids, sums = wire.both_ways(self.id_counts, self.sum_counts)
        return PartialSums(wire.send_entries(self.entries, ids), self.targets, ids, sums)

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return exchange.merge_sources(self.entries, self.targets.shape[1]), self.targets.size

    def to_source(self, wire: Wire, sums: jax.Array, num_pooled: int) -> jax.Array:
        received = wire.rows_to_sources(sums, self.sum_counts)
        return jax.ops.segment_sum(received, self.targets.ravel(), num_pooled)

    def to_owner(self, wire: Wire, gradients: jax.Array) -> jax.Array:
        return wire.rows_to_owners(take(gradients, self.targets.ravel()), self.sum_counts)

    def gain_gradients(self, wire: Wire, read: ReadRows, gradients: jax.Array) -> jax.Array:
        at_owner = OwnRows(self.at_owner(0)[0])
        by_entry = at_owner.gain_gradients(wire, read, self.to_owner(wire, gradients))
        return exchange.swap(by_entry.reshape(self.entries.rows.shape))

    def add_twins(self, values: jax.Array) -> jax.Array:
        return exchange.add_twins(values, self.entries.twins, len(values))


class DistinctRows(NamedTuple):
    """Each distinct id travels once, in `wanted` [owner, place], and its row comes back.

    The entries stay at home and index those rows. Suits short bags, and ids that repeat.
    """

    entries: Entries
    wanted: Any
    twins: Any
    counts: Any

    def deliver(self, wire: Wire) -> "DistinctRows":
        (counts,) = wire.both_ways(self.counts)
        return self._replace(wanted=wire.send(self.wanted, counts, PADDING), counts=counts)

    def at_owner(self, num_pooled: int) -> tuple[Entries, int]:
        return exchange.one_bag_each(self.wanted.ravel()), self.wanted.size

    def to_source(self, wire: Wire, sums: jax.Array, num_pooled: int) -> jax.Array:
        rows, bags, gains, _ = self.entries
        by_entry = scaled(take(wire.rows_to_sources(sums, self.counts), rows), gains)
        return jax.ops.segment_sum(by_entry, bags, num_pooled)

    def to_owner(self, wire: Wire, gradients: jax.Array) -> jax.Array:
        by_row = exchange.sum_by_row(self.entries, gradients, self.wanted.size)
        return wire.rows_to_owners(by_row, self.counts)

    def gain_gradients(self, wire: Wire, read: ReadRows, gradients: jax.Array) -> jax.Array:
        received = wire.rows_to_sources(read(self.wanted.ravel()), self.counts)
        return OwnRows(self.entries).gain_gradients(wire, lambda at: take(received, at), gradients)

    def add_twins(self, values: jax.Array) -> jax.Array:
        return exchange.add_twins(values, self.twins, len(self.entries.rows))


Delivery = OwnRows | PartialSums | DistinctRows
