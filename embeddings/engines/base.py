"""What every engine offers."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.batches import Query
from tpurec.embeddings.engines import row_access
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.kernels.operands import Arrays, Entries, PieceSettings
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.packing.flattening import Packer
from tpurec.embeddings.runtime.mesh import platform
from tpurec.embeddings.runtime.targets import Backend
from tpurec.embeddings.storage import choose_storage
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.tables import Slot

_DEVICE = jax.memory.Space.Device


class Buffers(Protocol):
    """What an engine's packer makes of a batch: a named tuple of arrays [device, ...]."""

    @property
    def entries(self) -> Entries: ...


Own = TypeVar("Own", bound=Buffers)
Tree = TypeVar("Tree")


class StackUpdate(NamedTuple):
    """The static side of one stack's update.

    `every_row` is set if any piece has it set. `groups` holds the numbers of the pieces that train,
    gathered by equal settings, where the engine needs that.
    """

    every_row: bool
    groups: tuple[tuple[int, ...], ...] = ()


class Engine(abc.ABC, Generic[Own]):
    """One stack on a mesh. It keeps no arrays: they come in, and new ones go out.

    The methods that take buffers are traced into a caller's program.
    """

    def __init__(self, stack: Stack, mesh: Mesh, backend: Backend) -> None:
        self.stack, self.mesh, self.backend = stack, mesh, backend
        self.storages = {
            slot: choose_storage(stack, slot, mesh, backend.kernels) for slot in stack.slots
        }

    def allocate(self, slot: Slot) -> jax.Array:
        """An array of zeros."""
        return row_access.allocate(self.storages[slot])

    def load(self, slot: Slot, tables: Mapping[str, np.ndarray]) -> jax.Array:
        """An array with all these tables. It is laid out on the host, so it suits small stacks."""
        return row_access.load(self.stack, self.storages[slot], tables)

    def fill(self, array: jax.Array, slot: Slot, fills: Mapping[str, Fill]) -> jax.Array:
        """Overwrite whole tables, by name."""
        return row_access.fill(self.stack, self.storages[slot], array, fills)

    def read_rows(self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray) -> np.ndarray:
        """Rows as a float32 matrix, which has one column if the slot has one value a row."""
        return row_access.read(self.stack, self.storages[slot], array, table, ids)

    def write_rows(
        self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray, values: np.ndarray
    ) -> jax.Array:
        """The inverse of `read_rows`."""
        return row_access.write(self.stack, self.storages[slot], array, table, ids, values)

    def in_turn(self, operands: Tree, results: dict[int, Any]) -> Tree:
        """`operands`, once the stack that was last in `results` is done. This replaces its result.

        Left to itself, the TPU compiler runs many stacks at once, and holds the scratch of all.
        """
        if results and platform(self.mesh) == "tpu":
            last = next(reversed(results))
            if any(jax.typeof(x).memory_space != _DEVICE for x in jax.tree.leaves(results[last])):
                return operands  # a barrier would lose the layout of an array on the host
            operands, results[last] = jax.lax.optimization_barrier((operands, results[last]))
        return operands

    def plan_update(self, settings: Sequence[Settings]) -> StackUpdate:
        """`settings` has an item for each piece."""
        return StackUpdate(any(own.every_row for own in settings))

    @functools.cached_property
    def runs(self) -> row_access.Runs:
        return row_access.runs_by_device(self.stack)

    def _settings_by_device(self, settings: jax.Array) -> PieceSettings:
        return PieceSettings(jnp.asarray(self.runs.starts), settings[self.runs.pieces])

    @abc.abstractmethod
    def packer(self, query: Query) -> Packer:
        """What prepares this engine's buffers on the host."""

    @abc.abstractmethod
    def describe_buffers(self, load: Load) -> Own:
        """The shapes that the packer gives a batch without weights, at these capacities."""

    def _on_all_devices(self, *shape: int, dtype: type = np.int32) -> Any:
        return jax.ShapeDtypeStruct((self.mesh.size, *shape), dtype)

    @abc.abstractmethod
    def input_dist(self, buffers: Own) -> Own:
        """Bring ids to their owners. The methods below take the result."""

    @abc.abstractmethod
    def lookup(self, weight: jax.Array, buffers: Own, rows_per_device: int) -> jax.Array:
        """The pooled rows of every device."""

    @abc.abstractmethod
    def per_sample_weight_grads(
        self, weight: jax.Array, buffers: Own, gradients: jax.Array
    ) -> jax.Array:
        """The gradient of each entry's weight, laid out as the entries were before `input_dist`."""

    @abc.abstractmethod
    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Own, jax.Array]],
        settings: jax.Array,
        plan: StackUpdate,
        after: object,
    ) -> Arrays:
        """One optimizer step over the gradients of all `lookups`.

        `settings` has a row for each piece. `after` holds this program's results that read the
        weights.
        """


def local_block(tree: Tree) -> Tree:
    """Drop the leading axis, of which a device sees one index."""
    return jax.tree.map(lambda array: array[0], tree)
