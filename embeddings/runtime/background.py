"""Calls a program from another thread. On the CPU, a call with kernels returns only at its end.

Until that call has ended, tables and dense weights are between two states. Whatever reads or
writes them calls `wait` first.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent import futures

_NAME = "tpurec-step"
_latest: futures.Future[None] | None = None


@functools.cache
def _thread(name: str) -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(1, name)


def start(work: Callable[[], None]) -> futures.Future[None]:
    global _latest
    _latest = _thread(_NAME).submit(work)
    return _latest


def aside(work: Callable[[], None]) -> futures.Future[None]:
    """Run `work` in a third thread. It touches no state, so nothing waits for it."""
    return _thread("tpurec-clock").submit(work)


def wait() -> None:
    """An error of the work is left to whoever started it."""
    if _latest and not _latest.done() and not threading.current_thread().name.startswith(_NAME):
        _latest.exception()


# A forked process, such as a data loader's worker, has neither the threads nor their results.
os.register_at_fork(before=wait, after_in_child=_thread.cache_clear)
