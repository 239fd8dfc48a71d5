"""What watches a run from outside: TensorBoard, the profiler, and whoever sends SIGTERM."""

import contextlib
import io
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tpurec.buckets import AnyPath, BucketPath, can_rename
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.processes import Notice
from tpurec.files import write_whole, writing

PROFILED_STEPS = 5

_UPLOAD_SECONDS = 30


class Board(contextlib.AbstractContextManager):
    """A log of scalars for TensorBoard, which process 0 writes with no exchange.

    On a disk they are written at once, so that a kill loses none. A bucket's objects cannot grow,
    so there each half minute has a file of its own.
    """

    def __init__(self, folder: AnyPath | None) -> None:
        self._folder = None if processes.rank() else folder
        self._can_append = self._folder is not None and can_rename(self._folder)
        self._file = self._folder and self._new_file()
        self._waiting, self._written_at = io.BytesIO(), time.monotonic()
        self._error: OSError | None = None

    def __exit__(self, *_: object) -> None:
        """The last steps before an error are those that its user will want to see."""
        self._store()

    def _new_file(self) -> AnyPath:
        assert self._folder is not None
        return self._folder / f"events.out.tfevents.{time.time_ns()}"

    def begin(self, step: int) -> None:
        """TensorBoard drops what an earlier attempt logged from `step` on."""
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))
        self.flush()

    def add(self, step: int, group: str, scalars: Mapping[str, float | None]) -> None:
        values = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for name, value in scalars.items()
            if value is not None
        ]
        self._write(step=step, summary=Summary(value=values))

    def flush(self) -> None:
        """All processes call this together, and raise if anything could not be written."""
        with processes.together("write the logs"):
            self._store()
            if self._error:
                raise self._error

    def _write(self, **fields: object) -> None:
        if self._folder is None:
            return
        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._waiting).write(event.SerializeToString())
        if self._can_append or time.monotonic() > self._written_at + _UPLOAD_SECONDS:
            self._store()
        if self._error and processes.count() == 1:  # others would be left waiting in their step
            raise self._error

    def _store(self) -> None:
        events, self._waiting = self._waiting.getvalue(), io.BytesIO()
        self._written_at = time.monotonic()
        try:
            if events and self._can_append and isinstance(self._file, Path):
                with writing(self._file):
                    self._file.parent.mkdir(exist_ok=True)
                    with self._file.open("ab") as file:
                        file.write(events)
            elif events:
                write_whole(self._new_file(), events)
        except OSError as error:
            self._error = error


@contextlib.contextmanager
def profiling(folder: AnyPath | None, steps: range) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of steps done. A few steps are traced."""
    first = steps.start + max(0, min(PROFILED_STEPS, len(steps) - PROFILED_STEPS))
    with _on_disk(None if processes.rank() else folder) as local, contextlib.ExitStack() as trace:

        def reach(done: int) -> None:
            if local is not None and steps and done == first:
                trace.enter_context(jax.profiler.trace(local))
            elif done == first + PROFILED_STEPS:
                trace.close()

        reach(steps.start)
        yield reach


@contextlib.contextmanager
def _on_disk(folder: AnyPath | None) -> Iterator[Path | None]:
    """For a bucket, a scratch folder whose files are uploaded at the end."""
    if not isinstance(folder, BucketPath):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            write_whole(folder / str(file.relative_to(scratch)), file.read_bytes())


@contextlib.contextmanager
def announcing_sigterm(is_wanted: bool) -> Iterator[None]:
    """It becomes the notice to stop. Python lets only the main thread handle signals."""
    handles = is_wanted and threading.current_thread() is threading.main_thread()
    before = handles and signal.signal(signal.SIGTERM, lambda *_: processes.announce(Notice.STOP))
    try:
        yield
    finally:
        if handles:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        processes.forget_notices()
