"""How much of our eager steps is spent in the CPU kernels."""

import contextlib
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

from turns import milliseconds

from tpurec.embeddings.kernels.cpu import jagged
from tpurec.embeddings.lookup import inline


@contextlib.contextmanager
def noting_kernel_times(title: str, notes: list[str]) -> Iterator[None]:
    """For a block whose steps make one lookup and one update. The threads sort side by side."""
    pooling, updating, sorts, sorting = [], [], [], []

    def timed(method: Callable[..., object], seconds: list[float]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            started = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    def update(*arguments: object) -> None:
        sorts.clear()
        timed_update(*arguments)
        sorting.append(sum(sorts) / inline._team().size)

    timed_update = timed(inline.InlineLookup.update, updating)
    look_up = timed(inline.InlineLookup.look_up, pooling)
    with (
        mock.patch.multiple(inline.InlineLookup, look_up=look_up, update=update),
        mock.patch.object(jagged, "group_bags", timed(jagged.group_bags, sorts)),
    ):
        yield
    stepping = list(map(operator.sub, updating, sorting))
    medians = [milliseconds(statistics.median(own)) for own in (pooling, sorting, stepping)]
    notes.append(
        "{}: the kernels pool in {}, sort in {}, and update in {}.".format(title, *medians)
    )
