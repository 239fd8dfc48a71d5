"""The collectives of the tensorcore and host engines. Each runs on every device of the mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries, scaled, take
from tpurec.embeddings.runtime.mesh import AXIS
from tpurec.planners.spec.buffers import EXCHANGE_UNIT


class AllToAll(NamedTuple):
    """An all-to-all. If `ragged`, padding stays at home. Rows and gradients travel as `dtype`.

    The `counts` of the methods are [sent or received, peer], as the ids travel.
    """

    ragged: bool
    dtype: str = "float32"
    emulated: bool = False

    def both_ways(self, *sent: Buffer) -> list[jax.Array]:
        """`counts` from the numbers sent. A source's host does not know what others send."""
        by_peer = jnp.stack(sent, axis=1)
        return list(
            jnp.stack([by_peer, swap(by_peer) if self.ragged else by_peer]).transpose(2, 0, 1)
        )

    def send(self, by_peer: Buffer, counts: Buffer, padding: int | np.int32 = 0) -> jax.Array:
        """Send `by_peer[i]` to device i, and return what each sent here."""
        if not self.ragged:
            return swap(by_peer)
        peers, units = len(by_peer), by_peer.shape[1] // EXCHANGE_UNIT
        # Single narrow rows would each be padded to a whole vector.
        grouped = by_peer.reshape(peers * units, -1)
        sent, received = -(-counts // EXCHANGE_UNIT)
        all_to_all: Any = _emulated_ragged if self.emulated else jax.lax.ragged_all_to_all
        return all_to_all(
            grouped,
            jnp.full_like(grouped, padding),
            jnp.arange(peers) * units,
            sent,
            jnp.full(peers, jax.lax.axis_index(AXIS) * units),
            received,
            axis_name=AXIS,
        ).reshape(by_peer.shape)

    def rows_to_owners(self, rows: jax.Array, counts: Buffer) -> jax.Array:
        by_peer = rows.reshape(counts.shape[1], -1, rows.shape[1]).astype(self.dtype)
        return self.send(by_peer, counts).reshape(rows.shape).astype(jnp.float32)

    def rows_to_sources(self, rows: jax.Array, counts: Buffer) -> jax.Array:
        return self.rows_to_owners(rows, counts[::-1])

    def send_entries(self, entries: Entries, counts: Buffer) -> Entries:
        """Rows, bags and weights, together. `column_groups` are the source's."""
        fields, (peers, size) = [entries.rows, entries.bags], entries.rows.shape
        if entries.per_sample_weights is not None:
            fields.append(jax.lax.bitcast_convert_type(entries.per_sample_weights, jnp.int32))
        in_units = jnp.concatenate([f.reshape(peers, -1, EXCHANGE_UNIT) for f in fields], axis=2)
        received = self.send(in_units.reshape(peers, size, -1), counts, PADDING)
        parts = jnp.split(received.reshape(in_units.shape), len(fields), axis=2)
        rows, bags, *rest = (part.reshape(peers, size) for part in parts)
        weights = [
            jax.lax.bitcast_convert_type(part * (rows != PADDING), jnp.float32) for part in rest
        ]
        return Entries(rows, bags, weights[0] if weights else None, entries.column_groups)


def _emulated_ragged(
    operand: jax.Array, output: jax.Array, *counts: jax.Array, axis_name: str
) -> jax.Array:
    """The documented meaning of `ragged_all_to_all`, which XLA cannot run on CPU."""
    starts, sizes, targets, received = counts
    me, positions = jax.lax.axis_index(axis_name), jnp.arange(len(output))
    everyone = jax.lax.all_gather((operand, starts, sizes, targets), axis_name)
    for peer, (sent, start, size, target) in enumerate(zip(*everyone, strict=True)):
        within = positions - target[me]
        arrives = (within >= 0) & (within < size[me]) & (size[me] == received[peer])
        output = jnp.where(arrives[:, None], sent[start[me] + within], output)
    return output


def swap(by_peer: Buffer) -> jax.Array:
    return jnp.asarray(by_peer) if len(by_peer) == 1 else jax.lax.all_to_all(by_peer, AXIS, 0, 0)


def merge_sources(entries: Entries, bags_per_source: int) -> Entries:
    """Entries [source, position] as one list, in which each source has bags of its own."""
    bags = _shift(entries.bags, jnp.arange(len(entries.bags))[:, None] * bags_per_source)
    weights = None if entries.per_sample_weights is None else entries.per_sample_weights.ravel()
    return Entries(entries.rows.ravel(), bags.ravel(), weights)


def merge_lookups(lookups: Sequence[tuple[Entries, jax.Array]]) -> tuple[Entries, jax.Array]:
    """Several lookups' entries and bag gradients as one, for a single update."""
    if len(lookups) == 1:
        return lookups[0]
    parts, first_bag = [], 0
    for entries, gradients in lookups:
        rows, bags, weights, _ = entries
        weights = jnp.ones(rows.shape) if weights is None else weights
        parts.append((rows, _shift(bags, first_bag), weights, gradients))
        first_bag += len(gradients)
    rows, bags, weights, gradients = map(jnp.concatenate, zip(*parts, strict=True))
    return Entries(rows, bags, weights), gradients


def one_bag_each(rows: Buffer) -> Entries:
    return Entries(rows, jnp.where(rows == PADDING, PADDING, jnp.arange(len(rows))))


def sum_by_row(entries: Entries, gradients: jax.Array, num_rows: int) -> jax.Array:
    by_entry = scaled(take(gradients, entries.bags), entries.per_sample_weights)
    return jax.ops.segment_sum(by_entry, entries.rows, num_rows)


def share_with_replicas(
    entries: Entries, gradients: jax.Array, num_rows: int
) -> tuple[Entries, jax.Array]:
    """Every copy of a replicated stack applies every device's gradients, in the same order."""
    if num_rows > jax.lax.axis_size(AXIS) * len(gradients):
        everyone, all_gradients = jax.lax.all_gather((entries, gradients), AXIS)
        return merge_sources(everyone, len(gradients)), all_gradients.reshape(
            -1, gradients.shape[1]
        )
    # The stack has fewer rows than the batch has bags, so a gradient for each row is less to send.
    touched = jnp.zeros(num_rows).at[entries.rows].set(1, mode="drop")
    touched, sums = jax.lax.psum((touched, sum_by_row(entries, gradients, num_rows)), AXIS)
    return one_bag_each(jnp.where(touched > 0, jnp.arange(num_rows), PADDING)), sums


def sum_column_shards(values: jax.Array, column_groups: Any, num_groups: int) -> jax.Array:
    """Sum a value for each received entry across the column shards of the same id.

    Those shards sit on any devices, but all came from one source, so they meet there.
    """
    at_source = swap(values.reshape(*column_groups.shape, -1)).reshape(values.shape)
    totals = jax.ops.segment_sum(at_source, column_groups.ravel(), num_groups)
    return swap(take(totals, column_groups)).reshape(values.shape)


def _shift(bags: Buffer, by: jax.Array | int) -> jax.Array:
    return jnp.where(bags == PADDING, PADDING, bags + by)
