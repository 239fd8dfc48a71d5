"""Runs a kernel on several cores.

Kernels release the GIL and take their part as an argument. Numba's own thread pools either
abort on concurrent calls, which a mesh of CPU devices makes, or depend on the host's OpenMP.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numba
import numpy as np

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.kernels.operands import aligned_array
from tpurec.embeddings.runtime import processes

ELEMENTS_PER_PART = 2**19
"""Less work than this takes about as long as waking a thread."""

PARTS_PER_THREAD = 2
"""Several, so that a core that is slowed by others simply takes fewer."""

_thread = threading.local()
_Task = ctypes.CFUNCTYPE(None)


class ThreadTeam(NamedTuple):
    """A team of `size` threads. `run(task, most)` calls `task` in each; `most` can be of use."""

    size: int
    run: Callable[[Callable[[], None], int], None]


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "tpurec")


def thread_scratch(size: int, dtype: type, purpose: str) -> np.ndarray:
    """Kept between calls: faulting in fresh pages would cost as much as the work that uses them."""
    held, key = vars(_thread), f"{purpose} {dtype.__name__}"
    if key not in held or len(held[key]) < size:
        held[key] = aligned_array((size + size // 16,), dtype)
    return held[key][:size]


def run_on_ranges(
    work: Callable[[int, int], None], count: int, elements: int, team: ThreadTeam | None = None
) -> None:
    """Call `work(start, stop)` on ranges that cover `range(count)`, by default on all cores."""
    team = team or share_of_cores(1)
    parts = min(count, count_parts(elements, team))
    run_in_parts(lambda n: work(count * n // parts, count * (n + 1) // parts), parts, team)


def count_parts(elements: int, team: ThreadTeam) -> int:
    worthwhile = max(1, min(team.size * PARTS_PER_THREAD, elements // ELEMENTS_PER_PART))
    return worthwhile - worthwhile % team.size or worthwhile


def run_in_parts(work: Callable[[int], None], parts: int, team: ThreadTeam) -> None:
    if parts == 1:
        return work(0)
    unclaimed, errors = iter(range(parts)), []

    def claim_parts() -> None:
        for part in unclaimed:
            try:
                work(part)
            except BaseException as error:  # which OpenMP could not carry to the caller
                errors.append(error)

    with uninterrupted():
        team.run(claim_parts, parts)
    if errors:
        raise errors[0]


def run_with_scratch(
    work: Callable[[int, np.ndarray], None], parts: int, team: ThreadTeam, size: int
) -> None:
    """`run_in_parts`, in which each part that is under way has `size` uint64s of its own."""
    # The caller's, since Python forgets a thread of OpenMP's between calls.
    spare = [thread_scratch(size, np.uint64, f"part {n}") for n in range(min(parts, team.size))]

    def borrowing(part: int) -> None:
        scratch = spare.pop()
        work(part, scratch)
        spare.append(scratch)

    run_in_parts(borrowing, parts, team)


def share_of_cores(mesh_size: int) -> ThreadTeam:
    """For one device's kernels. All the devices on this host run theirs at once."""
    on_host = mesh_size // processes.count() * processes.group().size_on_this_host
    size = max(1, numba.config.NUMBA_NUM_THREADS // max(1, on_host))

    def run(task: Callable[[], None], most: int) -> None:
        helpers = [_pool(os.getpid()).submit(task) for _ in range(1, min(size, most))]
        try:
            task()
        finally:
            wait(helpers)

    return ThreadTeam(size, run)


def openmp_team() -> ThreadTeam:
    """The calling thread's, if the program has loaded OpenMP, as torch does.

    Those threads spin for milliseconds after each torch operator. So they start at once, where
    ours would have to wake, and then fight them for the cores.
    """
    openmp = _loaded_openmp()
    if openmp is None:
        return share_of_cores(1)
    size = min(numba.config.NUMBA_NUM_THREADS, openmp.omp_get_max_threads())
    # Always the whole team, or OpenMP would end the other threads and start them again.
    return ThreadTeam(size, lambda task, _: openmp.GOMP_parallel(_Task(task), None, size, 0))


@functools.cache
def _loaded_openmp() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
