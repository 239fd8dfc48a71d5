"""How much of our steps is spent in the two CPU kernels."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

from turns import milliseconds

from tpurec.embeddings.kernels import cpu


@contextlib.contextmanager
def noting_kernel_times(title: str, notes: list[str]) -> Iterator[None]:
    """For a block whose steps call each kernel once."""
    pooling, updating = [], []

    def timed(kernel: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            started = time.perf_counter()
            kernel(*arguments)
            seconds.append(time.perf_counter() - started)

        return call

    pool, update = timed(cpu.pool_into, pooling), timed(cpu.update_in_place, updating)
    with mock.patch.multiple(cpu, pool_into=pool, update_in_place=update):
        yield
    medians = [milliseconds(statistics.median(seconds)) for seconds in (pooling, updating)]
    notes.append(f"{title}: the kernels pool in {medians[0]}, and update in {medians[1]}.")
