"""Moves arrays between this process's host and a mesh that may span several processes."""

from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, Sharding

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import own_mesh, replicated, sharded

Tree = TypeVar("Tree")


def place(values: np.ndarray, sharding: Sharding) -> jax.Array:
    """An array that every process has whole. Unlike `device_put`, this exchanges nothing."""
    if processes.count() == 1:
        return jax.device_put(values, sharding)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def split(tree: Tree, mesh: Mesh) -> Tree:
    """Operands for `jit`, split on their first axis, from arrays that every process has whole."""
    if processes.count() == 1:
        return tree
    return jax.tree.map(lambda values: place(values, sharded(mesh)), tree)


def join(tree: Tree, mesh: Mesh) -> Tree:
    """Operands for `jit`, split on their first axis, from each process's equal share of them."""
    if processes.count() == 1:
        return tree

    def joined(share: np.ndarray) -> jax.Array:
        shape = (processes.count() * len(share), *share.shape[1:])
        return jax.make_array_from_process_local_data(sharded(mesh), share, shape)

    return jax.tree.map(joined, tree)


def local_part(array: jax.Array) -> np.ndarray:
    """The inverse of `join`: a copy of this process's part."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])


def as_own_copies(array: jax.Array) -> jax.Array:
    """A replicated array as one on this process's devices alone, on the same memory."""
    if array.is_fully_addressable:
        return array
    return as_copies_on(array, replicated(own_mesh(array.sharding.mesh)))  # type: ignore[attr-defined]


def as_copies_on(array: jax.Array, sharding: Sharding) -> jax.Array:
    if array.sharding == sharding:
        return array
    copies = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)
