"""Teaches Numba the shared formulas, half-precision floats and prefetching."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, intp, uint16, uint32, void
from numba.core import cgutils
from numba.core.types import Array, Type
from numba.extending import intrinsic, overload, register_jitable

from tpurec.embeddings import batches, optimizers
from tpurec.embeddings.kernels import rounding
from tpurec.embeddings.optimizers import Value
from tpurec.embeddings.runtime.kernel_cache import cached_njit

# Reordered sums vectorise; infinities and NaNs keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

CACHE_LINE = 64

_Emit = Callable[[ir.IRBuilder, ir.Value], ir.Value | None]
_FLOAT, _HALF = ir.FloatType(), ir.HalfType()

inlined = register_jitable(forceinline=True, **OPTIONS)

_SHARED: list[Any] = [batches, optimizers, rounding]
_FILES = [*Path(__file__).parent.glob("*.py"), *(Path(own.__file__) for own in _SHARED)]
_SOURCES = hashlib.sha256(b"".join(sorted(map(Path.read_bytes, _FILES)))).hexdigest()[:12]


def kernel(function: Callable[..., object]) -> Any:
    """Numba's cache watches only the function's own file, so its name holds a hash of the rest."""
    function.__qualname__ += f"_{_SOURCES}"
    return cached_njit(**OPTIONS)(function)


def specialised_kernel(*variant: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A kernel that is built in a closure, with a disk cache of its own.

    Variants that shared a name could get each other's code from two processes compiling at once.

    It cannot allocate: reference counts are atomic, and would stall the loads in flight.
    """

    def build(function: Callable[..., None]) -> Callable[..., None]:
        function.__qualname__ = "_".join(map(str, [function.__name__, *variant, _SOURCES]))
        return cached_njit(_nrt=False, **OPTIONS)(function)

    return build


def _instruction(takes: Type, gives: Type, emit: _Emit) -> Callable[[Value], Value]:
    """A function of one scalar for kernels, whose LLVM code is `emit(builder, value)`."""
    return intrinsic(lambda _, value: (gives(takes), lambda c, b, s, args: emit(b, *args)))


def _llvm_function(name: str) -> Callable[[Value], Value]:
    """Numba's own `sqrt` and `floor` are library calls, which keep a loop from vectorising."""
    return _instruction(
        float32, float32, lambda b, x: b.call(b.module.declare_intrinsic(name, [_FLOAT]), [x])
    )


_sqrt, _floor = _llvm_function("llvm.sqrt"), _llvm_function("llvm.floor")
_bits = _instruction(float32, uint32, lambda b, x: b.bitcast(x, ir.IntType(32)))
_from_bits = _instruction(uint32, float32, lambda b, x: b.bitcast(x, _FLOAT))
_widen_float16 = _instruction(uint16, float32, lambda b, x: b.fpext(b.bitcast(x, _HALF), _FLOAT))
_narrow_float16 = _instruction(
    float32, uint16, lambda b, x: b.bitcast(b.fptrunc(x, _HALF), ir.IntType(16))
)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emit a hint to load a line into the second cache. Any address is safe.

    The first cache can wait for far fewer lines at once, which on Zen 4 nearly halves the rate.
    """
    int32, pointer = ir.IntType(32), cgutils.voidptr_t
    prototype = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    for_reading, second, data_cache = int32(0), int32(2), int32(1)
    builder.call(function, [builder.bitcast(address, pointer), for_reading, second, data_cache])


_prefetch = _instruction(intp, void, lambda b, x: prefetch(b, b.inttoptr(x, cgutils.voidptr_t)))


@inlined
def prefetch_bytes(address: int, count: int) -> None:
    for line in range(0, count, CACHE_LINE):
        _prefetch(address + line)


@inlined
def address_of(array: np.ndarray) -> int:
    return intp(array.ctypes.data)


@intrinsic
def vector_at(_: Any, address: Any, size: Any, dtype: Any) -> Any:
    """An array on that memory. Numba's `carray` does not compile without reference counts."""
    kind = Array(dtype.instance_type, 1, "C")

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        array, element = context.make_array(kind)(context, builder), kind.dtype
        itemsize = context.get_constant(intp, element.bitwidth // 8)
        data = builder.inttoptr(args[0], context.get_data_type(element).as_pointer())
        layout = {"shape": [args[1]], "strides": [itemsize], "itemsize": itemsize}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()  # noqa: SLF001  # as in Numba's guide to extensions

    return kind(intp, intp, dtype), emit


def rows_ahead(distance: int, fixed_width: int) -> int:
    """The rows in about `distance` bytes."""
    return max(2, distance // max(2 * CACHE_LINE, 4 * (fixed_width or 128)))


@inlined
def _load_bfloat16(bits: np.uint16) -> np.float32:
    return _from_bits(np.uint32(np.uint32(bits) << 16))


@inlined
def _store_bfloat16(value: np.float32) -> np.uint16:
    bits = _bits(value)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.uint16(nearest_even if value == value else 0x7FC0)


CODECS = {
    "float32": (inlined(lambda x: x),) * 2,
    "float16": (inlined(lambda x: _widen_float16(x)), inlined(lambda x: _narrow_float16(x))),
    "bfloat16": (_load_bfloat16, _store_bfloat16),
}
"""How to load a stored weight as float32, and how to store it."""

_SCALAR_FORMS: dict[Callable[..., object], Callable[..., object]] = {
    optimizers.sqrt: lambda x: _sqrt(x),
    optimizers.where: lambda condition, x, y: x if condition else y,
    rounding.as_uint32: lambda x: np.uint32(x),
    rounding.as_float32: lambda x: np.float32(x),
    rounding.floor: lambda x: _floor(x),
    rounding.power_of_two_below: lambda x: _from_bits(np.uint32(_bits(x) & rounding.EXPONENT_BITS)),
}


def _register(function: Callable[..., object]) -> None:
    scalar_form = _SCALAR_FORMS.get(function, function)
    options = {"forceinline": True, **OPTIONS}
    overload(function, jit_options=options, strict=False)(lambda *args: scalar_form)


for _module in (optimizers, rounding):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__:
            _register(_function)
