"""Finds the best next items for histories, and scores those against the held-out ones."""

import abc
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchrec import JaggedTensor

from tpurec.embeddings.runtime import processes
from tpurec.models import SequentialModel
from tpurec.retrieval import top_k
from tpurec.step.compiled import compile
from tpurec.training.inputs.files.datasets import local_range
from tpurec.training.next_item.catalogue import NO_ITEM, Catalogue
from tpurec.training.next_item.histories import HELD_OUT, EventLog, Histories, places_in
from tpurec.training.next_item.model import Inputs, as_inputs, as_tensor
from tpurec.training.next_item.packing import blank, pack_latest
from tpurec.training.notes import Track, untracked

CUTOFF = 10

_EVENTS_A_STEP, _RESULTS = 2**12, 2**19
GROUP_USERS, _CELLS = 2**10, 2**22
"""A group has at most so many users, and their padded histories at most so many places."""


class Retriever(abc.ABC):
    """A model that recommends. With several processes, all call it with the same histories."""

    def __init__(self, items: Catalogue) -> None:
        self.catalogue = items

    @abc.abstractmethod
    def best(self, histories: Histories, k: int) -> tuple[np.ndarray, np.ndarray]:
        """As `recommend`, for histories that are not empty."""

    def recommend(self, histories: Histories, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores and rows of each encoded history's best items, as `top_k` gives them.

        An empty history gets the most popular items.
        """
        scores, rows = self.catalogue.most_popular(histories, k)
        if len(known := np.flatnonzero(histories.lengths)):
            scores[known], rows[known] = self.best(histories.take(known), k)
        if np.isnan(scores).any():
            raise FloatingPointError("The model's scores are not finite. Lower the learning rates.")
        return scores, rows

    def score(
        self, log: EventLog, hidden: int, most: float = math.inf, track: Track = untracked
    ) -> dict[str, Any]:
        """The metrics of the first of each user's last `hidden` items, for up to `most` users."""
        sums, users, unseen = np.zeros((2, 3)), 0, 0
        total = int(min(most, log.scored_users))
        for group in track(_scored(log, total), math.ceil(total / GROUP_USERS), "Testing"):
            wanted = places_in(self.catalogue.keys, group.items[group.ends - hidden])
            before = self.catalogue.encode(group.without_last(hidden))
            k = min(CUTOFF, len(self.catalogue))
            found = self.recommend(before, k)[1], self.catalogue.most_popular(before, k)[1]
            for own, rows in zip(sums, found, strict=True):
                ranks = 1 + np.nonzero((rows == wanted[:, None]) & (rows != NO_ITEM))[1]
                own += len(ranks), (1 / np.log2(1 + ranks)).sum(), (1 / ranks).sum()
            users, unseen = users + len(group), unseen + int((wanted == NO_ITEM).sum())
        names = [f"{name}@{CUTOFF}" for name in ("hr", "ndcg", "mrr")]
        model, popular = (dict(zip(names, own, strict=True)) for own in (sums / users).tolist())
        return model | {"popular": popular, "test_users": users, "unseen_test_items": unseen}


class TableRetriever(Retriever):
    """Ranks all rows of a sequential model's item table."""

    def __init__(self, model: Any, config: dict[str, Any], items: Catalogue) -> None:
        super().__init__(items)
        self._model, self._config = model, config
        self._length = config["arguments"]["max_history"]
        self._rows = 2 ** math.ceil(math.log2(max(1, _EVENTS_A_STEP / self._length)))
        self._rows = math.ceil(self._rows / processes.count()) * processes.count()
        self._step = compile(model, loss_fn=_states)

    def best(self, histories: Histories, k: int) -> tuple[np.ndarray, np.ndarray]:
        own = np.arange(*local_range(len(histories)))
        queries, had = self._queries(histories)[own], histories.take(own)
        exclude = JaggedTensor(as_tensor(had.items), lengths=as_tensor(had.lengths))
        with torch.no_grad():
            scores, rows = top_k(as_tensor(queries), self._model.items.weight, k, exclude=exclude)
        return of_all(scores.numpy()), of_all(rows.numpy())

    def _queries(self, histories: Histories) -> np.ndarray:
        rows, lasts = pack_latest(histories, self._length)
        rows = np.concatenate([rows, blank(-len(rows) % self._rows, self._length)])
        own = rows.reshape(-1, processes.count(), self._rows // processes.count(), self._length)
        steps, turns, places = np.unravel_index(lasts, (*own.shape[:2], own[0, 0].size))
        queries = np.zeros((len(histories), self._model.items.embedding_dim), np.float32)
        was_training = self._model.training
        self._model.eval()
        try:
            batches = ((as_inputs(batch[processes.rank()], self._config),) for batch in own)
            for step, (_, states) in enumerate(self._step.run(batches)):
                is_here = (steps == step) & (turns == processes.rank())
                queries[is_here] = states.flatten(0, 1).numpy()[places[is_here]]
        finally:
            self._model.train(was_training)
        if not np.isfinite(queries := np.sum(processes.gather("join queries", queries), 0)).all():
            raise FloatingPointError("The model's scores are not finite. Lower the learning rates.")
        return queries


def _states(model: SequentialModel, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    states = model(*inputs)
    return states.mean(), states


def of_all(own: np.ndarray) -> np.ndarray:
    """The results of all processes' shares of the users."""
    return np.concatenate(processes.gather("join recommendations", own))


def _scored(log: EventLog, count: int) -> Iterator[Histories]:
    for part in log:
        chosen = np.flatnonzero(part.lengths > HELD_OUT)[:count]
        yield from in_groups(part.take(chosen))
        if not (count := count - len(chosen)):
            return


def group_size(k: int) -> int:
    """So few users that their results take little memory, even as lines of text."""
    return min(GROUP_USERS, _RESULTS // k)


def in_groups(histories: Histories, most: int = GROUP_USERS) -> Iterator[Histories]:
    """In order. `top_k` pads the items to leave out, so a very long history has few neighbours."""
    start = 0
    while start < len(histories):
        longest = np.maximum.accumulate(histories.lengths[start : start + most])
        size = max(1, int((longest * np.arange(1, len(longest) + 1) <= _CELLS).sum()))
        yield histories.take(np.arange(start, start + size))
        start += size
