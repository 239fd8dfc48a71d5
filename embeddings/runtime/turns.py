"""Lets one thread at a time use the tables.

Kernels read them by address, while a first lookup allocates them and a program consumes them. One
lock serves all collections, since a plan moves several and they share the channel to other hosts.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LOCK = threading.RLock()


def one_at_a_time(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a function wait until no other thread is in one that has this decorator."""

    @functools.wraps(function)
    def locked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _LOCK:
            return function(*args, **kwargs)

    return locked


# A forked process could not wait for the thread that holds it.
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)
