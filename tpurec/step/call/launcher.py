"""Takes each call of a step from its arguments to a running program, and on to its result."""

import contextlib
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol

import jax
import torch
from torch import nn
from torch.optim import Optimizer

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import lower
from tpurec.embeddings.runtime.targets import check_attached, is_attached
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.optim.trainers import check_accumulation
from tpurec.optim.wrappers import plain_optimizers
from tpurec.step.arguments import Arguments
from tpurec.step.call.agreement import Agreement, Readiness
from tpurec.step.call.held import Accumulation, DelayedUpdate
from tpurec.step.call.launch import Launch
from tpurec.step.call.prepared import Call, PreparedBatch
from tpurec.step.call.settings import StepSettings
from tpurec.step.call.shares import OwnRows, Rows
from tpurec.step.call.trainees import Trainees
from tpurec.step.capture.tower import Tower
from tpurec.step.capture.towers import MAX_TOWERS, Towers
from tpurec.step.program.cost import reserve_for
from tpurec.step.program.programs import Programs

_LOCK = threading.RLock()
"""One for all steps, since a capture changes the model, and devices take programs in one order."""


class Step(Protocol):
    """The attributes of a compiled step, which its user may set between calls."""

    model: nn.Module
    optimizer: Optimizer | None
    max_grad_norm: float | None


class Early(NamedTuple):
    """A batch that was prepared while the step before ran, and its call's fingerprint then."""

    batch: PreparedBatch
    fingerprint: object


class Flight:
    """The launches of one caller that have not been finished, from the oldest.

    Args:
        overlapped: the caller has other work to do while they run.
    """

    def __init__(self, overlapped: bool = False, delayed: DelayedUpdate | None = None) -> None:
        self.overlapped, self.delayed = overlapped, delayed
        self.launches: list[Launch] = []
        self.last_end: float | None = None

    @contextlib.contextmanager
    def settling_for(self, step: Step) -> Iterator[None]:
        """In this block, saving or loading the model first waits for the launches."""
        inner = next(step.model.modules())  # which a wrapper saves and loads
        owners = _settling[self] = [inner, *plain_optimizers(step.optimizer)]
        with contextlib.ExitStack() as hooks:
            for owner in owners:
                hooks.enter_context(owner.register_state_dict_pre_hook(_settle))
                hooks.enter_context(owner.register_load_state_dict_pre_hook(_settle))
            yield


_settling = weakref.WeakKeyDictionary[Flight, list[nn.Module | Optimizer]]()


def _settle(owner: nn.Module | Optimizer, *_: object) -> None:
    """It holds no flight itself, so that the model can be pickled."""
    with _LOCK:
        for flight in [own for own, owners in _settling.items() if owner in owners]:
            for launch in flight.launches:
                launch.settle()


