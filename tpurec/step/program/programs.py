"""A step's compiled programs, and the log line that says why there is a new one."""

import logging
import time
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from jax.stages import Wrapped

from tpurec.dense.cache import use_persistent_cache
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.malloc import keep_scratch
from tpurec.embeddings.runtime.targets import target_of
from tpurec.step.program.program import Program

MAX_PROGRAMS = 32
"""Programs kept. Beyond these the least recent is dropped, so that memory stays flat."""

WARN_AFTER = 16
WARN_AFTER_SECONDS = 2.0
"""Spent on one cause that has come three times. Twice is usual: evaluation, and a last batch."""

_log = logging.getLogger("tpurec")

_REASONS = {
    "layouts": "the tables were planned or stacked anew",
    "dense_formulas": "other parameters are trained, or by other optimizers",
    "table_updates": "other tables are trained",
    "matmul_precision": "the precision of matrix products changed",
    "earlier": "an accumulated step reached another stage",
    "delayed": "another update of the tables is waiting",
    "norms": "gradients are clipped differently",
}


class Executable(NamedTuple):
    """A program that has been compiled."""

    call: Wrapped
    needs_main_thread: bool


class Programs:
    """The programs that a step has compiled most recently."""

    def __init__(self) -> None:
        self._compiled = OrderedDict[tuple[Program, Hashable], Executable]()
        self.compilations = 0
        self._seconds_by_cause: dict[str, list[float]] = defaultdict(list)
        self._warned_of: set[str] = set()

    def held(self, program: Program, buffer_shapes: Hashable) -> Executable | None:
        if executable := self._compiled.get((program, buffer_shapes)):
            self._compiled.move_to_end((program, buffer_shapes))
        return executable

    def compile(
        self,
        program: Program,
        buffer_shapes: Hashable,
        operands: tuple[object, ...],
        captured_because: str | None,
        started: float,
    ) -> Executable:
        """Compile ahead of the call, which cannot be interrupted.

        Args:
            started: when the work for this call began, by `time.perf_counter`.
        """
        reason = captured_because or self._reason(program)
        self._announce(program, reason)
        use_persistent_cache()
        jitted = program.jit()
        compiled = jitted.lower(*operands).compile()
        executable = Executable(jitted, keep_scratch(program.mesh, compiled))
        self._compiled[program, buffer_shapes] = executable
        if len(self._compiled) > MAX_PROGRAMS:
            del self._compiled[next(iter(self._compiled))]
        if self.compilations > 1:
            self._warn(reason, time.perf_counter() - started)
        return executable

    def _reason(self, program: Program) -> str:
        known = (other for other, _ in reversed(self._compiled) if other.tower is program.tower)
        last = next(known, None)
        if last is None:
            return "no program for this call is held"
        for field, reason in _REASONS.items():
            if getattr(last, field) != getattr(program, field):
                return reason
        if last.graph is not program.graph:
            return program.tower.why_sizes_matter()
        return "a batch outgrew its buffers"

    def _announce(self, program: Program, reason: str) -> None:
        self.compilations += 1
        if self.compilations > 1:
            _log.info("Recompiling the step: %s.", reason)
            return
        _log.info("Compiling the step.")
        is_for_tpu = target_of(program.mesh).tpu_kind
        if is_for_tpu and program.matmul_precision == "highest" and not processes.rank():
            _log.warning(
                'The step multiplies at torch\'s precision "highest": six bfloat16 passes on a '
                "TPU, and a long compile. For one pass, call "
                'torch.set_float32_matmul_precision("medium"), or give --precision medium.'
            )

    def _warn(self, reason: str, seconds: float) -> None:
        cause = reason.partition(" from ")[0]
        (spent := self._seconds_by_cause[cause]).append(seconds)
        if self.compilations == WARN_AFTER + 1:
            finding = f"has been compiled more than {WARN_AFTER} times, now"
        elif len(spent) >= 3 and sum(spent) >= WARN_AFTER_SECONDS and cause not in self._warned_of:
            finding = f"has spent {sum(spent):.0f} seconds on compiling again, {len(spent)} times,"
        else:
            return
        self._warned_of.add(cause)
        warnings.warn(
            f"This step {finding} because {reason}. Keep shapes fixed, and pass values that change "
            "as tensors. The 'tpurec' logger gives each reason at level INFO.",
            stacklevel=2,
        )
