"""Rows end to end in lines of 128 words, which Pallas kernels serve.

As a plain matrix, the TPU compiler would pad narrow rows or copy the table to update them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.kernels.operands import Entries
from tpurec.embeddings.kernels.pallas.lines import Lines
from tpurec.embeddings.kernels.pallas.reading import gather_rows, pool_rows
from tpurec.embeddings.kernels.pallas.writing import update_rows
from tpurec.embeddings.mesh import platform
from tpurec.embeddings.storage.plain import Storage
from tpurec.planners.buffers import LANES


class PackedStorage(Storage):
    """In half precision a word holds column j in its low bits, and j + words in its high ones."""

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

    def take(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        return self._from_words(gather_rows(self._lines, array, rows))

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return update_rows(self._lines, array, rows, self._to_words(values))

    def read_block(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        words = self._lines.words
        block = super().read_block(array, start // LANES * words, size // LANES * words)
        return self._from_words(block.reshape(size, words))

    def write_block(self, array: jax.Array, start: jax.Array, values: jax.Array) -> jax.Array:
        block = self._to_words(values).reshape(-1, LANES)
        return super().write_block(array, start // LANES * self._lines.words, block)

    def pool(self, array: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
        if self._is_half:  # the kernel has no float16, so XLA widens and sums the gathered rows
            return super().pool(array, entries, num_bags)
        return pool_rows(self._lines, array, entries, num_bags)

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
