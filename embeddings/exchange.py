"""Moves ids to their owners and sums back. Every function runs on each device of the mesh."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.kernels.xla import take
from tpurec.embeddings.mesh import AXIS


def swap(by_peer: jax.Array) -> jax.Array:
    """Send `by_peer[i]` to device i, and return what each sent here."""
    return by_peer if len(by_peer) == 1 else jax.lax.all_to_all(by_peer, AXIS, 0, 0)


def send_entries(entries: Entries) -> Entries:
    """One all-to-all for rows, bags and gains. `twins` stay, as they describe the source."""
    if len(entries.rows) == 1:
        return entries
    fields = [entries.rows, entries.bags]
    if entries.gains is not None:
        fields.append(jax.lax.bitcast_convert_type(entries.gains, jnp.int32))
    rows, bags, *gains = jnp.unstack(swap(jnp.stack(fields, axis=1)), axis=1)
    received = jax.lax.bitcast_convert_type(gains[0], jnp.float32) if gains else None
    return Entries(rows, bags, received, entries.twins)


def merge_sources(entries: Entries, bags_per_source: int) -> Entries:
    """Entries [source, position] as one list, in which each source has bags of its own."""
    bags = entries.bags
    if len(bags) > 1:
        bags = _shift(bags, jnp.arange(len(bags))[:, None] * bags_per_source)
    gains = None if entries.gains is None else entries.gains.ravel()
    return Entries(entries.rows.ravel(), bags.ravel(), gains)


def merge_lookups(lookups: Sequence[tuple[Entries, jax.Array]]) -> tuple[Entries, jax.Array]:
    """Several lookups' entries and bag gradients as one, for a single update."""
    if len(lookups) == 1:
        return lookups[0]
    parts, first_bag = [], 0
    for entries, gradients in lookups:
        gains = jnp.ones(entries.rows.shape) if entries.gains is None else entries.gains
        parts.append((entries.rows, _shift(entries.bags, first_bag), gains, gradients))
        first_bag += len(gradients)
    rows, bags, gains, gradients = map(jnp.concatenate, zip(*parts, strict=True))
    return Entries(rows, bags, gains), gradients


def return_sums(partial_sums: jax.Array, targets: jax.Array, num_pooled: int) -> jax.Array:
    """Send partial sums to the sources, which add them into their pooled rows."""
    received = swap(partial_sums.reshape(*targets.shape, -1)).reshape(partial_sums.shape)
    return jax.ops.segment_sum(received, targets.ravel(), num_pooled)


def send_gradients(gradients: jax.Array, targets: jax.Array) -> jax.Array:
    """The transpose of `return_sums`."""
    return swap(take(gradients, targets)).reshape(targets.size, -1)


def share_with_replicas(entries: Entries, gradients: jax.Array) -> tuple[Entries, jax.Array]:
    """Every copy of a replicated table applies every device's gradients, in the same order."""
    everyone, all_gradients = jax.lax.all_gather((entries, gradients), AXIS, tiled=True)
    return merge_sources(everyone, len(gradients)), all_gradients


def add_twins(values: jax.Array, twins: jax.Array) -> jax.Array:
    """Sum a value for each received entry across the column shards of the same id.

    Those shards sit on any devices, but all came from one source, so they meet there.
    """
    at_source = swap(values.reshape(*twins.shape, -1)).reshape(values.shape)
    totals = jax.ops.segment_sum(at_source, twins.ravel(), twins.size)
    return swap(take(totals, twins)).reshape(values.shape)


def _shift(bags: jax.Array, by: jax.Array | int) -> jax.Array:
    return jnp.where(bags == PADDING, PADDING, bags + by)
