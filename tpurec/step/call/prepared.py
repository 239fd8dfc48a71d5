"""One call's arguments, checked, packed and uploaded."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.compat.fields import version
from tpurec.compat.jagged import constructor_arguments
from tpurec.embeddings.batches import IdBatch
from tpurec.embeddings.lookup.router import PackedBatch, Sizes
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import make_mesh, platform, sharded
from tpurec.embeddings.runtime.targets import is_attached
from tpurec.step.arguments import Arguments, Leaf, flatten
from tpurec.step.call.shares import OwnRows
from tpurec.step.capture.host import Host
from tpurec.step.capture.python_values import LARGE
from tpurec.step.capture.remaps import Remaps
from tpurec.step.capture.signatures import present_dtypes
from tpurec.step.capture.tower import Tower
from tpurec.step.program.program import is_split, start_name
from tpurec.tensors.conversion import to_numpy
from tpurec.tensors.staging import to_host


class Call:
    """What a step was called with, taken apart. Its tensors are on the host."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.given, self._leaves = (args, kwargs), list[Leaf]()
        structure = flatten(self.given, self._leaves)
        self.arguments = Arguments(structure, list(map(to_host, self._leaves)))

    def fingerprint(self) -> object:
        """Equal for two calls with the same tensors, if none was written to in between."""
        tensors = [x for leaf in self._leaves for x in _tensors_of(leaf)]
        return self.arguments.structure, list(map(id, tensors)), list(map(_state_of, tensors))

    def copied(self) -> "Call":
        """One that a loader cannot overwrite with its next batch."""
        twin, (structure, leaves) = copy.copy(self), self.arguments
        twin.arguments = Arguments(structure, list(map(_copied, leaves)))
        return twin


