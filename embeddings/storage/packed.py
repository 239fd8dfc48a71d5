"""Rows end to end in lines of 128 words, as SparseCore and our Pallas kernels take them.

As a plain matrix, the TPU compiler would pad narrow rows or copy the table to update them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries
from tpurec.embeddings.kernels.pallas.lines import Lines
from tpurec.embeddings.kernels.pallas.reading import gather_rows, pool_rows
from tpurec.embeddings.kernels.pallas.writing import update_rows
from tpurec.embeddings.runtime.mesh import platform
from tpurec.embeddings.storage.plain import Storage
from tpurec.planners.spec.buffers import LANES


class PackedStorage(Storage):
    """Packed lines that plain XLA serves, word by word. That is slow, and needs no kernel.

    In half precision a word holds column j in its low bits, and j + words in its high ones.
    """

    block_unit = LANES

    @property
    def _is_half(self) -> bool:
        return self.dtype != "float32"

    @property
    def _lines(self) -> Lines:
        words = -(-self.width // 2) if self._is_half else self.width
        return Lines(words, interpret=platform(self.mesh) != "tpu")

    def on_device(self) -> jax.ShapeDtypeStruct:
        shape = (self.rows // LANES * self._lines.words, LANES)
        return jax.ShapeDtypeStruct(shape, np.uint32 if self._is_half else np.float32)

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        return self._to_words(rows.reshape(-1, self.width), np).reshape(-1, LANES)

    def take(self, array: jax.Array, rows: Buffer) -> jax.Array:
        return self._from_words(array.at[self._places(rows)].get(mode="fill", fill_value=0))

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[self._places(rows)].set(self._to_words(values), mode="drop")

    def _places(self, rows: Buffer) -> tuple[jax.Array, jax.Array]:
        """The line and the lane of each word of each row."""
        first, offset, count = (field[:, None] for field in self._lines.locate(rows))
        lines, lanes = jnp.divmod(offset + jnp.arange(self._lines.words), LANES)
        return jnp.where(count > 0, first + lines, PADDING), lanes

    def read_block(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        words = self._lines.words
        block = super().read_block(array, start // LANES * words, size // LANES * words)
        return self._from_words(block.reshape(size, words))

    def write_block(self, array: jax.Array, start: jax.Array, values: jax.Array) -> jax.Array:
        block = self._to_words(values).reshape(-1, LANES)
        return super().write_block(array, start // LANES * self._lines.words, block)

    def _to_words(self, rows: Any, numpy: Any = jnp) -> Any:
        if not self._is_half:
            return rows
        even = numpy.pad(rows, ((0, 0), (0, self.width % 2))).astype(np.uint32)
        low, high = numpy.split(even, 2, axis=1)
        return low | high << 16

    def _from_words(self, words: jax.Array) -> jax.Array:
        if not self._is_half:
            return words
        halves = jnp.concatenate([words & 0xFFFF, words >> 16], axis=1)
        return halves[:, : self.width].astype(jnp.uint16)


class PallasStorage(PackedStorage):
    """The same lines, served by the Pallas kernels."""

    def take(self, array: jax.Array, rows: Buffer) -> jax.Array:
        return self._from_words(gather_rows(self._lines, array, rows))

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return update_rows(self._lines, array, rows, self._to_words(values))

    def pool(self, array: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
        if self._is_half:  # the kernel has no float16, so XLA widens and sums the gathered rows
            return super().pool(array, entries, num_bags)
        return pool_rows(self._lines, array, entries, num_bags)
