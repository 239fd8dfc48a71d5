"""A matrix in device memory: the reference, which XLA alone can serve on any device."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.kernels import cpu
from tpurec.embeddings.kernels.operands import Buffer, Entries, scaled, take
from tpurec.embeddings.kernels.rounding import decode, storage_dtype
from tpurec.embeddings.runtime.mesh import sharded


@dataclass(frozen=True)
class Storage:
    """The form of one array of a stack.

    Methods that take `array` run on one device, and pass rows in their stored bits.
    """

    mesh: Mesh
    rows_in_use: int
    row_shape: tuple[int, ...]
    dtype: str

    on_host: ClassVar[bool] = False
    block_unit: ClassVar[int] = 1
    """The rows of a device, and the starts and sizes of blocks, are multiples of this."""

    @property
    def rows(self) -> int:
        return self.rows_in_use

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    def on_device(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, *self.row_shape), storage_dtype(self.dtype))

    def placement(self) -> Any:
        """What `jit` takes as the array's sharding."""
        return sharded(self.mesh)

    def describe(self) -> jax.ShapeDtypeStruct:
        own = self.on_device()
        shape = (self.mesh.size * own.shape[0], *own.shape[1:])
        return jax.ShapeDtypeStruct(shape, own.dtype, sharding=self.placement())

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        """All devices' rows, on the host, as `describe` has them."""
        return rows.reshape(-1, *self.row_shape)

    def zeros(self) -> jax.Array:
        return jnp.zeros(self.on_device().shape, self.on_device().dtype)

    def take(self, array: jax.Array, rows: Buffer) -> jax.Array:
        """Padding gives zeros."""
        return take(array, rows)

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        """`rows` are distinct and ascending, with any padding at the end."""
        return array.at[rows].set(values, mode="drop", indices_are_sorted=True)

    def read_block(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, start, size)

    def write_block(self, array: jax.Array, start: jax.Array, values: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, values, start, 0)

    def read(self, array: jax.Array, rows: Buffer) -> jax.Array:
        """Rows as float32."""
        return decode(self.take(array, rows), self.dtype)

    def pool(self, array: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
        by_entry = scaled(self.read(array, entries.rows), entries.per_sample_weights)
        return jax.ops.segment_sum(by_entry, entries.bags, num_bags)

    def weight_gradients(
        self, array: jax.Array, entries: Entries, gradients: jax.Array
    ) -> jax.Array:
        """The gradient of each entry's weight, from those of the bags of `pool`."""
        return (self.read(array, entries.rows) * take(gradients, entries.bags)).sum(-1)


class NativeStorage(Storage):
    """The same matrix on CPU, where the Numba kernels serve it."""

    def zeros(self) -> jax.Array:
        return cpu.zeros(self.on_device().shape, self.on_device().dtype)

    def pool(self, array: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
        return cpu.pool(self.dtype, array, entries, num_bags)

    def weight_gradients(
        self, array: jax.Array, entries: Entries, gradients: jax.Array
    ) -> jax.Array:
        return cpu.weight_gradients(self.dtype, array, entries, gradients)

    def read_directly(self, array: jax.Array, rows: np.ndarray) -> np.ndarray:
        """Rows [device, position] of the whole array, with no program. Padding gives any row."""
        values = np.empty((*rows.shape, *self.row_shape), array.dtype)
        for shard in array.addressable_shards:
            device = (shard.index[0].start or 0) // self.rows
            cpu.memory_of(shard.data).take(rows[device], 0, values[device], "clip")
        return values.view(jnp.dtype(self.dtype)).reshape(*rows.shape, -1)
