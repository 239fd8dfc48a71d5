"""Keeps compiled programs on disk, with JAX's persistent cache.

A cached program refers to its host callbacks, such as the CPU kernels, by number. JAX binds the
running process's own to those numbers on loading, so no callback is ever served from the disk.
"""

import contextlib
import functools
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from tpurec.compat.jax_cache import read_entry
from tpurec.machine import cache_folder

_MAX_BYTES = 2**31
_MIN_COMPILE_SECONDS = 0.2


@functools.cache
def use_persistent_cache() -> None:
    """Give JAX's cache a folder, unless the user has given it one or turned it off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    if (folder := cache_folder("xla")) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for option, value in {
        "jax_compilation_cache_max_size": _MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _MIN_COMPILE_SECONDS,
    }.items():
        if option.upper() not in os.environ:
            jax.config.update(option, value)
    with contextlib.suppress(OSError):
        _drop_damaged(folder)
    compilation_cache.reset_cache()  # JAX reads these at its first compilation, which may be past


def _drop_damaged(folder: Path) -> None:
    """JAX would warn of such an entry at every start, and never replace it.

    Only those written since the last start are read.
    """
    stamp = folder / ".checked"
    since = stamp.stat().st_mtime if stamp.exists() else 0
    stamp.touch()
    for entry in (own for own in folder.glob("*-cache") if own.stat().st_mtime >= since):
        try:
            read_entry(entry)[0]
            if jax.config.jax_compilation_cache_max_size != -1:  # eviction reads this file
                entry.with_name(entry.name.replace("-cache", "-atime")).stat()
        except Exception:  # zlib and zstandard each have their own
            entry.unlink()
