"""Runs a kernel on several cores.

Kernels release the GIL and take their part as an argument. Numba's own thread pools either
abort on concurrent calls, which a mesh of CPU devices makes, or depend on the host's OpenMP.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba

ELEMENTS_PER_THREAD = 2**19
"""Less work than this takes about as long as waking a thread."""


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "tpurec")


def run_in_parts(
    kernel: Callable[..., None], operands: tuple[Any, ...], elements: int, devices: int
) -> None:
    """Call `kernel(*operands, part, parts)` for each part, on this device's share of the cores."""
    cores = numba.config.NUMBA_NUM_THREADS // devices
    parts = max(1, min(cores, elements // ELEMENTS_PER_THREAD))
    others = [_pool(os.getpid()).submit(kernel, *operands, p, parts) for p in range(1, parts)]
    try:
        kernel(*operands, 0, parts)
    finally:
        wait(others)
    for other in others:
        other.result()
