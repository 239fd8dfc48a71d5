"""A step's compiled programs, and the log line that says why there is a new one."""

import logging
import warnings
from collections.abc import Hashable

from jax.stages import Wrapped

from tpurec.dense.cache import use_persistent_cache
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.targets import target_of
from tpurec.step.program import Program

MAX_PROGRAMS = 32
"""Programs kept. Beyond these the least recent is dropped, so that memory stays flat."""

WARN_AFTER = 16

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


class Programs:
    """The programs that a step has compiled most recently."""

    def __init__(self) -> None:
        self._jitted: dict[tuple[Program, Hashable], Wrapped] = {}
        self._compilations = 0

    def get(
        self, program: Program, buffer_shapes: Hashable, captured_because: str | None
    ) -> Wrapped:
        key = (program, buffer_shapes)
        if not (is_held := key in self._jitted):
            self._announce(captured_because or self._reason(program))
            use_persistent_cache()
            is_for_tpu = self._compilations == 1 and target_of(program.mesh).tpu_kind
            if is_for_tpu and program.matmul_precision == "highest" and not processes.rank():
                _log.warning(
                    'The step multiplies at torch\'s precision "highest": six bfloat16 passes on a '
                    "TPU, and a long compile. For one pass, call "
                    'torch.set_float32_matmul_precision("medium"), or give --precision medium.'
                )
        jitted = self._jitted[key] = self._jitted.pop(key) if is_held else program.jit()
        if len(self._jitted) > MAX_PROGRAMS:
            del self._jitted[next(iter(self._jitted))]
        return jitted

    def _reason(self, program: Program) -> str:
        known = (other for other, _ in reversed(self._jitted) if other.tower is program.tower)
        last = next(known, None)
        if last is None:
            return "no program for this call is held"
        for field, reason in _REASONS.items():
            if getattr(last, field) != getattr(program, field):
                return reason
        if last.graph is not program.graph:
            return program.tower.why_sizes_matter()
        return "a batch outgrew its buffers"

    def _announce(self, reason: str) -> None:
        self._compilations += 1
        if self._compilations == 1:
            _log.info("Compiling the step.")
        else:
            _log.info("Recompiling the step: %s.", reason)
        if self._compilations == WARN_AFTER + 1:
            warnings.warn(
                f"This step has been compiled more than {WARN_AFTER} times, now because {reason}. "
                "Keep shapes fixed, and pass values that change as tensors. The 'tpurec' logger "
                "gives each reason at level INFO.",
                stacklevel=5,
            )
