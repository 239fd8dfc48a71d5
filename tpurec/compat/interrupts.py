"""Holds back signals, such as Ctrl-C's, while tables are between two states.

It uses `_signal`, because the functions of `signal` are too slow to call at every step.
"""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from types import FrameType
from typing import Any

_NAMES = ("INT", "TERM", "HUP", "QUIT", "ALRM", "VTALRM", "PROF", "USR1", "USR2", "XCPU")
_SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in _NAMES]

_Handler = Callable[[int, FrameType | None], object]
_waiting: list[tuple[_Handler, int, FrameType | None]] = []
_outermost: "uninterrupted | None" = None


class _Deferring:
    """A handler that waits for the block's end. If it is left behind, it waits for nothing."""

    def __init__(self, handler: _Handler) -> None:
        self.handler: _Handler = handler.handler if isinstance(handler, _Deferring) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _outermost is None:
            self.handler(number, frame)
        else:
            _waiting.append((self.handler, number, frame))
            if len(_waiting) > 1:
                handle_signals()


class uninterrupted(ContextDecorator):
    """A block at whose end Python's signal handlers run, and not before.

    Args:
        gives_way: they also run at `handle_signals`, and at once if a second signal comes first.
    """

    def __init__(self, gives_way: bool = False) -> None:
        self.gives_way = gives_way

    def _recreate_cm(self) -> "uninterrupted":
        return uninterrupted(self.gives_way)

    def __enter__(self) -> None:
        global _outermost
        if _outermost is None and threading.current_thread() is threading.main_thread():
            handlers = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
            self._deferring = [(n, _Deferring(own)) for n, own in handlers if callable(own)]
            for number, deferring in self._deferring:
                _signal.signal(number, deferring)
            _outermost = self

    def __exit__(self, *error: object) -> None:
        global _outermost
        if _outermost is self:
            _outermost = None
            for number, deferring in self._deferring:
                if _signal.getsignal(number) is deferring:  # the block may have set its own
                    _signal.signal(number, deferring.handler)
            _deliver()


@contextmanager
def keeping_ctrl_c() -> Iterator[None]:
    """Python drops one that lands in a callback of its garbage collector, and JAX has such a one.

    In this block it comes at the end of the next `uninterrupted` one, or else at this one's end.
    """

    def keep(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt and is_open:
            _waiting.append((signal.default_int_handler, signal.SIGINT, None))
        else:
            before(dropped)

    before, is_open = sys.unraisablehook, threading.current_thread() is threading.main_thread()
    if not is_open:
        yield
        return
    sys.unraisablehook = keep
    try:
        yield
    finally:
        is_open = False
        if sys.unraisablehook is keep:
            sys.unraisablehook = before
        if _outermost is None:
            _deliver()


def handle_signals() -> None:
    """Marks a place where an error does no harm."""
    is_waiting = _waiting and _outermost is not None and _outermost.gives_way
    if is_waiting and threading.current_thread() is threading.main_thread():
        _deliver()


def _deliver() -> None:
    if _waiting:
        handler, number, frame = _waiting.pop(0)
        try:
            handler(number, frame)
        finally:
            _deliver()