class PreparedBatch:
    """A batch that is ready for `tower`. Nothing has changed, and no other process was asked.

    `rows` is None in a lone process.
    """

    def __init__(self, tower: Tower, host: Host, rows: OwnRows | None = None) -> None:
        self.tower, self.rows, self._dtypes = tower, rows, present_dtypes()
        self._is_share = rows is None or rows.is_share
        self.remaps = Remaps(tower.trace.remap_sites, host)
        self.batches = [host.get(site.read) for site in tower.sites]
        self.counts = tower.prelude.counts(host)
        self._numbers = tower.packed_numbers(self.counts)
        tensors = (leaf for leaf in host.leaves if isinstance(leaf, torch.Tensor))
        self._arguments = [
            None if shape is None else self._narrowed(tensor, at)
            for at, (tensor, shape) in enumerate(zip(tensors, tower.argument_shapes, strict=True))
        ]
        self._shipped = {name: self._narrowed(x, name) for name, x in tower.shipped(host).items()}
        self.host_outputs = {at: _copied(host.get(read)) for at, read in tower.host_outputs.items()}
        self._reads_buffers, self.draws = host.has_read_buffers, host.draws
        self._packed: dict[int, PackedBatch] = {}
        self._placed: tuple[Mesh, list[Any]] | None = None

    def _narrowed(self, tensor: torch.Tensor, source: int | str) -> np.ndarray:
        try:
            return to_numpy(tensor)
        except OverflowError as error:
            raise OverflowError(f"{error}{self.tower.line_reading(source)}") from None

    def is_stale(self) -> bool:
        """Whether the model has changed since, in a way that matters to this batch."""
        if self._reads_buffers or self.remaps.are_stale() or self._dtypes != present_dtypes():
            return True
        return bool(self.tower.trace.guards.broken() or (self.draws and self.draws.are_stale()))

    @property
    def mesh(self) -> Mesh:
        collections = self.tower.collections
        return collections[0].store.mesh if collections else make_mesh()

    def pack_alone(self) -> list[tuple[int, Sizes]]:
        """Pack and upload what needs no exchange.

        Returns the buffers' sizes. Unless all processes get the same, call `unpack`.
        """
        for number, site in enumerate(self.tower.sites):
            if layout := site.collection.store.current_layout:
                router = layout.router(site.query)
                if number not in self._packed or self._packed[number].router is not router:
                    self._packed[number] = _uploaded(router.pack_alone(self._ids(number)))
        if len(self._packed) == len(self.batches):
            self.arguments(self.mesh)
        return [(number, own.sizes) for number, own in self._packed.items()]

    def unpack(self) -> None:
        self._packed.clear()

    def packed(self) -> list[PackedBatch]:
        """Each site's buffers, packed again only if its tables were restacked."""
        shares = processes.count() if self._is_share else 1
        for site, (ids, _) in zip(self.tower.sites, self.batches, strict=True):  # may move others
            if site.collection.store.current_layout is None:
                results = ids.num_samples if site.collection.pooled else int(ids.id_counts.sum())
                site.collection.store.layout(shares * results, shares * ids.num_samples)
        for number, site in enumerate(self.tower.sites):
            query = site.query
            router = site.collection.store.layout().router(query)
            if number not in self._packed or self._packed[number].router is not router:
                self._packed[number] = _uploaded(router.pack(self._ids(number), exact=query.pooled))
        return [self._packed[number] for number in range(len(self.batches))]

    def _ids(self, number: int) -> IdBatch:
        ids = self.batches[number].ids
        return ids if self._is_share else replace(ids, is_global=True)

    def arguments(self, mesh: Mesh) -> list[Any]:
        """The tensors that the graph reads, for a program on `mesh`."""
        if self._placed is None or self._placed[0] is not mesh:
            placed = []
            for array, shape in zip(self._arguments, self.tower.argument_shapes, strict=True):
                if array is not None and array.shape != shape:
                    array = global_arrays.join(array, mesh)
                elif is_split(shape, mesh):
                    array = _upload(global_arrays.split(array, mesh), mesh)
                placed.append(array)
            self._placed = mesh, placed
        return self._placed[1]

    def externals(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """The host's values for a graph whose external values have these shapes."""
        values: dict[str, Any] = dict(self._numbers)
        for name, array in self._shipped.items():
            values[name] = array
            if array.shape != shapes[name]:
                values[name] = np.zeros(shapes[name], array.dtype)
                values[name][tuple(map(slice, array.shape))] = array
        for name, (number, read) in self.tower.trace.rows.items():
            if read is not None and not self.tower.sites[number].query.pooled:
                values[start_name(name)] = np.int32(self.batches[number].ids.id_counts[:read].sum())
        return values


def _uploaded(packed: PackedBatch) -> PackedBatch:
    buffers = _upload(packed.buffers, packed.router.mesh)
    return packed if buffers is packed.buffers else replace(packed, buffers=buffers)


def _upload(tree: Any, mesh: Mesh) -> Any:
    """A lone CPU device reads the host's memory, and several processes have placed theirs."""
    is_there = processes.count() > 1 or (mesh.size == 1 and platform(mesh) == "cpu")
    return tree if is_there or not is_attached(mesh) else jax.device_put(tree, sharded(mesh))


def _tensors_of(leaf: Leaf) -> Iterator[torch.Tensor]:
    parts = [leaf] if isinstance(leaf, torch.Tensor) else constructor_arguments(leaf).values()
    return (part for part in parts if isinstance(part, torch.Tensor))


def _state_of(tensor: torch.Tensor) -> object:
    """A version misses writes through `.data` and NumPy, but reading a large tensor takes long."""
    is_read = tensor.is_cpu and tensor.numel() < LARGE and tensor.dtype != torch.bfloat16
    if is_read and not tensor.is_sparse:
        return tensor.numpy(force=True).tobytes()
    return None if tensor.is_inference() else version(tensor)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, int | float):
        return leaf
    if not isinstance(leaf, torch.Tensor):
        return copy.deepcopy(leaf, {id(part): _copied(part) for part in _tensors_of(leaf)})
    try:  # `clone` would leave torch's threads spinning on the cores that XLA needs next
        return torch.from_numpy(leaf.detach().numpy().copy())
    except TypeError:  # a type that NumPy lacks
        return leaf.detach().clone()
