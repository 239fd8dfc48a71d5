"""The operands of a SparseCore call, and their format.

Ids are those of the whole stack; with S cores in all, id i is row i // S of core i % S. Each core
of a device has an equal part of the buffers. There its entries are sorted by the core that owns
them (the partition), then by row and bag. A pointer is the end of one partition, and the next
starts at the following multiple of 8. Between them lie `GAPS`; what is behind them is undefined.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries
from tpurec.embeddings.runtime.mesh import AXIS
from tpurec.planners.spec.buffers import round_up
from tpurec.planners.spec.sparsecore import ALIGNMENT

GAPS: tuple[jax.typing.ArrayLike, ...] = (PADDING, PADDING, jnp.nan)
"""The row, bag and weight between partitions, as jax-tpu-embedding leaves them."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Limits:
    """What a call is compiled for. `ids` and `distinct_ids` bound each partition of each core."""

    cores: int
    partitions: int
    feature_shards: int
    bags_per_core: int
    ids: int
    distinct_ids: int

    @property
    def pointers_per_core(self) -> int:
        return max(self.partitions, ALIGNMENT)


class Call(NamedTuple):
    """One device's ids. After `input_dist`, a batch's arrays have two more axes: device and pass.

    A batch that one call cannot take is split by row, so that each row is in one pass only. The
    packer lists the passes, to spare the host a copy; only given weights come stacked.
    """

    entries: Entries
    pointers: Any  # int32 [cores * pointers_per_core]
    limits: Limits


def aligned(count: Any) -> Any:
    return round_up(count, ALIGNMENT)


def decode(call: Call) -> tuple[jax.Array, Entries]:
    """Each entry's partition, and the entries with clean padding, as [core, position].

    The partition of padding is one past the last.
    """
    limits = call.limits
    rows, bags, weights = jax.tree.map(lambda x: x.reshape(limits.cores, -1), call.entries[:3])
    ends = call.pointers.reshape(limits.cores, -1)[:, : limits.partitions]
    positions = jnp.arange(rows.shape[1])
    partitions = jax.vmap(lambda own: jnp.searchsorted(own, positions, side="right"))(ends)
    starts = jnp.take_along_axis(jnp.pad(aligned(ends), ((0, 0), (1, 0))), partitions, axis=1)
    used = (partitions < limits.partitions) & (positions >= starts)
    clean = (jnp.where(used, rows, PADDING), jnp.where(used, bags, PADDING))
    partitions = jnp.where(used, partitions, limits.partitions)
    return partitions, Entries(*clean, jnp.where(used, weights, 0))


def stack_ids(partitions: jax.Array, rows: Buffer, limits: Limits) -> jax.Array:
    return jnp.where(rows == PADDING, PADDING, rows * limits.partitions + partitions)


def device_bags(bags: Buffer, limits: Limits) -> jax.Array:
    """Bags [core, position] as rows of the device's result."""
    first_bags = jnp.arange(limits.cores)[:, None] * limits.bags_per_core
    return jnp.where(bags == PADDING, PADDING, first_bags + bags).ravel()


def count_by_partition(chosen: jax.Array, partitions: jax.Array, limits: Limits) -> jax.Array:
    count = jax.vmap(lambda own, at: jax.ops.segment_sum(own, at, limits.partitions))
    return count(chosen.astype(jnp.int32), partitions)


def first_of_each_id(ids: jax.Array) -> jax.Array:
    before = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=PADDING)
    return (ids != PADDING) & (ids != before)


def rows_asked_here(
    partitions: jax.Array, rows: Buffer, limits: Limits, num_rows: int
) -> jax.Array:
    """For the entries of all devices, the row in this device's array, or padding."""
    partitions, rows = jax.lax.all_gather((partitions.ravel(), rows.ravel()), AXIS, tiled=True)
    device, core = jnp.divmod(partitions, limits.cores)
    own = core * (num_rows // limits.cores) + rows
    return jnp.where(device == jax.lax.axis_index(AXIS), own, PADDING)
