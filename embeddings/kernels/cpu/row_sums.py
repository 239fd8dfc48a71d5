"""The inner loop of both kernels: a weighted sum of rows, kept in vector registers.

LLVM will not hold a sum of run-time width in registers, so the loop is written in its IR, for
fixed numbers of columns.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tpurec.embeddings.kernels.cpu.scalars import inlined, prefetch

_CACHE_LINE = 64


def _widen(builder: Any, stored: Any, dtype: str) -> Any:
    def vector(element: Any) -> Any:
        return ir.VectorType(element, stored.type.count)

    floats, words = vector(ir.FloatType()), vector(ir.IntType(32))
    if dtype == "float16":
        return builder.fpext(builder.bitcast(stored, vector(ir.HalfType())), floats)
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    return stored


def _column_sums(dtype: str, lanes: int, lookahead: int) -> Any:
    """`out[column:][:lanes] = sum(gains[i] * matrix[rows[i], column:][:lanes] for i in run)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, matrix, rows, gains = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:4], args[:4], strict=True)
        )
        start, stop, column = args[4:]
        index, floats = start.type, ir.VectorType(ir.FloatType(), lanes)
        element = context.get_data_type(signature.args[1].dtype)
        itemsize, width = context.get_abi_sizeof(element), builder.extract_value(matrix.shape, 1)

        def address(entry: Any) -> Any:
            row = builder.sext(builder.load(builder.gep(rows.data, [entry])), index)
            return builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])

        total = cgutils.alloca_once(builder, floats)
        builder.store(floats(None), total)
        has_gains = builder.icmp_signed(">", gains.nitems, index(0))
        one = cgutils.alloca_once_value(builder, ir.FloatType()(1))
        with cgutils.for_range(builder, stop, start) as loop:
            ahead = builder.add(loop.index, index(lookahead))
            ahead = builder.select(builder.icmp_signed("<", ahead, rows.nitems), ahead, loop.index)
            upcoming = address(ahead)
            for lane in range(0, lanes, _CACHE_LINE // itemsize):
                prefetch(builder, builder.gep(upcoming, [index(lane)]))
            pointer = builder.bitcast(
                address(loop.index), ir.VectorType(element, lanes).as_pointer()
            )
            values = _widen(builder, builder.load(pointer, align=itemsize), dtype)
            gain = builder.load(
                builder.select(has_gains, builder.gep(gains.data, [loop.index]), one)
            )
            first = builder.insert_element(floats(None), gain, index(0))
            spread = builder.shuffle_vector(
                first, first, ir.VectorType(ir.IntType(32), lanes)(None)
            )
            scaled = builder.fmul(values, spread, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), scaled, flags=["contract"]), total)
        target = builder.bitcast(builder.gep(out.data, [column]), floats.as_pointer())
        builder.store(builder.load(total), target, align=4)

    @intrinsic
    def column_sums(
        _: Any, out: Any, matrix: Any, rows: Any, gains: Any, start: Any, stop: Any, column: Any
    ) -> Any:
        return numba.void(out, matrix, rows, gains, numba.intp, numba.intp, numba.intp), emit

    return column_sums


def _row_summer(name: str, dtype: str, lookahead: int) -> Callable[..., None]:
    """`lookahead` is how many entries ahead rows are prefetched."""
    by_64, by_16, by_4, by_1 = (_column_sums(dtype, lanes, lookahead) for lanes in (64, 16, 4, 1))

    def sum_rows(
        out: np.ndarray,
        matrix: np.ndarray,
        rows: np.ndarray,
        gains: np.ndarray,
        start: int,
        stop: int,
    ) -> None:
        """Sum entries `start:stop` into `out`. Empty `gains` mean all ones."""
        column, width = 0, matrix.shape[1]
        while column + 64 <= width:
            by_64(out, matrix, rows, gains, start, stop, column)
            column += 64
        while column + 16 <= width:
            by_16(out, matrix, rows, gains, start, stop, column)
            column += 16
        while column + 4 <= width:
            by_4(out, matrix, rows, gains, start, stop, column)
            column += 4
        while column < width:
            by_1(out, matrix, rows, gains, start, stop, column)
            column += 1

    # Numba's disk cache pickles what a kernel closes over, and finds it stable only by name.
    sum_rows.__qualname__ = sum_rows.__name__ = name
    return inlined(sum_rows)


# Weights come from memory, and gradients mostly from the last cache.
sum_float32_rows = _row_summer("sum_float32_rows", "float32", lookahead=28)
sum_float16_rows = _row_summer("sum_float16_rows", "float16", lookahead=28)
sum_bfloat16_rows = _row_summer("sum_bfloat16_rows", "bfloat16", lookahead=28)
sum_gradients = _row_summer("sum_gradients", "float32", lookahead=8)

ROW_SUMMERS = {
    "float32": sum_float32_rows,
    "float16": sum_float16_rows,
    "bfloat16": sum_bfloat16_rows,
}
