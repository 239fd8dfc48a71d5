"""The inner loop of both kernels: a weighted sum of rows, kept in vector registers.

LLVM will not hold a sum of run-time width in registers, so the loop is written in its IR, for
fixed numbers of columns.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from tpurec.embeddings.kernels.cpu.scalars import CACHE_LINE, prefetch

_Values = list[ir.Value]

_LANES_FOR_ANY_WIDTH = (64, 16, 4, 1)
_MOST_LANES = 128


@intrinsic(prefer_literal=True)
def sum_rows(_: Any, target: Any, source: Any, run: Any, dtype: Any, width: Any, ahead: Any) -> Any:
    """Store the sum of `weights[i]` times row `rows[i]`, for i in `range(*run)`, as float32.

    Args:
        target: the sum's address, and its number of columns.
        source: `(address, stride, rows, weights)`. Row r is `r * stride` bytes past the address.
            No weights mean all ones.
        dtype: of the rows. This and the rest are constants.
        width: the number of columns, or 0 for any.
        ahead: by how many entries rows are prefetched, or 0 if they are in the cache.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, _: object, args: _Values) -> None:
        (out, columns), given, bounds = (cgutils.unpack_tuple(builder, value) for value in args[:3])
        given[2:] = (context.make_array(source[n])(context, builder, given[n]) for n in (2, 3))
        index, fixed = columns.type, width.literal_value
        columns = index(fixed) if fixed else columns
        loop = _Loop(builder, given, bounds, dtype.literal_value, ahead.literal_value)
        done, out_row = index(0), builder.inttoptr(out, ir.FloatType().as_pointer())
        whole = (min(fixed, _MOST_LANES), fixed % _MOST_LANES)
        for lanes in dict.fromkeys(filter(None, whole)) if fixed else _LANES_FOR_ANY_WIDTH:
            end = builder.sub(columns, builder.urem(builder.sub(columns, done), index(lanes)))
            with cgutils.for_range_slice(builder, done, end, index(lanes)) as (column, _):
                total = loop.emit(column, lanes)
                pointer = builder.bitcast(builder.gep(out_row, [column]), total.type.as_pointer())
                builder.store(total, pointer, align=4)
            done = end

    if isinstance(dtype, numba.types.Literal):
        return numba.void(target, source, run, dtype, width, ahead), emit
    return None


class _Loop:
    """The loop over a run's entries, which `emit` writes for some columns."""

    def __init__(
        self, builder: ir.IRBuilder, source: _Values, run: _Values, dtype: str, ahead: int
    ) -> None:
        self._builder, self._source, self._run = builder, source, run
        self._dtype, self._ahead = dtype, ahead
        self._element = ir.FloatType() if dtype == "float32" else ir.IntType(16)

    def emit(self, column: ir.Value, lanes: int) -> ir.Value:
        """The sum of so many columns, as a vector."""
        builder, weights = self._builder, self._source[3]
        total = cgutils.alloca_once_value(builder, ir.VectorType(ir.FloatType(), lanes)(None))
        has_weights = builder.icmp_signed(">", weights.nitems, weights.nitems.type(0))
        # Two loops, since 128 columns fill all of AVX2's registers and leave none for a weight.
        with builder.if_else(has_weights) as branches:
            for branch, is_weighted in zip(branches, (True, False), strict=True):
                with branch:
                    self._add_rows(total, column, lanes, is_weighted)
        return builder.load(total)

    def _add_rows(self, total: ir.Value, column: ir.Value, lanes: int, is_weighted: bool) -> None:
        builder, (*_, rows, weights), (start, stop) = self._builder, self._source, self._run
        index, floats = start.type, ir.VectorType(ir.FloatType(), lanes)
        itemsize = 4 if self._dtype == "float32" else 2
        with cgutils.for_range(builder, stop, start) as loop:
            if self._ahead:
                ahead = builder.add(loop.index, index(self._ahead))
                is_inside = builder.icmp_signed("<", ahead, rows.nitems)
                upcoming = self._address(builder.select(is_inside, ahead, loop.index), column)
                for lane in range(0, lanes, CACHE_LINE // itemsize):
                    prefetch(builder, builder.gep(upcoming, [index(lane)]))
            pointer = builder.bitcast(
                self._address(loop.index, column), ir.VectorType(self._element, lanes).as_pointer()
            )
            values = self._widen(builder.load(pointer, align=itemsize))
            if is_weighted:
                weight = builder.load(builder.gep(weights.data, [loop.index]))
                first = builder.insert_element(floats(None), weight, index(0))
                everywhere = ir.VectorType(ir.IntType(32), lanes)(None)
                spread = builder.shuffle_vector(first, first, everywhere)
                values = builder.fmul(values, spread, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), values, flags=["contract"]), total)

    def _address(self, entry: ir.Value, column: ir.Value) -> ir.Value:
        builder, (address, stride, rows, _) = self._builder, self._source
        row = builder.sext(builder.load(builder.gep(rows.data, [entry])), entry.type)
        start = builder.add(address, builder.mul(row, stride))
        return builder.gep(builder.inttoptr(start, self._element.as_pointer()), [column])

    def _widen(self, stored: ir.Value) -> ir.Value:
        def vector(element: ir.Type) -> ir.Type:
            return ir.VectorType(element, stored.type.count)

        builder, floats, words = self._builder, vector(ir.FloatType()), vector(ir.IntType(32))
        if self._dtype == "float16":
            return builder.fpext(builder.bitcast(stored, vector(ir.HalfType())), floats)
        if self._dtype == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
        return stored
