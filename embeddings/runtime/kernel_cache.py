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
from numba.core import caching, registry, serialize


def cached_njit(**options: object) -> Callable[[Callable[..., object]], Any]:
    """The kernels release the GIL."""

    def build(function: Callable[..., object]) -> Any:
        kernel = numba.njit(nogil=True, **options)(function)
        kernel.__class__ = _Kernel
        with contextlib.suppress(RuntimeError, OSError):  # there is nowhere to write
            kernel._cache = _Cache(function)  # noqa: SLF001  # Numba's, and tested in test_containers
        return kernel

    return build


class _Kernel(registry.CPUDispatcher):
    """Numba runs Python to return an array, and wraps what a signal's handler raises there."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        try:
            return super().__call__(*args, **kwargs)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


class _Checksummed(caching.CompileResultCacheImpl):
    """A kernel's file, with a checksum. Damaged machine code would crash its process."""

    def reduce(self, compiled: object) -> tuple[int, bytes]:
        content = serialize.dumps(super().reduce(compiled))
        return zlib.crc32(content), content

    def rebuild(self, context: object, saved: tuple[int, bytes]) -> object:
        checksum, content = saved
        if zlib.crc32(content) != checksum:
            raise ValueError("The cached kernel is damaged.")
        return super().rebuild(context, pickle.loads(content))


class _Cache(caching.FunctionCache):
    """A cache whose failures cost a compilation."""

    _impl_class = _Checksummed

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling junk may raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
