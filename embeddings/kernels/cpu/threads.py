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

ELEMENTS_PER_THREAD = 2**19
"""Less work than this takes about as long as waking a thread."""

_thread = threading.local()


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "tpurec")


def _run_part(
    kernel: Callable[..., None], operands: tuple[Any, ...], scratch_size: int, part: int, parts: int
) -> None:
    # Kept between calls: faulting in fresh pages would cost as much as the sort that uses them.
    if len(getattr(_thread, "scratch", ())) <= scratch_size:
        _thread.scratch = np.empty(scratch_size + 1, np.uint64)
    kernel(*operands, _thread.scratch, part, parts)


def run_in_parts(
    kernel: Callable[..., None],
    operands: tuple[Any, ...],
    scratch_size: int,
    elements: int,
    devices: int,
) -> None:
    """Call `kernel(*operands, scratch, part, parts)` on this device's share of the cores."""
    cores = numba.config.NUMBA_NUM_THREADS // devices
    parts = max(1, min(cores, elements // ELEMENTS_PER_THREAD))
    run = functools.partial(_run_part, kernel, operands, scratch_size)
    others = [_pool(os.getpid()).submit(run, part, parts) for part in range(1, parts)]
    try:
        run(0, parts)
    finally:
        wait(others)
    for other in others:
        other.result()
