"""Runs a kernel on several cores.

Kernels release the GIL and take their part as an argument. Numba's own thread pools either
abort on concurrent calls, which a mesh of CPU devices makes, or depend on the host's OpenMP.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np

ELEMENTS_PER_PART = 2**19
"""Less work than this takes about as long as waking a thread."""

PARTS_PER_THREAD = 6
"""Several, so that a core that is slowed by others simply takes fewer."""

_thread = threading.local()


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "tpurec")


def thread_scratch(size: int, dtype: Any = np.uint64, purpose: str = "sorting") -> np.ndarray:
    """Kept between calls: faulting in fresh pages would cost as much as the work that uses them."""
    held, key = vars(_thread), f"{purpose} {dtype}"
    if key not in held or len(held[key]) < size:
        held[key] = np.empty(size + size // 16, dtype)
    return held[key][:size]


def run_on_ranges(work: Callable[[int, int], None], count: int, elements: int) -> None:
    """Call `work(start, stop)` on ranges that together cover `range(count)`, on all cores."""
    if count == 1:
        return work(0, 1)
    run_in_parts(lambda n, parts: work(count * n // parts, count * (n + 1) // parts), elements, 1)


def run_in_parts(work: Callable[[int, int], None], elements: int, devices: int) -> None:
    """Call `work(part, parts)` for each part, on this device's share of the cores."""
    cores = max(1, numba.config.NUMBA_NUM_THREADS // devices)
    parts = max(1, min(cores * PARTS_PER_THREAD, elements // ELEMENTS_PER_PART))
    unclaimed = iter(range(parts))

    def claim_parts() -> None:
        for part in unclaimed:
            work(part, parts)

    helpers = [_pool(os.getpid()).submit(claim_parts) for _ in range(1, min(cores, parts))]
    try:
        claim_parts()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
