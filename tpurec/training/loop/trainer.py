"""The training loop, and the schedule of its learning rates."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tpurec.checkpoints.loading import load_moved
from tpurec.checkpoints.resizing import MovedRows
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.processes import Notice
from tpurec.modules.sharding.shard import fused_optimizer
from tpurec.step.compiled import compile
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.shuffling import ShuffledBatches
from tpurec.training.loop.watching import Board, announcing_sigterm, profiling
from tpurec.training.model.configs import table_name
from tpurec.training.model.models import Tensors, as_tensors, build_trainable, click_loss
from tpurec.training.notes import Stopped, Track, say
from tpurec.training.run_folder.checkpointing import Checkpointer, Progress
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.scoring.evaluation import Evaluator
from tpurec.training.settings import JobSettings
from tpurec.training.splits import Splits
from tpurec.training.warm_start import EarlierRun, resized

VALIDATIONS_PER_EPOCH = 5


@dataclass(frozen=True)
class Schedule:
    """The warm-up and decay of the learning rates.

    They rise for `warmup_steps`, then fall so as to reach 0 after step `end`.
    """

    warmup_steps: int
    decay: str
    end: int

    def __post_init__(self) -> None:
        if self.decay != "none" and self.end <= self.warmup_steps:
            raise ValueError(
                f"The decay ends at step {self.end:,}, so --warmup-steps must be fewer than that."
            )

    def factor(self, done: int) -> float:
        """For the step that follows `done` others."""
        if done < self.warmup_steps:
            return (done + 1) / self.warmup_steps
        if self.decay == "none":
            return 1.0
        passed = min(1.0, (done - self.warmup_steps) / (self.end - self.warmup_steps))
        return 1 - passed if self.decay == "linear" else (1 + math.cos(math.pi * passed)) / 2


class Trainer:
    """A job's model in one compiled step, with the loop that trains, validates and saves it."""

    def __init__(
        self,
        config: dict[str, Any],
        splits: Splits,
        settings: JobSettings,
        folder: RunFolder | None,
        earlier: EarlierRun | None = None,
    ) -> None:
        self._splits, self._settings, self._folder = splits, settings, folder
        encoding, size = Encoding.from_json(config["encoding"]), settings.batch_size
        self._batches = ShuffledBatches(
            splits.train, encoding, size, settings.seed, settings.streams, settings.shuffle_rows
        )
        epoch = self._batches.steps_per_epoch
        planned = settings.epochs * epoch
        self._last_step = min(planned, settings.max_steps or planned)
        # It does not follow --max-steps, so that a run cut short is the start of a longer one.
        end = settings.decay_steps or planned
        self._schedule = Schedule(settings.warmup_steps, settings.decay, end)
        self._log_every = min(max(1, epoch // 50), 100)
        self._validate_every = settings.validate_every or math.ceil(epoch / VALIDATIONS_PER_EPOCH)

        torch.manual_seed(settings.seed)
        plan = settings.plan
        plan = resized(plan, config) if plan and settings.init_from else plan
        self.model, self._optimizer = build_trainable(config, plan)
        if earlier:
            self._start_from(earlier, encoding)
        self._step = compile(self.model, self._optimizer, loss_fn=click_loss)
        most_rows = max(len(splits.train), len(splits.test))
        self.evaluator = Evaluator(self._step, encoding, min(size, most_rows))
        self.board = Board(folder.logs if folder else None)
        keep, keeps_best = settings.keep_checkpoints, bool(settings.patience)
        self._saver = folder and Checkpointer(folder, self.model, self._optimizer, keep, keeps_best)
        self.progress = self._saver.resume() if self._saver and settings.resume else Progress()
        if self.progress.step > self._last_step:
            raise ValueError(
                f"The run has made {self.progress.step:,} steps, but --epochs and --max-steps "
                f"allow {self._last_step:,}. Raise them."
            )
        self._table_groups = fused_optimizer(self.model).param_groups
        self._rates: deque[float] = deque(maxlen=1000)
        self._last_rows, self._is_stopping = encoding.blank(0), False

    def _start_from(self, earlier: EarlierRun, encoding: Encoding) -> None:
        sources = earlier.row_sources(encoding)
        moves = {
            key: MovedRows(*sources[feature])
            for key in self.model.state_dict(keep_vars=True)
            for feature in sources
            if f".{key}".endswith(f".embedding_bags.{table_name(feature)}.weight")
        }
        load_moved(earlier.folder.checkpoint(earlier.step), self.model, self._optimizer, moves)

    @property
    def idle_share(self) -> float | None:
        return self._step.idle_share

    def train(self, track: Track) -> int:
        """Returns the step whose weights the model is left with."""
        if self._saver:
            self._saver.set_damaged_aside()
        is_over = self.progress.is_stalled(self._settings.patience)
        steps = range(self.progress.step, 0 if is_over else self._last_step)
        with processes.together("begin training"):
            if steps and self._folder and not processes.rank():
                self._folder.forget_result()
        self.board.begin(steps.start + 1)
        traces = self._folder.logs if self._folder and self._settings.profile else None
        with (
            self.board,
            announcing_sigterm(bool(self._settings.out)),
            self._saver or contextlib.nullcontext(),
            profiling(traces, steps) as reach,
        ):
            for _ in track(self._steps(steps), len(steps), "Training"):
                reach(self.progress.step)
            self._save(wait=True)
            self.board.flush()
            is_stopped = self._is_asked_to_stop()
        if is_stopped:
            raise Stopped(
                f"Stopped by SIGTERM after step {self.progress.step:,}, which is saved. Run the "
                "same command with --resume to go on."
            )
        return self._keep_best()

    def _steps(self, steps: range) -> Iterator[None]:
        settings, progress = self._settings, self.progress
        features, saves = self._batches.encoding.features, settings.checkpoint_every
        validates = self._splits.validation and self._validate_every
        periods = [period for period in (validates, saves) if period]
        batches = self._batches.read(steps)

        def fed(numbers: range) -> Iterator[Tensors]:
            """It runs a step ahead of the results, so a step's learning rates are set here."""
            for number in numbers:
                if is_save_wanted or self._is_stopping:
                    return
                self._last_rows = next(batches)
                self._set_learning_rates(number)
                yield as_tensors(self._last_rows, features)

        while progress.step < steps.stop and not progress.is_stalled(settings.patience):
            count = min([steps.stop - progress.step, *(n - progress.step % n for n in periods)])
            started, is_save_wanted = time.perf_counter(), False
            numbers = range(progress.step, progress.step + count)
            for loss, _ in self._step.run(fed(numbers), ahead=True):
                self._record(loss.item(), time.perf_counter() - started)
                started = time.perf_counter()
                yield
                is_save_wanted |= processes.has_heard(Notice.SAVE)
                self._is_asked_to_stop()
            if validates and progress.step % validates == 0:
                progress.validations.append((progress.step, self._validate()))
            if self._is_asked_to_stop():
                return
            if is_save_wanted:
                self._save(wait=True)
            is_best = settings.patience and progress.best[0] == progress.step
            if is_best or (saves and progress.step % saves == 0):
                self._save(wait=progress.step == steps.stop)

    def _is_asked_to_stop(self) -> bool:
        """The notice travels with a step's exchange, so all processes stop at the same step."""
        self._is_stopping |= processes.has_heard(Notice.STOP)
        return self._is_stopping

    def _set_learning_rates(self, done: int) -> None:
        factor, settings = self._schedule.factor(done), self._settings
        for group in self._optimizer.param_groups:
            group["lr"] = factor * settings.learning_rate
        for group in self._table_groups:
            group["lr"] = factor * settings.table_learning_rate

    def _record(self, loss: float, seconds: float) -> None:
        progress = self.progress
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss} at step {progress.step + 1:,}, so the run stops, and no "
                "checkpoint holds that step. Lower the learning rates, or check the data."
            )
        self._rates.append(self._batches.size_of(progress.step) / seconds)
        progress.step += 1
        progress.recent.append(loss)
        if progress.step % self._log_every == 0:
            progress.losses.append((progress.step, statistics.fmean(progress.recent)))
            progress.recent.clear()
            scalars = {"logloss": progress.losses[-1][1], "samples_per_second": self._rates[-1]}
            scalars["learning_rate"] = (
                self._schedule.factor(progress.step - 1) * self._settings.learning_rate
            )
            self.board.add(progress.step, "train", scalars)

    def _validate(self) -> float:
        assert self._splits.validation is not None
        evaluation = self.evaluator.score(self._splits.validation)
        self.board.add(self.progress.step, "validation", evaluation.scalars())
        say(f"Step {self.progress.step:,}: validation log loss {evaluation.logloss:.4f}")
        return evaluation.logloss

    def _save(self, wait: bool) -> None:
        if self._rates:
            self.progress.rate = statistics.median(self._rates)  # not the steps that compiled
        if self._saver and self._saver.last_step != self.progress.step:
            self.evaluator.check_finite(self._last_rows)
            self._saver.save(self.progress, wait)
            self.board.flush()

    def _keep_best(self) -> int:
        step, (best_step, best_loss) = self.progress.step, self.progress.best
        # A last step between validations is not recorded, since a longer run would not have it.
        is_between = self._splits.validation is not None and step % self._validate_every != 0
        is_better = is_between and self._validate() < best_loss
        if not self._settings.patience or not self._saver or is_better or best_step == step:
            return step
        say(f"Going back to step {best_step:,}, which had the lowest validation log loss.")
        return self._saver.go_back_to(best_step)
