"""Instructions for kernels that take many bytes at once, which Numba does not offer.

They check no bounds. Numba's cache of a kernel does not watch this file.
"""

from typing import Any

from llvmlite import ir
from numba import intp, uint8, uint64
from numba.extending import intrinsic

BLOCK = 64
"""The bytes that `equal_bits` compares."""


def _load(kind: ir.Type, context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
    """From a contiguous array of bytes and a place in it, the first two of `values`."""
    assert signature.args[0].is_c_contig
    first = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.load(
        builder.bitcast(builder.gep(first, values[1:2]), kind.as_pointer()), align=1
    )


@intrinsic
def word_at(_: object, data: Any, at: Any) -> Any:
    """The 8 bytes from `at` on. The first is the lowest, on x86 and on Arm."""
    return uint64(data, intp), lambda *call: _load(ir.IntType(64), *call)


@intrinsic
def equal_bits(_: object, data: Any, at: Any, byte: Any) -> Any:
    """Bit n says whether `data[at + n]` is `byte`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        block, lane = ir.VectorType(ir.IntType(8), BLOCK), ir.IntType(32)
        first = builder.insert_element(block(None), values[2], lane(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(lane, BLOCK)(None))
        loaded = _load(block, context, builder, signature, values)
        return builder.bitcast(builder.icmp_unsigned("==", loaded, repeated), ir.IntType(BLOCK))

    return uint64(data, intp, uint8), emit


@intrinsic
def count_ones(_: object, bits: Any) -> Any:
    return intp(uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def high_product(_: object, left: Any, right: Any) -> Any:
    """The upper 64 bits of the product."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in values))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return uint64(uint64, uint64), emit
