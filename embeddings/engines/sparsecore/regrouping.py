"""Builds new calls on the device, for an update that the lookup's own calls cannot make.

A call steps every row that it touches, once, with one set of settings. So several lookups must
become one call, and tables with different settings must part.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from tpurec.embeddings.engines.sparsecore import calls
from tpurec.embeddings.engines.sparsecore.calls import Call, Limits
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.runtime.mesh import AXIS
from tpurec.planners.spec.sparsecore import ALIGNMENT

State = TypeVar("State")


class Merged(NamedTuple):
    """All entries of a device, as [core, position] and in a call's order, without gaps."""

    partitions: jax.Array
    entries: Entries
    gradients: jax.Array
    limits: Limits

    @property
    def ids(self) -> jax.Array:
        return calls.stack_ids(self.partitions, self.entries.rows, self.limits)


def merge(lookups: Sequence[tuple[Call, jax.Array]], most_distinct: int) -> Merged:
    """`lookups` are pairs of a batch's passes and its bags' gradients."""
    parts, gradients, bags_per_core, ids, distinct = [], [], 0, 0, 0
    for passes, own_gradients in lookups:
        limits, count = passes.limits, len(passes.pointers)
        partitions, (rows, bags, weights, _) = jax.vmap(calls.decode, out_axes=1)(passes)
        bags = jnp.where(bags == PADDING, PADDING, bags + bags_per_core)
        fields = jax.tree.leaves((partitions, rows, bags, weights))
        parts.append([x.reshape(limits.cores, -1) for x in fields])
        gradients.append(own_gradients.reshape(limits.cores, limits.bags_per_core, -1))
        bags_per_core += limits.bags_per_core
        ids, distinct = ids + count * limits.ids, distinct + count * limits.distinct_ids
    joined = [jnp.concatenate(field, axis=1) for field in zip(*parts, strict=True)]
    partitions, *entries = jax.lax.sort(joined, dimension=1, num_keys=3)
    return Merged(
        partitions,
        Entries(*entries),
        jnp.concatenate(gradients, axis=1).reshape(limits.cores * bags_per_core, -1),
        replace(
            limits, bags_per_core=bags_per_core, ids=ids, distinct_ids=min(distinct, most_distinct)
        ),
    )


def for_each_call(
    merged: Merged, chosen: jax.Array, apply: Callable[[Call, State], State], state: State
) -> State:
    """Cut the `chosen` entries, by ranges of rows, into as many calls as the limits demand."""
    rows, firsts = merged.entries.rows, calls.first_of_each_id(merged.ids)

    def any_left(carried: tuple[jax.Array, State]) -> jax.Array:
        return jax.lax.psum(carried[0].sum(), AXIS) > 0

    def next_call(carried: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        left, state = carried
        ranks, _ = _rank_in_partition(merged, left & firsts)
        too_many = left & firsts & (ranks >= merged.limits.distinct_ids)
        now = left & (rows < jax.lax.pmin(jnp.where(too_many, rows, PADDING).min(), AXIS))
        return left & ~now, apply(_call_of(merged, now), state)

    return jax.lax.while_loop(any_left, next_call, (chosen & (rows != PADDING), state))[1]


def _rank_in_partition(merged: Merged, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many chosen entries precede each in its partition, and how many each partition has."""
    counts = calls.count_by_partition(chosen, merged.partitions, merged.limits)
    before = _by_entry(jnp.cumsum(counts, axis=1) - counts, merged)
    return jnp.cumsum(chosen, axis=1) - chosen - before, counts


def _by_entry(by_partition: jax.Array, merged: Merged) -> jax.Array:
    return jnp.take_along_axis(by_partition, merged.partitions, axis=1, mode="clip")


def _call_of(merged: Merged, chosen: jax.Array) -> Call:
    limits = merged.limits
    ranks, counts = _rank_in_partition(merged, chosen)
    starts = jnp.cumsum(calls.aligned(counts), axis=1) - calls.aligned(counts)
    size = chosen.shape[1] + ALIGNMENT * limits.partitions
    first_places = jnp.arange(limits.cores)[:, None] * size
    places = jnp.where(chosen, first_places + _by_entry(starts, merged) + ranks, PADDING).ravel()
    fields = (
        jnp.full(limits.cores * size, gap, values.dtype).at[places].set(values.ravel(), mode="drop")
        for values, gap in zip(jax.tree.leaves(merged.entries), calls.GAPS, strict=True)
    )
    ends = starts + counts
    spare = jnp.repeat(calls.aligned(ends[:, -1:]), limits.pointers_per_core - limits.partitions, 1)
    return Call(Entries(*fields), jnp.concatenate([ends, spare], axis=1).ravel(), limits)
