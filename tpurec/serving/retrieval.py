"""A saved next-item model as a few XLA programs of fixed sizes, from histories to their best items.

One kind of program makes the queries, and another ranks the table for them.
"""

import itertools
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.dense.precision import matmul_precision
from tpurec.embeddings.lookup.ranking import NO_ID
from tpurec.embeddings.runtime.mesh import replicated
from tpurec.serving.limits import DEFAULT_K, MAX_K
from tpurec.serving.programs import Size, load_dense, lower_for, sizes_up_to
from tpurec.serving.saved import SavedModel
from tpurec.serving.tables import Ids, ItemTable
from tpurec.tensors.conversion import to_numpy
from tpurec.training.next_item.configs import TABLE
from tpurec.training.next_item.histories import Histories
from tpurec.training.next_item.model import as_inputs, build_network
from tpurec.training.next_item.packing import blank, pack_latest

_KS = DEFAULT_K, 100, MAX_K
"""Ranking costs more for a large k, so the usual ones have programs of their own."""

_WEIGHT = f"{TABLE}.weight"


class RetrievalPrograms:
    """The model of `saved` on `mesh`. It runs only once it has been `prepare`d."""

    def __init__(self, saved: SavedModel, mesh: Mesh, largest: Size, precision: str) -> None:
        self._config, self._mesh, self._precision = saved.config, mesh, precision
        self._length = saved.config["arguments"]["max_history"]
        with torch.random.fork_rng([]):  # the caller's draws do not depend on loading a model
            self._model = build_network(saved.config, "meta").eval()
        self._dense = load_dense(self._model, self._model.items, saved.weights)
        self._saved_rows = [saved.weights[_WEIGHT]]
        (entry,) = saved.config["tables"]
        self.table = ItemTable(entry, mesh, largest.rows * self._length)
        self.sizes = sizes_up_to(largest, mesh.size)
        self.ks = sorted({min(k, entry["num_embeddings"]) for k in _KS})

    def prepare(self) -> None:
        """Compile every size, load the weights, and run each size once."""
        counts = {size.rows for size in self.sizes}
        self._towers = {rows: self.lower_tower(rows).compile() for rows in counts}
        shapes = itertools.product(self.sizes, self.ks)
        self._rankers = {own: self.lower_ranker(*own).compile() for own in shapes}
        weights = list(map(to_numpy, self._dense.values()))
        self._weights = jax.device_put(weights, replicated(self._mesh))
        self._stacks, self._saved_rows = self.table.load(self._saved_rows), []
        for rows in counts:
            self._states(blank(rows, self._length))
        for (size, _), ranker in self._rankers.items():
            jax.block_until_ready(ranker(self._stacks, *self._no_queries(size)))

    def lower_tower(self, rows: int) -> jax.stages.Lowered:
        example = blank(rows, self._length)
        graph = self._capture(example)

        def states(weights: Any, stacks: Any, ids: Ids, others: Any) -> tuple[Any, Any]:
            with matmul_precision(self._precision):
                (found,), holds = graph([self.table.lookup(stacks, ids), *weights, *others], {})
            return found, holds

        weights = list(map(to_numpy, self._dense.values()))
        return lower_for(self._mesh, states, weights, self.table.stacks, *self._operands(example))

    def lower_ranker(self, size: Size, k: int) -> jax.stages.Lowered:
        def best(*operands: Any) -> tuple[jax.Array, jax.Array]:
            with matmul_precision(self._precision):
                return self.table.top_k(k, *operands)

        return lower_for(self._mesh, best, self.table.stacks, *self._no_queries(size))

    def _capture(self, example: np.ndarray) -> Graph:
        """The model's table is replaced by the rows that were looked up, one for each place."""
        names = _WEIGHT, *self._dense

        def tower(*operands: torch.Tensor) -> tuple[torch.Tensor]:
            state = dict(zip(names, operands, strict=False))
            inputs = torch.arange(example.size).view(example.shape), *operands[len(names) :]
            return (torch.func.functional_call(self._model, state, inputs).flatten(0, 1),)

        looked_up = torch.empty(example.size, self.table.width)
        others = map(torch.from_numpy, self._operands(example)[1])
        return Graph(capture(tower, [looked_up, *self._dense.values(), *others]))

    def _operands(self, rows: np.ndarray) -> tuple[Ids, list[np.ndarray]]:
        """The items, and then the positions and any times."""
        items, *others = (own.numpy() for own in as_inputs(rows, self._config) if own is not None)
        return Ids(items.reshape(-1, 1), None, None, None), others

    def _no_queries(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        queries = np.zeros((size.rows, self.table.width), np.float32)
        return queries, np.full((2, size.ids), NO_ID, np.int32)

    def _states(self, rows: np.ndarray) -> np.ndarray:
        states, holds = self._towers[len(rows)](self._weights, self._stacks, *self._operands(rows))
        if not np.asarray(holds):
            raise ValueError("The model got an index out of range, or a value that torch refuses.")
        return np.asarray(states)

    def best(self, histories: Histories, ks: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """As `top_k`, for encoded histories that are not empty. It leaves out all their items.

        The ranking is exact, so it is the same for any of the histories' own `ks`.
        """
        packed, lasts = pack_latest(histories, self._length)
        room = min(rows for rows in self._towers if rows >= len(packed))
        states = self._states(np.concatenate([packed, blank(room - len(packed), self._length)]))
        count, events = len(histories), len(histories.items)
        size = next(own for own in self.sizes if own.rows >= count and own.ids >= events)
        queries, exclude = self._no_queries(size)
        queries[:count], exclude[:, :events] = states[lasts], (histories.owners, histories.items)
        ranker = self._rankers[size, min(own for own in self.ks if own >= k)]
        scores, rows = (
            np.asarray(own)[:count, :k] for own in ranker(self._stacks, queries, exclude)
        )
        if not np.isfinite(queries).all() or not np.isfinite(scores[rows != NO_ID]).all():
            raise FloatingPointError("The model's scores are not finite.")
        return scores, rows
