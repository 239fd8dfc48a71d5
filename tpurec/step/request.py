"""One call's arguments, checked and made ready on the host."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from tpurec.dense.padding import count_name
from tpurec.embeddings.routing import PackedBatch
from tpurec.step.host import Host
from tpurec.step.program import start_name
from tpurec.step.tower import Tower
from tpurec.tensors.conversion import to_numpy


class Request:
    """`tower` fits the call while its guards hold, and `assumptions` do."""

    def __init__(self, assumptions: Hashable, tower: Tower, host: Host, reason: str | None) -> None:
        self.assumptions, self.tower, self.reason = assumptions, tower, reason
        self.batches = [host.get(site.read) for site in tower.sites]
        self.counts = tower.prelude.counts(host)
        tensors = (leaf for leaf in host.leaves if isinstance(leaf, torch.Tensor))
        self.arguments = [
            None if shape is None else to_numpy(tensor)
            for tensor, shape in zip(tensors, tower.argument_shapes, strict=True)
        ]
        self._shipped = {name: to_numpy(tensor) for name, tensor in tower.shipped(host).items()}
        self.reads_buffers = host.has_read_buffers()
        self._packed: dict[int, PackedBatch] = {}

    def packed(self) -> list[PackedBatch]:
        """Each site's buffers, packed again only if its tables were restacked."""
        for number, (site, batch) in enumerate(zip(self.tower.sites, self.batches, strict=True)):
            query, store = site.collection.query, site.collection.store
            router = store.layout(batch.ids.num_results(query)).router(query)
            if number not in self._packed or self._packed[number].router is not router:
                self._packed[number] = router.pack(batch.ids, exact=query.pooled)
        return list(self._packed.values())

    def externals(self, shapes: dict[str, Any]) -> dict[str, Any]:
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
