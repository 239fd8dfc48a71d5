"""The decoder of a config, as the training loop and `tpurec recommend` see it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jax.sharding import Mesh

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, own_mesh
from tpurec.generative import DEPTH
from tpurec.generative.decoder import build_decoder, decoder_loss
from tpurec.generative.search import BeamSearch
from tpurec.step.compiled import compile
from tpurec.training.inputs.files.datasets import local_range
from tpurec.training.next_item.catalogue import Catalogue
from tpurec.training.next_item.configs import trie_of
from tpurec.training.next_item.histories import Histories
from tpurec.training.next_item.model import as_tensor
from tpurec.training.next_item.retrieval import Retriever, of_all
from tpurec.training.next_item.task import NextItemTask, check_logits
from tpurec.training.settings import DENSE_LEARNING_RATE, JobSettings
from tpurec.training.warm_start import EarlierRun

_USERS_A_DEVICE, _WEIGHT_DECAY = 32, 0.1


def build_trainable(config: dict[str, Any]) -> tuple[Any, torch.optim.Optimizer]:
    decoder = build_decoder(**config["arguments"])
    rates = DENSE_LEARNING_RATE, (0.9, 0.98)
    return decoder, torch.optim.AdamW(decoder.parameters(), *rates, weight_decay=_WEIGHT_DECAY)


def build_search(
    decoder: Any, config: dict[str, Any], mesh: Mesh, users: int, precision: str
) -> BeamSearch:
    sizes = config["arguments"]["max_history"], config["beams"]
    return BeamSearch(decoder, trie_of(config), *sizes, mesh, users, precision)


class BeamRetriever(Retriever):
    """Each process searches for its share of the users, on its own devices."""

    def __init__(self, decoder: Any, config: dict[str, Any], items: Catalogue) -> None:
        super().__init__(items)
        self._decoder, mesh = decoder, own_mesh(make_mesh())
        users, precision = _USERS_A_DEVICE * mesh.size, torch.get_float32_matmul_precision()
        self.search = build_search(decoder, config, mesh, users, precision)

    def best(self, histories: Histories, k: int) -> tuple[np.ndarray, np.ndarray]:
        self.search.load(self._decoder.state_dict())
        own = histories.take(np.arange(*local_range(len(histories))))
        with processes.together("search for the next items"):
            scores, rows = self.search.best(own.lengths, own.items, np.full(len(own), k), k)
        return of_all(scores), of_all(rows)


class SemanticTask(NextItemTask):
    """A window holds its last target too, since an item's codes are predicted from each other."""

    has_tables, _holds_targets = False, True

    def _build(self, settings: JobSettings, items: Catalogue, earlier: EarlierRun | None) -> None:
        sizes = self._config["arguments"]
        logits = DEPTH**2 * self._batches.rows * sizes["max_history"] * sizes["codebook_size"]
        check_logits(logits, "Lower --batch-size or --codebook-size.")
        self.model, self.optimizer = build_trainable(self._config)
        self._retriever = retriever = BeamRetriever(self.model, self._config, items)
        self._tokens = retriever.search.trie.item_tokens
        self.step = compile(self.model, self.optimizer, loss_fn=decoder_loss)

    def batches(self, steps: range) -> Iterator[tuple]:
        for rows in self._batches.read(steps):
            yield as_tensor(self._tokens[rows["item"]]), as_tensor(rows["position"])
