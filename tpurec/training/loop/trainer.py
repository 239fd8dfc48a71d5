"""The training loop, and the schedule of its learning rates."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.processes import Notice
from tpurec.modules.sharding.shard import fused_optimizer
from tpurec.step.compiled import CompiledStep
from tpurec.training.loop.watching import Board, announcing_sigterm, profiling
from tpurec.training.notes import Stopped, Track, say
from tpurec.training.run_folder.checkpointing import Checkpointer, Progress
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import JobSettings


class Validation(NamedTuple):
    """A validation's result. The best model has the lowest `cost`."""

    cost: float
    text: str
    scalars: Mapping[str, float | None]


class Outcome(NamedTuple):
    """A test's result: the sizes of the data, the metrics, and how to draw curves.png."""

    sizes: dict[str, int]
    metrics: dict[str, Any]
    scalars: Mapping[str, float | None]
    draw: Callable[[], bytes]


class Task(Protocol):
    """A model with its data. `validate_every` is 0 if it has none to validate on."""

    model: Any
    has_tables: bool
    optimizer: torch.optim.Optimizer
    step: CompiledStep
    steps_per_epoch: int
    validate_every: int
    loss_name: str
    best: str
    """What the best model has."""

    def batches(self, steps: range) -> Iterator[tuple]:
        """The arguments of `step`, which follow from its number alone."""

    def size_of(self, step: int) -> float:
        """The samples of the global batch."""

    def check_finite(self) -> None:
        """A step's loss comes before its update, so it does not vouch for the new weights."""

    def validate(self) -> Validation: ...

    def test(self, progress: Progress, model_step: int, track: Track) -> Outcome: ...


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
    """The loop that trains, validates and saves a task's model."""

    def __init__(self, task: Task, settings: JobSettings, folder: RunFolder | None) -> None:
        self._task, self._settings, self._folder = task, settings, folder
        epoch = task.steps_per_epoch
        planned = settings.epochs * epoch
        self._last_step = min(planned, settings.max_steps or planned)
        # It does not follow --max-steps, so that a run cut short is the start of a longer one.
        end = settings.decay_steps or planned
        self._schedule = Schedule(settings.warmup_steps, settings.decay, end)
        self._log_every = min(max(1, epoch // 50), 100)
        self.board = Board(folder.logs if folder else None)
        keep, keeps_best = settings.keep_checkpoints, bool(settings.patience)
        self._saver = folder and Checkpointer(folder, task.model, task.optimizer, keep, keeps_best)
        self.progress = self._saver.resume() if self._saver and settings.resume else Progress()
        if self.progress.step > self._last_step:
            raise ValueError(
                f"The run has made {self.progress.step:,} steps, but --epochs and --max-steps "
                f"allow {self._last_step:,}. Raise them."
            )
        self._table_groups = fused_optimizer(task.model).param_groups if task.has_tables else []
        self._rates: deque[float] = deque(maxlen=1000)
        self._is_stopping = False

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
        validates, saves = self._task.validate_every, settings.checkpoint_every
        periods = [period for period in (validates, saves) if period]
        batches = self._task.batches(steps)

        def fed(numbers: range) -> Iterator[tuple]:
            """It runs a step ahead of the results, so a step's learning rates are set here."""
            for number in numbers:
                if is_save_wanted or self._is_stopping:
                    return
                self._set_learning_rates(number)
                yield next(batches)

        while progress.step < steps.stop and not progress.is_stalled(settings.patience):
            count = min([steps.stop - progress.step, *(n - progress.step % n for n in periods)])
            started, is_save_wanted = time.perf_counter(), False
            numbers = range(progress.step, progress.step + count)
            for loss, *_ in self._task.step.run(fed(numbers), ahead=True):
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
        for group in self._task.optimizer.param_groups:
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
        self._rates.append(self._task.size_of(progress.step) / seconds)
        progress.step += 1
        progress.recent.append(loss)
        if progress.step % self._log_every == 0:
            progress.losses.append((progress.step, statistics.fmean(progress.recent)))
            progress.recent.clear()
            scalars = {self._task.loss_name: progress.losses[-1][1]}
            scalars["samples_per_second"] = self._rates[-1]
            scalars["learning_rate"] = (
                self._schedule.factor(progress.step - 1) * self._settings.learning_rate
            )
            self.board.add(progress.step, "train", scalars)

    def _validate(self) -> float:
        cost, text, scalars = self._task.validate()
        self.board.add(self.progress.step, "validation", scalars)
        say(f"Step {self.progress.step:,}: validation {text}")
        return cost

    def _save(self, wait: bool) -> None:
        if self._rates:
            self.progress.rate = statistics.median(self._rates)  # not the steps that compiled
        if self._saver and self._saver.last_step != self.progress.step:
            self._task.check_finite()
            self._saver.save(self.progress, wait)
            self.board.flush()

    def _keep_best(self) -> int:
        step, (best_step, best_loss) = self.progress.step, self.progress.best
        # A last step between validations is not recorded, since a longer run would not have it.
        is_between = self._task.validate_every and step % self._task.validate_every
        is_better = is_between and self._validate() < best_loss
        if not self._settings.patience or not self._saver or is_better or best_step == step:
            return step
        say(f"Going back to step {best_step:,}, which had the {self._task.best}.")
        return self._saver.go_back_to(best_step)
