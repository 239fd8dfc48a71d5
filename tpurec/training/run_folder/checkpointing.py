"""Saves a job's model with its progress, keeps the last few, and finds the newest whole one."""

import base64
import contextlib
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpurec import checkpoints
from tpurec.checkpoints.saving import save_unless
from tpurec.embeddings.runtime import processes
from tpurec.training.notes import say
from tpurec.training.run_folder.folder import RunFolder


@dataclass
class Progress:
    """Where a run stands. With the model and its optimizers, this is all that a checkpoint needs.

    The place in the data, the shuffling and the learning rates follow from the step. `losses` and
    `validations` have pairs of a step and a loss, or minus the NDCG.

    Args:
        recent: the losses since the last of `losses`.
        rate: samples a second.
    """

    step: int = 0
    recent: list[float] = field(default_factory=list)
    losses: list[tuple[int, float]] = field(default_factory=list)
    validations: list[tuple[int, float]] = field(default_factory=list)
    rate: float = 0.0

    @property
    def best(self) -> tuple[int, float]:
        return min(self.validations, key=lambda pair: pair[1], default=(0, math.inf))

    def is_stalled(self, patience: int | None) -> bool:
        since_best = sum(step > self.best[0] for step, _ in self.validations[-(patience or 1) :])
        return since_best == patience

    def saved(self) -> dict[str, object]:
        random = base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        return asdict(self) | {"random_state": random}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Progress":
        """Also sets torch's generator, from which dropout draws."""
        fields = dict(saved)
        random = bytearray(base64.b64decode(fields.pop("random_state")))
        torch.set_rng_state(torch.frombuffer(random, dtype=torch.uint8))
        return cls(**fields)


class Checkpointer(contextlib.AbstractContextManager):
    """The keeper of a job's checkpoints.

    One save is under way at a time. Older checkpoints go only once it is whole.

    Args:
        keeps_best: also keep the best validated checkpoint that each kept one knows of.
    """

    def __init__(
        self, folder: RunFolder, model: nn.Module, optimizer: Optimizer, keep: int, keeps_best: bool
    ) -> None:
        self._folder, self._model, self._optimizer = folder, model, optimizer
        self._keep, self._keeps_best = keep, keeps_best
        self._pending: checkpoints.PendingSave | None = None
        self._passed_over: list[int] = []
        self.last_step = 0

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After other errors the processes may be out of step, and could not finish together."""
        if kind in (None, FloatingPointError):
            self.finish()

    def resume(self) -> Progress:
        if not (steps := _saved_steps(self._folder)):
            say(f"{self._folder.path} has no checkpoint yet, so the run starts from the beginning.")
            return Progress()
        progress = Progress.restore(load_newest(self._folder, self._model, self._optimizer))
        self.last_step = progress.step
        self._passed_over = [step for step in steps if step > progress.step]
        say(f"Resuming after step {progress.step:,}.")
        return progress

    def set_damaged_aside(self) -> None:
        """Those that `resume` has passed over."""
        with processes.together("set damaged checkpoints aside"):
            for step in self._passed_over if not processes.rank() else ():
                self._folder.set_aside(step)

    def save(self, progress: Progress, wait: bool) -> None:
        self.finish()
        with processes.together("check the run's folder"):
            if not processes.rank():
                self._folder.check_ownership()
        path, extra = self._folder.checkpoint(progress.step), progress.saved()
        self._pending = save_unless(
            self._folder.check_ownership, path, self._model, self._optimizer, extra, wait
        )
        self.last_step = progress.step

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()
            with processes.together("remove old checkpoints"):
                if not processes.rank():
                    self._remove_old()

    def go_back_to(self, step: int) -> int:
        """Returns the step whose weights the model then has."""
        try:
            checkpoints.load(self._folder.checkpoint(step), self._model, self._optimizer)
        except (checkpoints.DamagedCheckpoint, FileNotFoundError) as error:
            say(f"Warning: {error} Keeping the last step's model instead.")
            return self.last_step
        return step

    def _remove_old(self) -> None:
        self._folder.check_ownership()
        # A later one is not this job's, and must not push this job's newest out.
        steps = [step for step in self._folder.saved_steps() if step <= self.last_step]
        kept = set(steps[-self._keep :])
        for step in list(kept) if self._keeps_best else ():
            with contextlib.suppress(checkpoints.DamagedCheckpoint):
                validations = checkpoints.read_extra(self._folder.checkpoint(step))["validations"]
                kept.add(Progress(validations=validations).best[0])
        for step in set(steps) - kept:
            self._folder.remove_checkpoint(step)


def _saved_steps(folder: RunFolder) -> list[int]:
    steps = [] if processes.rank() else folder.saved_steps()
    return processes.from_first("list checkpoints", steps)


def load_newest(folder: RunFolder, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Returns its `extra`. Damaged checkpoints are reported, and passed over."""
    *newer, oldest = reversed(_saved_steps(folder))
    for step in newer:
        try:
            return checkpoints.load(folder.checkpoint(step), model, optimizer)
        except checkpoints.DamagedCheckpoint as error:
            say(f"Warning: {error} Trying the one before it.")
    try:
        return checkpoints.load(folder.checkpoint(oldest), model, optimizer)
    except checkpoints.DamagedCheckpoint as error:
        raise checkpoints.DamagedCheckpoint(
            f"{error} {folder.path} has no whole checkpoint; to start again, use --overwrite."
        ) from None
