"""One call of a compiled step: gathers the program's operands, and hands its results to torch."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import torch

from tpurec.dense.residence import device_value, set_device_value
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.mesh import make_mesh, replicated
from tpurec.embeddings.routing import PackedBatch
from tpurec.step.arguments import unflatten
from tpurec.step.program import Inputs, Lookup, Program, State
from tpurec.step.sites import SiteBatch
from tpurec.step.tower import Tower, part_name, sequence_parts
from tpurec.step.trainees import Trainees
from tpurec.tensors.conversion import jax_dtype, to_numpy, to_torch


class Request:
    """A call's checked arguments. `key` names its tower, which holds under `assumptions`."""

    def __init__(
        self,
        key: Any,
        assumptions: Hashable,
        tower: Tower,
        leaves: list[Any],
        batches: list[SiteBatch],
    ) -> None:
        self.key, self.assumptions, self.tower, self.batches = key, assumptions, tower, batches
        self.arguments = [to_numpy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.externals = {
            part_name(number, *key): to_numpy(torch.from_numpy(array))
            for number, (site, batch) in enumerate(zip(tower.sites, batches, strict=True))
            for key, array in sequence_parts(site, batch).items()
        }
        self._packed: dict[int, PackedBatch] = {}

    def packed(self) -> list[PackedBatch]:
        """Each site's buffers, packed again only if its tables were restacked."""
        for number, (site, batch) in enumerate(zip(self.tower.sites, self.batches, strict=True)):
            query, store = site.collection.query, site.collection.store
            router = store.layout(batch.ids.num_results(query)).router(query)
            if number not in self._packed or self._packed[number].router is not router:
                self._packed[number] = router.pack(batch.ids, exact=True)
        return list(self._packed.values())


class Invocation:
    def __init__(
        self, request: Request, state: list[torch.Tensor], trainees: Trainees, optimizer: Any
    ) -> None:
        self._request, self._state = request, state
        self._trainees, self._optimizer = trainees, optimizer
        tower = request.tower
        if trainees:
            tower.check_loss()
        collections = list(dict.fromkeys(site.collection for site in tower.sites))
        self._stores = [collection.store for collection in collections]
        settings = [
            {name: binding.prepare() for name, binding in trainees.tables.get(one, {}).items()}
            for one in collections
        ]
        self._packed = request.packed()
        layouts = tuple(store.layout() for store in self._stores)
        meshes = {layout.mesh for layout in layouts} or {make_mesh()}
        if len(meshes) > 1:
            raise ValueError("The model's collections are on different devices; use one mesh.")
        updates = [layout.plan_update(own) for layout, own in zip(layouts, settings, strict=True)]
        self._table_settings = [by_stack for _, by_stack in updates]
        self.program = Program(
            tower,
            meshes.pop(),
            layouts,
            tuple(
                Lookup(
                    collections.index(site.collection), packed.router, packed.size, packed.samples
                )
                for site, packed in zip(tower.sites, self._packed, strict=True)
            ),
            tuple(plan for plan, _ in updates),
            tuple((position, update.rule.formula) for position, update in trainees.dense.items()),
            torch.get_float32_matmul_precision(),
        )

    def _operands(self, tables: Any, place: Callable[[torch.Tensor], Any]) -> tuple[State, Inputs]:
        trained = self._trainees.dense
        dense: Any = {
            position: {slot: place(tensor) for slot, tensor in update.tensors.items()}
            for position, update in trained.items()
        }
        settings = np.array([update.settings for update in trained.values()], np.float32)
        return State(tables, dense), Inputs(
            fixed={at: place(tensor) for at, tensor in enumerate(self._state) if at not in trained},
            arguments=self._request.arguments,
            ids=[packed.buffers for packed in self._packed],
            externals=self._request.externals,
            table_settings=self._table_settings,
            dense_settings=settings.reshape(-1, len(Settings._fields)),
        )

    def shapes(self) -> tuple[State, Inputs]:
        def describe(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(tuple(tensor.shape), jax_dtype(tensor.dtype))

        return self._operands([layout.describe() for layout in self.program.layouts], describe)

    def launch(self, compiled: Any) -> None:
        """Start the program. The old state is consumed, so the new takes its place at once."""
        everywhere = replicated(self.program.mesh)
        tables = [store.arrays for store in self._stores]
        state, self._outputs = compiled(
            *self._operands(tables, lambda x: device_value(x, everywhere))
        )
        for store, arrays in zip(self._stores, state.tables, strict=True):
            store.arrays = arrays
        for position, update in self._trainees.dense.items():
            for slot, tensor in update.tensors.items():
                set_device_value(tensor, state.dense[position][slot])

    def finish(self) -> Any:
        """Wait for the program, and return what the model would."""
        if not self._outputs.indices_in_range:
            raise IndexError(
                "The dense tower indexed a tensor, such as an nn.Embedding, out of range. Nothing "
                "was updated; run the batch eagerly to see where."
            )
        for position, array in self._outputs.buffers.items():
            set_device_value(self._state[position], array)
        tower = self._request.tower
        for site, batch in zip(tower.sites, self._request.batches, strict=True):
            site.collection.skipped_ids.update(batch.skipped)
        self._trainees.commit()
        if self._trainees and self._optimizer is not None:
            self._optimizer.step()  # with no gradients, this only runs warm-up and post-hooks
        results = (
            to_torch(array).to(tower.graph.output_like(position).dtype)
            for position, array in enumerate(self._outputs.results)
        )
        return unflatten(tower.result_structure, results)
