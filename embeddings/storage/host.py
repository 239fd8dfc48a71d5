"""A matrix in the RAM of the device's host, which gathers and scatters its rows there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import compute_on

from tpurec.embeddings.kernels.operands import PADDING, Buffer
from tpurec.embeddings.runtime.mesh import by_rows, platform, sharded
from tpurec.embeddings.storage.plain import Storage

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
_offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # its name in jax 0.10


class HostStorage(Storage):
    """Storage on the host. That checks no bounds, so padding goes to a spare last row."""

    on_host = True

    @property
    def rows(self) -> int:
        return self.rows_in_use + 1

    def placement(self) -> Any:
        pinned = sharded(self.mesh).with_memory_kind("pinned_host")
        if platform(self.mesh) != "tpu":
            return pinned
        # In a TPU's own tiled layout, the host would first have to copy the table into rows.
        return by_rows(pinned, 1 + len(self.row_shape), ((1,),))

    def zeros(self) -> jax.Array:
        return _on_host(super().zeros, _HOST)

    def take(self, array: jax.Array, rows: Buffer) -> jax.Array:
        def gather(array: jax.Array, rows: jax.Array) -> jax.Array:
            return array.at[rows].get(mode="promise_in_bounds")

        values = _on_host(gather, _DEVICE, array, jnp.minimum(rows, self.rows_in_use))
        return jnp.where(rows != PADDING, values.T, 0).T

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        def scatter(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
            return array.at[rows].set(values, mode="promise_in_bounds")

        return _on_host(scatter, _HOST, array, jnp.minimum(rows, self.rows_in_use), values)

    def read_block(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        return self.take(array, start + jnp.arange(size))

    def write_block(self, array: jax.Array, start: jax.Array, values: jax.Array) -> jax.Array:
        return self.put(array, start + jnp.arange(len(values)), values)


def _on_host(
    function: Callable[..., jax.Array], result_in: object, *operands: jax.Array
) -> jax.Array:
    offloaded = _offload(function, compute_type="device_host", out_memory_spaces=result_in)
    return offloaded(*operands[:1], *jax.device_put(operands[1:], _HOST))
