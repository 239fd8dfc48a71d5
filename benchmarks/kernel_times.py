"""How much of our eager steps is spent in the CPU kernels."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

from turns import milliseconds

from tpurec.embeddings.lookup.inline import InlineLookup


@contextlib.contextmanager
def noting_kernel_times(title: str, notes: list[str]) -> Iterator[None]:
    """For a block whose steps make one lookup and one update."""
    pooling, updating = [], []

    def timed(method: Callable[..., object], seconds: list[float]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            started = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    look_up, update = timed(InlineLookup.look_up, pooling), timed(InlineLookup.update, updating)
    with mock.patch.multiple(InlineLookup, look_up=look_up, update=update):
        yield
    medians = [milliseconds(statistics.median(seconds)) for seconds in (pooling, updating)]
    notes.append(f"{title}: the kernels pool in {medians[0]}, and update in {medians[1]}.")
