"""A saved decoder of semantic ids, whose beam search is compiled for a few fixed sizes."""

import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.generative.decoder import build_decoder
from tpurec.serving.programs import SMALLEST, Size, load_dense
from tpurec.serving.saved import SavedModel
from tpurec.training.next_item.histories import Histories
from tpurec.training.semantic.task import build_search


class SemanticPrograms:
    """As `RetrievalPrograms`. A history's result does not depend on its neighbours' k."""

    def __init__(self, saved: SavedModel, mesh: Mesh, largest: Size, precision: str) -> None:
        config = saved.config
        with torch.random.fork_rng([]):  # the caller's draws do not depend on loading a model
            decoder = build_decoder(**config["arguments"])
        self._weights = load_dense(decoder, torch.nn.Module(), saved.weights)
        self.search = build_search(decoder, config, mesh, min(SMALLEST, largest.rows), precision)

    def prepare(self) -> None:
        self.search.load(self._weights)
        self.search.prepare()

    def best(self, histories: Histories, ks: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self.search.best(histories.lengths, histories.items, ks, k)
