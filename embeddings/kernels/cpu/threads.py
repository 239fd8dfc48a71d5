"""Runs a kernel on several cores.

Kernels release the GIL and take their part as an argument. Numba's own thread pools either
abort on concurrent calls, which a mesh of CPU devices makes, or depend on the host's OpenMP.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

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


def thread_scratch(size: int) -> np.ndarray:
    """Kept between calls: faulting in fresh pages would cost as much as the sort that uses them."""
    if len(getattr(_thread, "scratch", ())) < size:
        _thread.scratch = np.empty(size, np.uint64)
    return _thread.scratch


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
