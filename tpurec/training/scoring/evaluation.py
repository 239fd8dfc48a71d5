"""Runs a compiled model over rows in eval mode, for its logits or its scores."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpurec.embeddings.runtime import processes
from tpurec.step.compiled import CompiledStep
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.rows import Cursor, Rows
from tpurec.training.model.models import Tensors, as_tensors
from tpurec.training.notes import Track, untracked
from tpurec.training.scoring.groups import GroupedScores
from tpurec.training.scoring.metrics import Scores


class Evaluation(NamedTuple):
    """Each label's metrics, by its title, and the scores of the first."""

    tasks: dict[str, dict[str, Any]]
    first: Scores

    @property
    def logloss(self) -> float:
        """The mean over the labels, as in training."""
        return statistics.fmean(metrics["logloss"] for metrics in self.tasks.values())

    def summary(self) -> dict[str, Any]:
        """The first label's metrics, and with several labels `tasks`."""
        first, *others = self.tasks.values()
        return first | {"tasks": self.tasks} if others else first

    def scalars(self) -> dict[str, float | None]:
        """For TensorBoard. The other labels' names end as their predictions' columns do."""
        return {
            f"{name}_{title}" if index else name: value
            for index, (title, metrics) in enumerate(self.tasks.items())
            for name, value in metrics.items()
        }


@dataclass(frozen=True)
class Evaluator:
    """A compiled step that predicts. Batches are filled up to one size, for one program."""

    step: CompiledStep
    encoding: Encoding
    batch_size: int

    @property
    def _local_size(self) -> int:
        return math.ceil(self.batch_size / processes.count())

    def logits(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
        """All processes must give equally many batches."""
        model, features, waiting = self.step.model, self.encoding.features, deque[Rows]()

        def filled_up() -> Iterator[Tensors]:
            for rows in batches:
                waiting.append(rows)
                filling = self.encoding.blank(self._local_size - len(rows))
                yield as_tensors(Rows.join([rows, filling]), features)

        was_training = model.training
        model.eval()
        try:
            for _, logits in self.step.run(filled_up()):
                rows = waiting.popleft()
                yield rows, logits[: len(rows)].float().numpy()
        finally:
            model.train(was_training)

    def predict(self, data: Dataset, track: Track, title: str) -> Iterator[tuple[Rows, np.ndarray]]:
        """This process's share of `data`, in order."""
        share, size = data.local_rows(), self._local_size
        steps = math.ceil(math.ceil(len(data) / processes.count()) / size)
        runs = Cursor(self.encoding.read(share)).runs(len(share), size)
        batches = (next(runs, None) or self.encoding.blank(0) for _ in range(steps))
        return iter(track(self.logits(batches), steps, title))

    def score(self, data: Dataset, track: Track = untracked, title: str = "") -> Evaluation:
        columns, is_finite = self.encoding.columns, True
        tasks = [(Scores(), GroupedScores()) for _ in columns.labels]
        for rows, logits in self.predict(data, track, title):
            is_finite &= bool(np.isfinite(logits).all())
            each = (own.reshape(len(rows), len(tasks)).T for own in (logits, rows.labels))
            for (scores, grouped), own_logits, labels in zip(tasks, *each, strict=True):
                if is_finite:
                    scores.add(own_logits, labels, rows.weights)
                if rows.groups is not None:
                    grouped.add(rows.groups, own_logits, labels, rows.weights)
        _refuse_unless(is_finite)
        joined = [scores.of_all_processes() for scores, _ in tasks]
        metrics = {
            label.title or str(label): scores.summary()
            | ({"gauc": grouped.auc()} if columns.group else {})
            for label, scores, (_, grouped) in zip(columns.labels, joined, tasks, strict=True)
        }
        return Evaluation(metrics, joined[0])

    def check_finite(self, rows: Rows) -> None:
        ((_, logits),) = self.logits([rows[: self._local_size]])
        _refuse_unless(bool(np.isfinite(logits).all()))


def _refuse_unless(is_finite: bool) -> None:
    if not all(processes.gather("check predictions", is_finite)):
        raise FloatingPointError(
            "The model's predictions are not finite, so it is not saved. Lower the learning rates, "
            "or check the data."
        )
