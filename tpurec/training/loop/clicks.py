"""The ranking task as the training loop sees it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpurec.checkpoints.loading import load_moved
from tpurec.checkpoints.resizing import MovedRows
from tpurec.step.compiled import compile
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.shuffling import ShuffledBatches
from tpurec.training.loop.trainer import Outcome, Validation
from tpurec.training.model.configs import table_name
from tpurec.training.model.models import Tensors, as_tensors, build_trainable, click_loss
from tpurec.training.notes import Track, say
from tpurec.training.run_folder.checkpointing import Progress
from tpurec.training.scoring.doubts import doubt_metrics
from tpurec.training.scoring.evaluation import Evaluator
from tpurec.training.settings import JobSettings
from tpurec.training.splits import Splits, for_testing
from tpurec.training.warm_start import EarlierRun, resized

VALIDATIONS_PER_EPOCH = 5


class ClickTask:
    """A click model in a compiled step, with its batches and its held-out rows."""

    loss_name, best = "logloss", "lowest validation log loss"
    has_tables = True

    def __init__(
        self,
        config: dict[str, Any],
        splits: Splits,
        settings: JobSettings,
        earlier: EarlierRun | None,
    ) -> None:
        self._splits, self._settings = splits, settings
        encoding, size = Encoding.from_json(config["encoding"]), settings.batch_size
        self._batches = ShuffledBatches(
            splits.train, encoding, size, settings.seed, settings.streams, settings.shuffle_rows
        )
        self.steps_per_epoch = epoch = self._batches.steps_per_epoch
        every = settings.validate_every or math.ceil(epoch / VALIDATIONS_PER_EPOCH)
        self.validate_every = 0 if splits.validation is None else every

        plan = settings.plan
        plan = resized(plan, config) if plan and settings.init_from else plan
        self.model, self.optimizer = build_trainable(config, plan)
        if earlier:
            self._start_from(earlier, encoding)
        self.step = compile(self.model, self.optimizer, loss_fn=click_loss)
        most_rows = max(len(splits.train), len(splits.test))
        self._evaluator = Evaluator(self.step, encoding, min(size, most_rows))
        self._last_rows = encoding.blank(0)

    def _start_from(self, earlier: EarlierRun, encoding: Encoding) -> None:
        sources = earlier.row_sources(encoding)
        moves = {
            key: MovedRows(*sources[feature])
            for key in self.model.state_dict(keep_vars=True)
            for feature in sources
            if f".{key}".endswith(f".embedding_bags.{table_name(feature)}.weight")
        }
        load_moved(earlier.folder.checkpoint(earlier.step), self.model, self.optimizer, moves)

    def batches(self, steps: range) -> Iterator[Tensors]:
        features = self._batches.encoding.features
        for rows in self._batches.read(steps):
            self._last_rows = rows
            yield as_tensors(rows, features)

    def size_of(self, step: int) -> int:
        return self._batches.size_of(step)

    def check_finite(self) -> None:
        self._evaluator.check_finite(self._last_rows)

    def validate(self) -> Validation:
        assert self._splits.validation is not None
        scored = self._evaluator.score(self._splits.validation)
        return Validation(scored.logloss, f"log loss {scored.logloss:.4f}", scored.scalars())

    def test(self, progress: Progress, model_step: int, track: Track) -> Outcome:
        splits, encoding = self._splits, self._batches.encoding
        encoding = replace(encoding, columns=for_testing(encoding.columns, splits, self._settings))
        tested = replace(self._evaluator, encoding=encoding).score(splits.test, track, "Testing")
        steps = None if self._settings.init_from else model_step
        for warning in doubt_metrics(tested.tasks, len(splits.test), steps):
            say(f"Warning: {warning}")

        def draw() -> bytes:
            from tpurec.training.run_folder.curves import click_curves

            return click_curves(progress, model_step, tested.logloss, tested.first)

        sizes = {"train_rows": splits.train_rows, "test_rows": len(splits.test)}
        return Outcome(sizes, tested.summary(), tested.scalars(), draw)
