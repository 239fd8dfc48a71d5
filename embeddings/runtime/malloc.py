"""Keeps the scratch memory of XLA's CPU programs from one step to the next.

XLA allocates it anew for each call, and past 32 MiB glibc maps fresh pages for that. Faulting them
in takes a fifth of a DLRM's step.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from platform import libc_ver
from typing import Any

from jax.sharding import Mesh
from jax.stages import Compiled

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names
_DEFAULT_MMAP_MAX = 65_536
_THREAD_HEAP_BYTES = 2**25

_kept_bytes = 2**29


@contextlib.contextmanager
def scratch_on_the_heap(mesh: Mesh) -> Iterator[None]:
    """For a call of a program. Several devices allocate in threads, whose heaps end at 64 MiB."""
    libc = _tuned_glibc() if platform(mesh) == "cpu" else None
    if libc is not None:
        libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        if libc is not None:
            libc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)


def keep_scratch(mesh: Mesh, program: Compiled) -> bool:
    """Let the heap hold this program's scratch memory between calls, up to glibc's limit of 2 GiB.

    Returns whether it needs the main thread. From another, it would be mapped anew at each call.
    """
    global _kept_bytes
    memory: Any = program.memory_analysis() if _is_lone_cpu(mesh) else None
    needed = 0 if memory is None else memory.temp_size_in_bytes
    if 2 * needed > _kept_bytes and (libc := _tuned_glibc()) is not None:
        _kept_bytes = min(2 * needed, 2**31 - 1)
        libc.mallopt(_TRIM_THRESHOLD, _kept_bytes)
    return needed > _THREAD_HEAP_BYTES


def _is_lone_cpu(mesh: Mesh) -> bool:
    return platform(mesh) == "cpu" and mesh.size == processes.count()


@functools.cache
def _tuned_glibc() -> ctypes.CDLL | None:
    """None with another C library, or if the user has tuned its allocator."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, _kept_bytes)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)  # where it would have risen by itself, but for the above
    return libc
