"""The two calls of `hardware` in plain XLA, on the same buffers and the same layout of rows.

A call that breaks its limits, its order or its padding is undefined on a TPU. Here it gives NaN.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tpurec.embeddings.engines.sparsecore import calls, hardware
from tpurec.embeddings.engines.sparsecore.calls import Call
from tpurec.embeddings.engines.sparsecore.optimizer import RowStep
from tpurec.embeddings.engines.tensorcore.exchange import one_bag_each
from tpurec.embeddings.kernels.operands import PADDING, Entries, scaled, take
from tpurec.embeddings.kernels.xla import sum_by_distinct_row
from tpurec.embeddings.runtime.mesh import AXIS


def lookup(call: Call, weight: jax.Array) -> jax.Array:
    result = jax.eval_shape(hardware.lookup, call, weight)  # the library's own checks
    rows, bags, weights, _ = _requests(call, len(weight))
    fetched = jax.lax.psum_scatter(take(weight, rows), AXIS, tiled=True)
    return jax.ops.segment_sum(scaled(fetched, weights), bags, len(result)) + _penalty(call)


def update(
    call: Call,
    arrays: Sequence[jax.Array],
    gradients: jax.Array,
    step: RowStep,
    settings: jax.Array,
) -> list[jax.Array]:
    requested, bags, weights, _ = _requests(call, len(arrays[0]))
    by_entry = scaled(take(gradients, bags), weights) + _penalty(call)
    everyone = jax.lax.all_gather(by_entry, AXIS, tiled=True)
    rows, *_, summed = sum_by_distinct_row(one_bag_each(requested), everyone)
    wide_settings = (jnp.broadcast_to(value, summed.shape) for value in settings)
    stepped = step(summed, *(take(array, rows) for array in arrays), *wide_settings)
    return [old.at[rows].set(new, mode="drop") for old, new in zip(arrays, stepped, strict=True)]


def _requests(call: Call, num_rows: int) -> Entries:
    """The rows that all devices ask of this one, with this one's own bags and weights."""
    partitions, (rows, bags, weights, _) = calls.decode(call)
    rows = calls.rows_asked_here(partitions, rows, call.limits, num_rows)
    return Entries(rows, calls.device_bags(bags, call.limits), jax.tree.map(jnp.ravel, weights))


def _penalty(call: Call) -> jax.Array:
    limits = call.limits
    partitions, (rows, bags, _, _) = calls.decode(call)
    used = rows != PADDING
    firsts = calls.first_of_each_id(calls.stack_ids(partitions, rows, limits))
    follows = used[:, 1:] & (partitions[:, 1:] == partitions[:, :-1])
    descends = jnp.where(firsts[:, 1:], jnp.diff(rows), jnp.diff(bags)) < 0
    last_ends = call.pointers.reshape(limits.cores, -1)[:, limits.partitions - 1, None]
    gaps = (~used & (jnp.arange(rows.shape[1]) < calls.aligned(last_ends))).ravel()
    is_broken = (
        (gaps & ((call.entries.rows != PADDING) | (call.entries.bags != PADDING))).any()
        | (calls.count_by_partition(used, partitions, limits).max() > limits.ids)
        | (calls.count_by_partition(firsts, partitions, limits).max() > limits.distinct_ids)
        | (call.pointers.max() > rows.shape[1])
        | (used & (bags >= limits.bags_per_core)).any()
        | (follows & descends).any()
    )
    return jnp.where(is_broken, jnp.nan, 0)
