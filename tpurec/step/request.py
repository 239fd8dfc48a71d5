"""One call's arguments, checked and made ready on the host."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.dense.padding import count_name
from tpurec.embeddings.lookup.router import PackedBatch, Sizes
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.step.host import Host
from tpurec.step.program import is_split, start_name
from tpurec.step.remaps import Remaps
from tpurec.step.shares import OwnRows
from tpurec.step.tower import Tower
from tpurec.tensors.conversion import to_numpy


class Request:
    """A call that is ready to be launched.

    `tower` fits it while its guards and `assumptions` hold. `rows` is None in a lone process.
    """

    def __init__(
        self,
        assumptions: Hashable,
        tower: Tower,
        host: Host,
        reason: str | None,
        rows: OwnRows | None = None,
    ) -> None:
        self.assumptions, self.tower, self.reason, self.rows = assumptions, tower, reason, rows
        self._is_share = rows is not None and rows.is_share
        self.remaps = Remaps(tower.remap_sites, host)
        self.batches = [host.get(site.read) for site in tower.sites]
        self.counts = tower.prelude.counts(host)
        tensors = (leaf for leaf in host.leaves if isinstance(leaf, torch.Tensor))
        self._arguments = [
            None if shape is None else to_numpy(tensor)
            for tensor, shape in zip(tensors, tower.argument_shapes, strict=True)
        ]
        self._shipped = {name: to_numpy(tensor) for name, tensor in tower.shipped(host).items()}
        self.reads_buffers = host.has_read_buffers()
        self._packed: dict[int, PackedBatch] = {}

    def pack_alone(self) -> list[tuple[int, Sizes]]:
        """Pack with no exchange. Returns the sizes; unless all get the same, call `unpack`."""
        for number, (site, batch) in enumerate(zip(self.tower.sites, self.batches, strict=True)):
            if layout := site.collection.store.current_layout:
                self._packed[number] = layout.router(site.collection.query).pack_alone(batch.ids)
        return [(number, own.sizes) for number, own in self._packed.items()]

    def unpack(self) -> None:
        self._packed.clear()

    def packed(self) -> list[PackedBatch]:
        """Each site's buffers, packed again only if its tables were restacked."""
        shares = processes.count() if self._is_share else 1
        for site, (ids, _) in zip(self.tower.sites, self.batches, strict=True):  # may move others
            results = ids.num_results(site.collection.query)
            site.collection.store.layout(shares * results, shares * ids.num_samples)
        for number, (site, batch) in enumerate(zip(self.tower.sites, self.batches, strict=True)):
            query = site.collection.query
            router = site.collection.store.layout().router(query)
            if number not in self._packed or self._packed[number].router is not router:
                ids = replace(batch.ids, is_global=not self._is_share)
                self._packed[number] = router.pack(ids, exact=query.pooled)
        return [self._packed[number] for number in range(len(self.batches))]

    def arguments(self, mesh: Mesh) -> list[Any]:
        """The tensors that the graph reads, for a program on `mesh`."""
        placed = []
        for array, shape in zip(self._arguments, self.tower.argument_shapes, strict=True):
            if array is not None and array.shape != shape:
                array = global_arrays.join(array, mesh)
            elif is_split(shape, mesh):
                array = global_arrays.split(array, mesh)
            placed.append(array)
        return placed

    def externals(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """The host's values for a graph whose external values have these shapes."""
        values: dict[str, Any] = {count_name(s): np.int32(n) for s, n in self.counts.items()}
        for name, array in self._shipped.items():
            values[name] = array
            if name in shapes and array.shape != shapes[name]:
                values[name] = np.zeros(shapes[name], array.dtype)
                values[name][: len(array)] = array
        values = {name: value for name, value in values.items() if name in shapes}
        for name, (number, read) in self.tower.rows.items():
            if read is not None:
                values[start_name(name)] = np.int32(self.batches[number].ids.id_counts[:read].sum())
        return values
