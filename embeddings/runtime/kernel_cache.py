"""Numba's `njit` with a disk cache that can only save time.

Numba's own refuses to start where no folder is writable, and trusts whatever a power cut or a full
disk has left in its files.
"""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching, serialize


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """The kernels release the GIL."""

    def build(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(nogil=True, **options)(function)
        with contextlib.suppress(RuntimeError, OSError):  # there is nowhere to write
            kernel._cache = _Cache(function)
        return kernel

    return build


class _Checksummed(caching.CompileResultCacheImpl):
    """Damaged machine code would crash the process that loads it."""

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        content = serialize.dumps(super().reduce(compiled))
        return zlib.crc32(content), content

    def rebuild(self, context: Any, saved: tuple[int, bytes]) -> Any:
        checksum, content = saved
        if zlib.crc32(content) != checksum:
            raise ValueError("The cached kernel is damaged.")
        return super().rebuild(context, pickle.loads(content))


class _Cache(caching.FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling junk may raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
