"""Reads ahead on other threads. Arrow, TensorStore and the kernels release the GIL."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(8, os.cpu_count() or 1)

_END: Any = object()


def mapped(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = WORKERS
) -> Iterator[Result]:
    """`map`, in order, with one item under way for each worker. Work starts at once."""
    pool, source = ThreadPoolExecutor(workers, "tpurec-read"), iter(items)
    pending = deque(pool.submit(function, item) for item in itertools.islice(source, workers))

    def results() -> Iterator[Result]:
        try:
            for item in source:
                pending.append(pool.submit(function, item))
                yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    return results()


def prefetched(items: Iterable[Item]) -> Iterator[Item]:
    """The next item is made while the caller uses this one."""
    source = iter(items)
    made = mapped(lambda _: next(source, _END), itertools.repeat(None), workers=1)
    return itertools.takewhile(lambda item: item is not _END, made)
