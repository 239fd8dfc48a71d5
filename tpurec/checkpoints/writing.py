"""Writes a checkpoint's chunks, and commits it once every process has written its part."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable

import numpy as np
import tensorstore as ts

from tpurec.buckets import BucketPath, files_in
from tpurec.checkpoints.arrays import ChunkedArray
from tpurec.checkpoints.contents import RowIndex
from tpurec.checkpoints.folders import Draft, naming_write_errors
from tpurec.embeddings.runtime import processes

_BYTES_IN_FLIGHT = 2**26
_BYTES_IN_FLIGHT_TO_A_BUCKET = 2**30
_POLL_SECONDS = 0.2
_EXIT_GRACE_SECONDS = 10

_pending: list["PendingSave"] = []


class Writer:
    """The writer of one process's chunks. They go as they come or, if `deferred`, at `finish`.

    `finish` may run in another thread, which cannot talk to the other processes. So each leaves a
    mark among the files, and the first commits when it sees them all.
    """

    def __init__(
        self, draft: Draft, document: dict[str, object], deferred: bool, veto: Callable[[], None]
    ) -> None:
        self.veto = veto
        self.draft, self._document, self._deferred = draft, document, deferred
        self._waiting: deque[tuple[ChunkedArray, RowIndex, np.ndarray]] = deque()
        self._in_flight: deque[tuple[ts.WriteFutures, int]] = deque()
        self._bytes = 0
        self.stop_polling = threading.Event()

    def add(self, array: ChunkedArray, rows: RowIndex, values: np.ndarray) -> None:
        """The caller gives up `values`."""
        if self._deferred:
            self._waiting.append((array, rows, values))
        else:
            self._write(array, rows, values)

    def _write(self, array: ChunkedArray, rows: RowIndex, values: np.ndarray) -> None:
        with naming_write_errors(self.draft.path):
            self._in_flight.append((array.write(rows, values), values.nbytes))
            self._bytes += values.nbytes
            is_remote = isinstance(self.draft.path, BucketPath)
            self._settle(_BYTES_IN_FLIGHT_TO_A_BUCKET if is_remote else _BYTES_IN_FLIGHT)

    def _settle(self, most_bytes: int) -> None:
        while self._bytes > most_bytes:
            write, size = self._in_flight.popleft()
            self._bytes -= size
            write.result()

    def finish(self) -> None:
        while self._waiting:
            self._write(*self._waiting.popleft())
        with naming_write_errors(self.draft.path):
            self._settle(0)
            if processes.rank():
                files_in(self.draft.arrays).write(f"written.{processes.rank()}", b"").result()

    def commit(self) -> bool:
        """False if polling was stopped before all processes had finished."""
        files = files_in(self.draft.arrays)
        with naming_write_errors(self.draft.path):
            for rank in range(1, processes.count()):
                is_last_try = False
                while files.read(f"written.{rank}").result().state == "missing":
                    if is_last_try:
                        return False
                    is_last_try = self.stop_polling.wait(_POLL_SECONDS)
            self.veto()
            self.draft.commit(self._document)
        return True

    def abandon(self) -> None:
        """Drop what waits, and let the writes in flight end, so that the draft can be removed."""
        self._waiting.clear()
        while self._in_flight:
            self._in_flight.popleft()[0].exception()


class PendingSave:
    """A checkpoint on its way to storage. It takes its place by itself once all is written."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._written = threading.Event()
        self._error: Exception | None = None
        self._outcome: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tpurec-save", daemon=True)
        _pending.append(self)
        atexit.register(self._finish_alone)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._writer.finish()
            self._written.set()
            if not processes.rank() and not self._writer.commit():
                raise OSError(f"{self._writer.draft.path} was not saved: a process did not finish.")
        except Exception as error:
            self._writer.abandon()
            self._error = error
            try:
                if not processes.rank():
                    self._writer.veto()  # whoever has taken the folder over has removed the draft
            except Exception as cause:
                self._error = cause
        finally:
            self._written.set()

    def wait(self) -> None:
        """Return once the checkpoint is whole, or raise why it is not. All processes call this.

        The next `save` or `load` does so if nothing else has.
        """
        if self in _pending:
            self._written.wait()
            _pending.remove(self)
            atexit.unregister(self._finish_alone)
            try:
                self._conclude()
            except Exception as error:
                self._outcome = error
        if self._outcome:
            raise self._outcome

    def _conclude(self) -> None:
        try:
            with processes.together("finish a checkpoint"):
                self._raise_any_error()
        finally:
            self._writer.stop_polling.set()
            self._thread.join()
            if self._error and not processes.rank():
                self._writer.draft.discard()
        with processes.together("commit a checkpoint"):
            self._raise_any_error()

    def _finish_alone(self) -> None:
        """At the program's end other processes may be dead or out of step, so none is asked."""
        self._written.wait()
        if processes.count() > 1:
            self._thread.join(_EXIT_GRACE_SECONDS)
        self._writer.stop_polling.set()
        self._thread.join()
        if self._error:
            logging.getLogger("tpurec").error("%s", self._error)

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error


def finish_pending() -> None:
    for pending in list(_pending):
        pending.wait()
