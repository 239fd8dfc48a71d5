"""What watches a run from outside: TensorBoard, the profiler, and whoever sends SIGTERM."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tpurec.embeddings import processes
from tpurec.training.files import writing

PROFILED_STEPS = 5


class Board:
    """Scalars for TensorBoard, written at once, so that a kill loses none."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / f"events.out.tfevents.{time.time_ns()}"

    def begin(self, step: int) -> None:
        """TensorBoard drops what an earlier attempt logged from `step` on."""
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, group: str, scalars: Mapping[str, float | None]) -> None:
        values = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for name, value in scalars.items()
            if value is not None
        ]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        if self._path is None:
            return
        with processes.together("write the logs"), writing(self._path):
            if not processes.rank():
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("ab") as file:
                    event = Event(wall_time=time.time(), **fields)
                    RecordWriter(file).write(event.SerializeToString())


@contextlib.contextmanager
def profiling(folder: Path | None, steps: range) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of steps done. A few steps are traced."""
    first = steps.start + max(0, min(PROFILED_STEPS, len(steps) - PROFILED_STEPS))
    with contextlib.ExitStack() as trace:

        def reach(done: int) -> None:
            if folder is not None and not processes.rank() and steps and done == first:
                trace.enter_context(jax.profiler.trace(folder))
            elif done == first + PROFILED_STEPS:
                trace.close()

        reach(steps.start)
        yield reach


@contextlib.contextmanager
def noting_sigterm(is_wanted: bool) -> Iterator[threading.Event]:
    """Python lets only the main thread handle signals, so in another the event is never set."""
    arrived = threading.Event()
    if not is_wanted or threading.current_thread() is not threading.main_thread():
        yield arrived
        return
    before = signal.signal(signal.SIGTERM, lambda *_: arrived.set())
    try:
        yield arrived
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
