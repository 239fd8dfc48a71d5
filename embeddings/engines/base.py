"""What every engine offers."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.fills import Fill
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.mesh import sharded
from tpurec.embeddings.packing import Buffers
from tpurec.embeddings.precision import storage_dtype
from tpurec.planners.stacks import Stack
from tpurec.planners.tables import Slot


class Engine(abc.ABC):
    """Holds one stack on a mesh. It keeps no arrays: they come in, and new ones go out.

    `deliver`, `lookup`, `gain_gradients` and `update` are traced into a caller's program.
    """

    def __init__(self, stack: Stack, mesh: Mesh) -> None:
        self.stack, self.mesh = stack, mesh

    def dtype(self, slot: Slot) -> str:
        return self.stack.kind.dtype if slot == "weight" else "float32"

    def describe(self, slot: Slot) -> jax.ShapeDtypeStruct:
        dtype = storage_dtype(self.dtype(slot))
        return jax.ShapeDtypeStruct(self.stack.shape(slot), dtype, sharding=sharded(self.mesh))

    @abc.abstractmethod
    def allocate(self, slot: Slot) -> jax.Array:
        """An array of zeros."""

    @abc.abstractmethod
    def load(self, slot: Slot, tables: Mapping[str, np.ndarray]) -> jax.Array:
        """An array with all these tables. It is laid out on the host, so it suits small stacks."""

    @abc.abstractmethod
    def fill(self, array: jax.Array, slot: Slot, fills: Mapping[str, Fill]) -> jax.Array:
        """Overwrite whole tables, by name."""

    @abc.abstractmethod
    def read_rows(self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray) -> np.ndarray:
        """Rows as a float32 matrix, which has one column if the slot has one value a row."""

    @abc.abstractmethod
    def write_rows(
        self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray, values: np.ndarray
    ) -> jax.Array:
        """The inverse of `read_rows`."""

    @abc.abstractmethod
    def deliver(self, buffers: Buffers) -> Buffers:
        """Bring ids to their owners. The methods below take the result."""

    @abc.abstractmethod
    def lookup(self, weight: jax.Array, buffers: Buffers, rows_per_device: int) -> jax.Array:
        """The pooled rows of every device."""

    @abc.abstractmethod
    def gain_gradients(
        self, weight: jax.Array, buffers: Buffers, gradients: jax.Array
    ) -> jax.Array:
        """The gradient of each entry's gain, laid out as the entries were before delivery."""

    @abc.abstractmethod
    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Buffers, jax.Array]],
        settings: jax.Array,
        every_row: bool,
        after: Any,
    ) -> Arrays:
        """One optimizer step over the gradients of all `lookups`.

        `settings` has a row for each piece. `every_row` is set if any of them has it set.
        `after` holds this program's results that read the weights.
        """