class Launcher:
    """All that a compiled step keeps from one call to the next."""

    def __init__(
        self,
        step: Step,
        loss_fn: Callable[..., object] | None,
        accumulate: int,
        replicated: Iterable[str],
    ) -> None:
        self._step, model = weakref.proxy(step), step.model
        self.accumulation, self._no_accumulation = (Accumulation(model, n) for n in (accumulate, 1))
        self._towers, self._programs = Towers(model, loss_fn), Programs()
        self._rows = Rows(model, loss_fn, replicated)
        self._agreement = Agreement(self._towers, self._rows, self._prepare)
        self._trainees: dict[Hashable, Trainees] = {}
        self._has_reserved = False
        self.grad_norm: torch.Tensor | None = None
        self.idle_seconds = self.busy_seconds = 0.0

    def prepare_early(self, call: Call | None, may_gather: bool = True) -> Early | None:
        """Do what needs no capture. An error is left for the call's turn, when it may be gone."""
        with _LOCK, contextlib.suppress(Exception), jax.profiler.TraceAnnotation("prepare"):
            if may_gather and self._agreement.gathers_early:
                batch = self._agreement.gather_early(call.arguments if call else None)
            else:
                batch = self._prepare_alone(call.arguments, may_capture=False) if call else None
            if call and batch:
                batch.pack_alone()
                return Early(batch, call.fingerprint())
        return None

    def launch(
        self,
        call: Call | None,
        flight: Flight,
        early: Early | None = None,
        again: Launch | None = None,
    ) -> bool:
        """Start a step, unless the data of all processes have ended. Returns whether it did.

        Args:
            again: a launch of this call that was taken back. Its settings apply.
        """
        with _LOCK:
            started = time.perf_counter()
            with jax.profiler.TraceAnnotation("prepare"):
                agreed = self._agreed(call, flight, early)
            if agreed is None:
                return False
            batch, trainees, settings = agreed
            if trainees and again is None:
                check_accumulation(trainees.optimizer, self.accumulation.is_last)
            if again is not None and again.trainees.digest == trainees.digest:
                settings = again.settings
            try:
                with jax.profiler.TraceAnnotation("launch"):
                    self._start(call, batch, trainees, settings, flight, started)
            except OverflowError:  # of a buffer
                if not batch.tower.can_widen:
                    raise
                self._towers.widen(batch.tower)
                return self.launch(call, flight, again=again)
            return True

    def lower(self, call: Call) -> jax.stages.Lowered:
        with _LOCK:
            agreed = self._agreed(call, Flight(), None)
            assert agreed is not None
            launch = Launch(call, *agreed, self._no_accumulation)
            self._towers.reason = None
            return lower(launch.program.jit(), launch.program.mesh, *launch.shapes())

    def _agreed(
        self, call: Call | None, flight: Flight, early: Early | None
    ) -> tuple[PreparedBatch, Trainees, StepSettings] | None:
        batch = None
        with processes.before_exchange():
            for before in flight.launches:
                if before.trainees.steps_optimizer():  # whose warm-up or hooks bear on this step
                    early = self.prepare_early(call, may_gather=False)
                    before.settle()
            if call is not None:
                self._rows.check_names(call.arguments)
                if early and not early.batch.is_stale() and early.fingerprint == call.fingerprint():
                    batch = early.batch
                else:
                    batch = self._prepare_alone(call.arguments, may_capture=True)
        if processes.count() > 1:
            return self._agreed_with_others(call.arguments if call else None, batch)
        if batch is None:
            return None
        trainees, settings = self._trainees_of(batch.tower)
        return batch, trainees, settings or trainees.prepare()

    def _agreed_with_others(
        self, arguments: Arguments | None, own: PreparedBatch | None
    ) -> tuple[PreparedBatch, Trainees, StepSettings] | None:
        found: list[tuple[Trainees, StepSettings | None]] = []

        def readiness(batch: PreparedBatch) -> Readiness | None:
            found.append(self._trainees_of(batch.tower))
            trainees, settings = found[-1]
            if trainees.clips_tables and batch.rows and batch.rows.is_share:
                return None  # a norm over tables needs all ids
            is_ready = all(own.store.is_materialized for own in batch.tower.collections)
            return Readiness(trainees.digest, self._digest(settings) if is_ready else None)

        agreed = self._agreement.agree(arguments, own, self._is_training, readiness)
        if agreed is None:
            return None
        batch, is_ready = agreed
        if is_ready:
            trainees, settings = found[-1]
        else:
            with processes.before_exchange():
                trainees, settings = self._trainees_of(batch.tower)
            processes.check_equal("train", trainees.digest, "what they train, or how")
            with processes.before_exchange():
                settings = settings or trainees.prepare()
                batch.packed()
                for collection in batch.tower.collections if is_attached(batch.mesh) else ():
                    collection.store.materialize()
            what = "their learning rates or other settings"
            processes.check_equal("launch a step", self._digest(settings), what)
        assert settings is not None
        needs_whole = batch.tower.reads_samples or trainees.clips_tables
        self._agreement.gathers_early = needs_whole and not batch.tower.trace.remap_sites
        return batch, trainees, settings

    def _digest(self, settings: StepSettings | None) -> int | None:
        if settings is None:
            return None
        modes = torch.get_float32_matmul_precision(), self.accumulation.so_far.batches
        return zlib.crc32(settings.rows.tobytes() + repr(modes).encode())

    def _prepare_alone(self, arguments: Arguments, may_capture: bool) -> PreparedBatch | None:
        if processes.count() > 1:
            return self._agreement.prepare_share(arguments)
        return self._prepare(arguments, None, may_capture)

    def _prepare(
        self, arguments: Arguments, rows: OwnRows | None, may_capture: bool
    ) -> PreparedBatch | None:
        signature, seed = self._towers.signature(arguments), rows.seed if rows else None
        found = self._towers.find(arguments, signature, seed)
        if found is None and not may_capture:
            return None
        tower, host = found or self._towers.capture(arguments, signature, seed)
        if self._is_training and not self._has_reserved and may_capture:
            self._has_reserved = True
            reserve_for(tower, host, self._step.optimizer)
        try:
            return PreparedBatch(tower, host, rows)
        except OverflowError:
            if not (tower.can_widen and may_capture):
                raise
        return PreparedBatch(self._towers.widen(tower), host, rows)

    @property
    def _is_training(self) -> bool:
        return self._step.model.training and torch.is_grad_enabled()

    def _trainees_of(self, tower: Tower) -> tuple[Trainees, StepSettings | None]:
        """The settings are None if the trainees are yet to be prepared."""
        key, given = None, (self._step.optimizer, self._step.max_grad_norm)
        if self._is_training:
            key = tower.trainees_key, given
        known = self._trainees.get(key)
        if known is not None and (settings := known.settings()):
            return known, settings
        self._trainees[key] = Trainees(tower, *given) if key else Trainees()
        if len(self._trainees) > MAX_TOWERS:
            del self._trainees[next(own for own in self._trainees if own != key)]
        return self._trainees[key], None

    @one_at_a_time
    def _start(
        self,
        call: Call | None,
        batch: PreparedBatch,
        trainees: Trainees,
        settings: StepSettings,
        flight: Flight,
        started: float,
    ) -> None:
        if flight.delayed and batch.remaps.reset_rows:
            flight.delayed.apply_now()  # its gradients are for the rows' old ids
        held = self.accumulation if trainees else self._no_accumulation
        launch = Launch(call, batch, trainees, settings, held, flight.delayed)
        check_attached(launch.program.mesh)
        self._towers.keep(batch.tower)
        before = flight.launches[-1] if flight.launches else None
        operands = launch.operands(before)
        compiled = self._programs.held(launch.program, launch.buffer_shapes)
        if compiled is None:
            reason, self._towers.reason = self._towers.reason, None
            compiled = self._programs.compile(
                launch.program, launch.buffer_shapes, operands, reason, started
            )
            launch.has_compiled = True
        with uninterrupted():
            try:
                if batch.tower.trace.remap_sites:
                    batch.remaps.apply(self._step.optimizer, launch.undoers)
                    operands = launch.with_present_tables(operands)
                launch.start(compiled, operands, flight.overlapped)
            except BaseException:
                launch.take_back()
                raise
            flight.launches.append(launch)

    def finish(self, flight: Flight) -> object:
        """Wait for the oldest launch, and return its result."""
        with jax.profiler.TraceAnnotation("wait"):
            while problem := flight.launches[0].problem():
                self._recover(flight, problem)
        with uninterrupted():
            self._conclude(launch := flight.launches.pop(0))
        if flight.overlapped and launch.trainees:
            self._time(flight, launch)
        return launch.result()

    def _conclude(self, launch: Launch) -> None:
        launch.conclude()
        if launch.program.updates:
            self.grad_norm = launch.grad_norm

    def _recover(self, flight: Flight, problem: str) -> None:
        """Take back a failed step and those after it. Launch them again if 64 bits will help."""
        failed, *later = flight.launches
        self.land(flight)
        with _LOCK:
            if failed.needs_wider_tower(problem):
                self._towers.widen(tower := failed.batch.tower)
                is_unchanged = not tower.trace.guards.broken()
                is_unchanged &= self._trainees_of(tower)[0].digest == failed.trainees.digest
                if all(processes.gather("take a step again", is_unchanged)):
                    for launch in (failed, *later):
                        self.launch(launch.call, flight, again=launch)
                    return
                problem += " The model has changed since, so pass this batch again."
        raise IndexError(f"In the dense tower, {problem} Nothing was updated.")

    def land(self, flight: Flight) -> None:
        """Bring the model to a whole step, for a caller that leaves with launches unfinished."""
        if not flight.launches:
            return
        with _LOCK, uninterrupted():
            launches, flight.launches = flight.launches, []
            try:
                while launches and not _has_failed(launches[0]):
                    self._conclude(launches.pop(0))
            finally:
                for launch in filter(_has_failed, reversed(launches)):
                    launch.take_back()

    def _time(self, flight: Flight, launch: Launch) -> None:
        if flight.last_end is not None and not launch.has_compiled:
            self.idle_seconds += max(0.0, launch.started_at - flight.last_end)
            self.busy_seconds += launch.ended_at - max(launch.started_at, flight.last_end)
        flight.last_end = launch.ended_at


def _has_failed(launch: Launch) -> bool:
    try:
        return launch.problem() is not None
    except Exception:  # XLA's own, which `finish` has raised or which came after another
        return True
