"""Teaches Numba the shared formulas, half-precision floats and prefetching."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from tpurec.embeddings import optimizers
from tpurec.embeddings.kernels import rounding
from tpurec.embeddings.runtime.kernel_cache import cached_njit

# Reordered sums vectorise; infinities and NaNs keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

CACHE_LINE = 64

kernel = cached_njit(**OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)

_FILES = [*Path(__file__).parent.glob("*.py"), Path(optimizers.__file__), Path(rounding.__file__)]
_SOURCES = hashlib.sha256(b"".join(sorted(map(Path.read_bytes, _FILES)))).hexdigest()[:12]


def specialised_kernel(*variant: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A kernel that is built in a closure, with a disk cache of its own.

    Numba names the cache by function, and watches only that function's file. Variants that
    shared a name could get each other's code from two processes compiling at once.

    It cannot allocate: reference counts are atomic, and would stall the loads in flight.
    """

    def build(function: Callable[..., None]) -> Callable[..., None]:
        function.__qualname__ = "_".join(map(str, [function.__name__, *variant, _SOURCES]))
        return cached_njit(_nrt=False, **OPTIONS)(function)

    return build


def _llvm_function(name: str) -> Any:
    """Numba's own `sqrt` and `floor` are library calls, which keep a loop from vectorising."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic(name, [ir.FloatType()]), args)

    return intrinsic(lambda _, value: (numba.float32(numba.float32), emit))


_sqrt, _floor = _llvm_function("llvm.sqrt"), _llvm_function("llvm.floor")


@intrinsic
def _bits(_: Any, value: Any) -> Any:
    return numba.uint32(numba.float32), lambda c, b, s, args: b.bitcast(args[0], ir.IntType(32))


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return numba.float32(numba.uint32), lambda c, b, s, args: b.bitcast(args[0], ir.FloatType())


@intrinsic
def _widen_float16(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return numba.float32(numba.uint16), emit


@intrinsic
def _narrow_float16(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return numba.uint16(numba.float32), emit


def prefetch(builder: Any, address: Any) -> None:
    """Emit a hint to load a line into the second cache. Any address is safe.

    The first cache can wait for far fewer lines at once, which on Zen 4 nearly halves the rate.
    """
    int32, pointer = ir.IntType(32), cgutils.voidptr_t
    prototype = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    for_reading, second, data_cache = int32(0), int32(2), int32(1)
    builder.call(function, [builder.bitcast(address, pointer), for_reading, second, data_cache])


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch(builder, builder.inttoptr(args[0], cgutils.voidptr_t))

    return numba.void(numba.intp), emit


@inlined
def prefetch_row(matrix: np.ndarray, row: int, fixed_width: int) -> None:
    start = numba.intp(matrix.ctypes.data) + row * matrix.strides[0]
    for line in range(0, matrix.itemsize * (fixed_width or matrix.shape[1]), CACHE_LINE):
        _prefetch(start + line)


def rows_ahead(distance: int, fixed_width: int) -> int:
    """The rows in about `distance` bytes."""
    return max(2, distance // max(2 * CACHE_LINE, 4 * (fixed_width or 128)))


@inlined
def _same(value: Any) -> Any:
    return value


@inlined
def _load_float16(bits: Any) -> Any:
    return _widen_float16(bits)


@inlined
def _store_float16(value: Any) -> Any:
    return _narrow_float16(value)


@inlined
def _load_bfloat16(bits: Any) -> Any:
    return _from_bits(np.uint32(np.uint32(bits) << 16))


@inlined
def _store_bfloat16(value: Any) -> Any:
    bits = _bits(value)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.uint16(nearest_even if value == value else 0x7FC0)


CODECS = {
    "float32": (_same, _same),
    "float16": (_load_float16, _store_float16),
    "bfloat16": (_load_bfloat16, _store_bfloat16),
}
"""How to load a stored weight as float32, and how to store it."""

_SCALAR_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    optimizers.sqrt: lambda x: _sqrt(x),
    optimizers.where: lambda condition, x, y: x if condition else y,
    rounding.as_uint32: lambda x: np.uint32(x),
    rounding.as_float32: lambda x: np.float32(x),
    rounding.floor: lambda x: _floor(x),
    rounding.power_of_two_below: lambda x: _from_bits(np.uint32(_bits(x) & rounding.EXPONENT_BITS)),
}


def _register(function: Callable[..., Any]) -> None:
    scalar_form = _SCALAR_FORMS.get(function, function)
    options = {"forceinline": True, **OPTIONS}
    overload(function, jit_options=options, strict=False)(lambda *args: scalar_form)


for _module in (optimizers, rounding):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__:
            _register(_function)
