"""The next-item task as the training loop sees it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tpurec.checkpoints.loading import load_moved
from tpurec.checkpoints.resizing import MovedRows
from tpurec.embeddings.runtime.threads import prefetched
from tpurec.step.compiled import compile
from tpurec.training.loop.trainer import Outcome, Validation
from tpurec.training.next_item.catalogue import NO_ITEM, Catalogue
from tpurec.training.next_item.configs import TABLE, catalogue_of
from tpurec.training.next_item.histories import HELD_OUT, EventLog, Histories, places_in
from tpurec.training.next_item.model import as_inputs, as_tensor, build_trainable, next_item_loss
from tpurec.training.next_item.packing import PackedBatches
from tpurec.training.next_item.retrieval import CUTOFF, Retriever, TableRetriever
from tpurec.training.notes import Track, say
from tpurec.training.run_folder.checkpointing import Progress
from tpurec.training.settings import JobSettings
from tpurec.training.warm_start import EarlierRun, resized

MAX_FULL_SOFTMAX = 2**15
NEGATIVES = 2**10
MAX_LOGITS = 2**33
VALIDATION_USERS = 2**15

_VALIDATE_EVERY = 100, 5000
"""An epoch, but within these steps. A tiny log's epoch is too short to show any gain."""


class Sampler:
    """Draws negatives. Popular items come more often, since they weigh most in the softmax."""

    def __init__(self, counts: np.ndarray) -> None:
        self._ends = np.cumsum(np.sqrt(counts + 1.0))
        self._counts = counts

    def draw(self, count: int, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows, and the logarithms of their chances."""
        rows = np.searchsorted(self._ends, random.random(count) * self._ends[-1])
        log_q = np.log(np.sqrt(self._counts[rows] + 1.0) / self._ends[-1])
        return as_tensor(rows.astype(np.int32)), as_tensor(log_q.astype(np.float32))


class NextItemTask:
    """A sequential model in a compiled step, with its batches and its held-out items."""

    loss_name, best = "loss", f"highest validation NDCG@{CUTOFF}"
    has_tables, _holds_targets = True, False
    _retriever: Retriever

    def __init__(
        self,
        config: dict[str, Any],
        log: EventLog,
        settings: JobSettings,
        earlier: EarlierRun | None,
    ) -> None:
        self._config, self._log, self._seed = config, log, settings.seed
        items, length = catalogue_of(config), config["arguments"]["max_history"]
        parts = (items.encode(part.for_training()) for part in log)
        sizes = length, settings.batch_size
        self._batches = PackedBatches(parts, *sizes, settings.seed, self._holds_targets)
        if not self._batches.count:
            raise ValueError(
                "No user has two items to train on, beside the last two, which are held out. Give "
                "more events, or check --user and --min-count."
            )
        self.steps_per_epoch = self._batches.steps_per_epoch
        self.validate_every = settings.validate_every or int(
            np.clip(self.steps_per_epoch, *_VALIDATE_EVERY)
        )
        self._build(settings, items, earlier)

    def _build(self, settings: JobSettings, items: Catalogue, earlier: EarlierRun | None) -> None:
        """Make the model, its optimizer, its step and its retriever."""
        config = self._config
        events = self._batches.rows * config["arguments"]["max_history"]
        self._negatives = self._choose_negatives(settings, len(items), events)
        self._sampler = Sampler(items.counts)

        plan = settings.plan
        plan = resized(plan, config) if plan and settings.init_from else plan
        self.model, self.optimizer = build_trainable(config, plan)
        if earlier:
            self._start_from(earlier, items)
        self.step = compile(
            self.model, self.optimizer, loss_fn=next_item_loss, replicated=("negatives", "log_q")
        )
        self._retriever = TableRetriever(self.model, config, items)

    @staticmethod
    def _choose_negatives(settings: JobSettings, items: int, events: int) -> int:
        negatives = settings.negatives
        if negatives is None:
            negatives = NEGATIVES if items > MAX_FULL_SOFTMAX else 0
        check_logits(
            events * (negatives or items), "Lower --batch-size, or give fewer --negatives."
        )
        kind = f"{negatives:,} sampled items of" if negatives else "all"
        say(f"The softmax is over {kind} the {items:,} items that training has.")
        return negatives

    def _start_from(self, earlier: EarlierRun, items: Catalogue) -> None:
        sources = places_in(catalogue_of(earlier.saved["config"]).keys, items.keys)
        moves = {f"{TABLE}.weight": MovedRows(np.maximum(sources, 0), sources == NO_ITEM, 0.0)}
        load_moved(earlier.folder.checkpoint(earlier.step), self.model, self.optimizer, moves)

    def batches(self, steps: range) -> Iterator[tuple]:
        for step, rows in zip(steps, prefetched(self._batches.read(steps)), strict=True):
            batch: tuple = as_inputs(rows, self._config), as_tensor(rows["target"])
            if self._negatives:
                random = np.random.default_rng([step, self._seed, 1])
                batch += self._sampler.draw(self._negatives, random)
            yield batch

    def size_of(self, step: int) -> float:
        return self._batches.windows / self.steps_per_epoch

    def check_finite(self) -> None:
        one = np.ones(1, np.int64)
        self._retriever.recommend(Histories(pa.nulls(1), one, one - 1, np.zeros(1)), 1)

    def validate(self) -> Validation:
        scores = _metrics(self._retriever.score(self._log, HELD_OUT, VALIDATION_USERS))
        text = f"HR@{CUTOFF} {scores[f'hr@{CUTOFF}']:.4f}, NDCG@{CUTOFF} {scores[_NDCG]:.4f}"
        return Validation(-scores[_NDCG], text, scores)

    def test(self, progress: Progress, model_step: int, track: Track) -> Outcome:
        scores = self._retriever.score(self._log, 1, math.inf, track)
        if scores[_NDCG] <= scores["popular"][_NDCG]:
            say(
                "Warning: the model is no better than the most popular items. Train for longer, or "
                "check --user, --item and --time."
            )

        def draw() -> bytes:
            from tpurec.training.run_folder.curves import next_item_curves

            return next_item_curves(progress, model_step, scores[_NDCG], scores["popular"][_NDCG])

        sizes = {"users": self._log.users, "items": len(self._log.item_keys)}
        return Outcome(sizes, scores, _metrics(scores), draw)


def check_logits(count: int, advice: str) -> None:
    if count > MAX_LOGITS:
        raise ValueError(
            f"A step would have {count:,} logits, and the limit is {MAX_LOGITS:,}. {advice}"
        )


_NDCG = f"ndcg@{CUTOFF}"


def _metrics(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scores.items() if "@" in name}
