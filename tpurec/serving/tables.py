"""A run's tables, sharded for lookups alone, in plain XLA.

Training's exchange has room for the ids that it has met, and compiles again when more come. Here
every device sees all ids and keeps those that it owns, so that no choice of ids causes a compile.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.embeddings.lookup import ranking
from tpurec.embeddings.runtime.mesh import AXIS, REPLICATED, SHARDED, sharded, topology_of
from tpurec.embeddings.transfer import even_blocks
from tpurec.export.tables import SCALE_BYTES, split_int8
from tpurec.planners.search import Constraint, search
from tpurec.planners.spec.buffers import power_of_two
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table
from tpurec.training.inputs.rows import Rows

MAX_STACK_BYTES = 2**33
"""On one device, below the TPU compiler's limit for an array. A larger table stands alone."""

MAX_TABLE_ROWS = 2**31 - 1

_ALIGNMENT = 64
"""With it a CPU device takes an array over, and makes no copy."""


class Ids(NamedTuple):
    """A batch's ids. `single` is [rows, features], and the others follow the ids of its lists.

    Bags count along a row's lists, and then down the rows. Padding has the weight 0.
    """

    single: Any
    listed: Any
    bags: Any
    weights: Any


class ServedTables:
    """Where each row lies, by the planner's placements. Row r of a table is on its device r mod n.

    Args:
        entries: the tables of a run's config, of which the last `num_lists` take lists.
        in_int8: rows are kept as they were exported, and widened only once they are looked up.
    """

    _ALLOWED = Constraint(("table_wise", "row_wise"), engines=("tensorcore",))

    def __init__(
        self,
        entries: Sequence[dict[str, Any]],
        num_lists: int,
        in_int8: bool,
        mesh: Mesh,
        batch_size: int,
    ) -> None:
        self._entries, self._num_lists, self._mesh = entries, num_lists, mesh
        self.width = entries[0]["embedding_dim"]
        self._dtype = np.dtype(np.uint8 if in_int8 else np.float32)
        self._stored_width = self.width + SCALE_BYTES * in_int8
        self.plan = self._plan(batch_size)
        row_bytes = self._stored_width * self._dtype.itemsize
        filled, homes = [np.zeros(mesh.size, np.int64)], []
        for placement in self.plan.tables:
            devices, rows = (
                placement.shards[0].devices,
                placement.rows_per_device(placement.shards[0]),
            )
            offset = int(filled[-1][devices].max())
            if offset and (offset + rows) * row_bytes > MAX_STACK_BYTES:
                filled, offset = [*filled, np.zeros(mesh.size, np.int64)], 0
            filled[-1][devices] = offset + rows
            homes.append((len(filled) - 1, devices.start, len(devices), offset))
        self._homes = np.array(homes, np.int32)
        self.stacks = [
            jax.ShapeDtypeStruct(
                (mesh.size * int(rows.max()), self._stored_width),
                self._dtype,
                sharding=sharded(mesh),
            )
            for rows in filled
        ]

    def _plan(self, batch_size: int) -> Plan:
        """The planner counts float32, so an int8 row is shown to it as one of equal size."""
        words = math.ceil(self._stored_width * self._dtype.itemsize / 4)
        tables = [Table(entry["name"], entry["num_embeddings"], words) for entry in self._entries]
        if large := [table.name for table in tables if table.num_embeddings > MAX_TABLE_ROWS]:
            raise ValueError(
                f"{large[0]} has over {MAX_TABLE_ROWS:,} rows, the most that are served."
            )
        constraints = {table.path: self._ALLOWED for table in tables}
        return search(tables, topology_of(self._mesh), constraints, batch_size)

    def load(self, weights: Sequence[Any]) -> list[jax.Array]:
        """The stacks, from each table's saved rows."""
        loaded: list[jax.Array] = []
        for index, stack in enumerate(self.stacks):
            shape = len(stack) // self._mesh.size, self._stored_width
            shards = [_aligned_zeros(shape, self._dtype) for _ in range(self._mesh.size)]
            for table in np.flatnonzero(self._homes[:, 0] == index).tolist():
                self._read(table, weights[table], shards)
            arrays = [jax.device_put(shards.pop(0), device) for device in self._mesh.devices.flat]
            loaded.append(
                jax.make_array_from_single_device_arrays(stack.shape, stack.sharding, arrays)
            )
        return loaded

    def _read(self, table: int, saved: Any, shards: list[np.ndarray]) -> None:
        name, rows = self._entries[table]["name"], self._entries[table]["num_embeddings"]
        if tuple(saved.shape) != (rows, self._stored_width):
            raise ValueError(f"{name} has the shape {tuple(saved.shape)}, which its config denies")
        _, first, count, offset = self._homes[table].tolist()
        for run in even_blocks(rows, self._stored_width):
            block = saved[run.start : run.stop].clone()
            if not (split_int8(block)[1] if block.dtype == torch.uint8 else block).isfinite().all():
                raise ValueError(f"{name} has values that are not finite")
            for turn in range(min(count, len(run))):
                at, device = divmod(run.start + turn, count)
                own = block[turn::count].numpy()
                shards[first + device][offset + at : offset + at + len(own)] = own

    def pack(self, rows: Rows, size: int, capacity: int) -> Ids:
        """Padded to `size` rows, and to `capacity` ids of lists if the model has any."""
        single = np.zeros((size, rows.ids.shape[1]), np.int32)
        single[: len(rows)] = rows.ids
        listed, bags = np.zeros((2, capacity if self._num_lists else 0), np.int32)
        weights, at = np.zeros(len(listed), np.float32), 0
        for index, (bag, entry) in enumerate(
            zip(rows.bags, self._entries[single.shape[1] :], strict=True)
        ):
            lengths, values = bag.value_lengths().to_numpy(), bag.flatten().to_numpy()
            own, at = slice(at, at + len(values)), at + len(values)
            listed[own] = values
            bags[own] = np.repeat(np.arange(len(rows)) * self._num_lists + index, lengths)
            weights[own] = 1 / np.repeat(lengths, lengths) if entry["pooling"] == "mean" else 1
        return Ids(single, listed, bags, weights)

    def lookup(self, stacks: Sequence[jax.Array], ids: Ids) -> jax.Array:
        """The pooled embeddings, [rows, features x width], of which each device gets some rows."""
        return jax.shard_map(
            self._lookup,
            mesh=self._mesh,
            in_specs=(SHARDED, REPLICATED),
            out_specs=SHARDED,
            check_vma=False,
        )(stacks, ids)

    def _lookup(self, stacks: Sequence[jax.Array], ids: Ids) -> jax.Array:
        size, singles = ids.single.shape
        parts = [self._own_rows(stacks, self._homes[:singles], ids.single)] if singles else []
        if self._num_lists:
            homes = jnp.asarray(self._homes[singles:])[ids.bags % self._num_lists]
            rows = self._own_rows(stacks, homes, ids.listed) * ids.weights[:, None]
            parts.append(jax.ops.segment_sum(rows, ids.bags, size * self._num_lists))
        pooled = jnp.concatenate([part.reshape(size, -1) for part in parts], axis=1)
        return jax.lax.psum_scatter(pooled, AXIS, tiled=True) if self._mesh.size > 1 else pooled

    def _own_rows(self, stacks: Sequence[jax.Array], homes: Any, ids: jax.Array) -> jax.Array:
        """In float32, and zeros for the ids that other devices own."""
        stack_of, first, count, offset = homes.T
        is_here = first + ids % count == jax.lax.axis_index(AXIS)
        found = jnp.zeros((*ids.shape, self._stored_width), self._dtype)
        for index, stack in enumerate(stacks):
            rows = stack.at[offset + ids // count].get(mode="clip")
            found = jnp.where((is_here & (stack_of == index))[..., None], rows, found)
        if self._dtype == np.float32:
            return found
        ends = found[..., self.width :].reshape(*ids.shape, 2, 2)
        scales = jax.lax.bitcast_convert_type(ends, jnp.float16).astype(jnp.float32)
        return found[..., : self.width] * scales[..., :1] + scales[..., 1:]


class ItemTable(ServedTables):
    """The one table of a next-item model. It is split by rows, so that all devices help to rank."""

    _ALLOWED = Constraint(("row_wise",), engines=("tensorcore",))

    def __init__(self, entry: dict[str, Any], mesh: Mesh, batch_size: int) -> None:
        super().__init__([entry], 0, False, mesh, batch_size)

    def top_k(
        self, k: int, stacks: Sequence[jax.Array], queries: jax.Array, exclude: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """As `tpurec.top_k`. `exclude` is [2, ids]: each one's query, and the id or `NO_ID`."""
        num_rows, stride = self._entries[0]["num_embeddings"], self._mesh.size

        def on_device(rows: jax.Array, queries: jax.Array, exclude: jax.Array) -> Any:
            size = min(ranking.block_rows(k, queries), power_of_two(len(rows)))

            def block_at(number: jax.Array) -> tuple[jax.Array, jax.Array]:
                block = rows.at[number * size + jnp.arange(size)].get(mode="clip")
                return block, jax.lax.axis_index(AXIS) + stride * number * size

            blocks = ranking.Blocks(math.ceil(len(rows) / size), size, stride, block_at)
            return ranking.rank_blocks(blocks, num_rows, k, queries, *exclude)

        return jax.shard_map(
            on_device,
            mesh=self._mesh,
            in_specs=(SHARDED, REPLICATED, REPLICATED),
            out_specs=REPLICATED,
            check_vma=False,
        )(stacks[0], queries, exclude)


def _aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
