"""Packed rows, and the pipeline that brings them from HBM, which all three kernels share.

A packed table is its rows end to end, cut into lines of 128 words. So no width is padded, and a
row starts anywhere in a line and may run into the next. A DMA moves one line.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpurec.embeddings.kernels.operands import PADDING, Buffer
from tpurec.planners.spec.buffers import LANES

Ref: TypeAlias = Any
Copy: TypeAlias = Any
"""A kernel's view of memory, and a DMA between two. Pallas exports no type for either."""

FIRST, OFFSET, COUNT = range(3)
"""The first fields of a row: its first line, its first lane there, and its lines (0: padding)."""

_LINES_IN_FLIGHT = 256


@dataclass(frozen=True)
class Lines:
    """Rows of `words` words. `interpret` is Pallas's argument of that name."""

    words: int
    interpret: Any = False

    @property
    def is_aligned(self) -> bool:
        return self.words % LANES == 0

    @property
    def per_row(self) -> int:
        """The lines that a row fills once it is moved to lane 0."""
        return pl.cdiv(self.words, LANES)

    @property
    def span(self) -> int:
        """The most lines that a stored row reaches into."""
        return pl.cdiv(LANES - math.gcd(self.words, LANES) + self.words, LANES)

    @property
    def block(self) -> int:
        """Rows for each step of the grid."""
        return max(8, _LINES_IN_FLIGHT // self.span // 8 * 8)

    def locate(self, rows: Buffer) -> list[jax.Array]:
        # In two parts, since a row's first word may lie beyond int32.
        used = rows != PADDING
        group, within = jnp.divmod(jnp.where(used, rows, 0), LANES)
        line, offset = jnp.divmod(within * self.words, LANES)
        count = (offset + self.words + LANES - 1) // LANES
        return [group * self.words + line, offset, jnp.where(used, count, 0)]

    def in_blocks(self, values: Buffer) -> jax.Array:
        """`values` padded with zeros to whole blocks, as [block, row, ...]."""
        padding = [(0, -len(values) % self.block)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding).reshape(-1, self.block, *values.shape[1:])

    def call(
        self,
        kernel: Callable[..., None],
        table: jax.Array,
        fields: Sequence[Buffer],
        operands: Sequence[tuple[jax.Array, pl.BlockSpec]],
        out: tuple[jax.ShapeDtypeStruct, pl.BlockSpec],
        scratch: Sequence[Ref] = (),
        overwrites: int | None = None,
        reads_table: bool = True,
    ) -> jax.Array:
        """Run `kernel(fields, fetched, *operands, out, *scratch)` on each block of rows.

        `fetched[k, i]` is line k of row i. The next block's lines arrive while the kernel runs.
        `overwrites` is the input that the result replaces: 0 for the table, 1 for an operand.
        """
        by_block = jnp.stack([self.in_blocks(field) for field in fields], axis=1)
        steps = len(by_block)

        def pipelined(own: Ref, following: Ref, table: Ref, *rest: Ref) -> None:
            *rest, fetched, arrivals = rest  # type: ignore[assignment]
            step = pl.program_id(0)
            slot = step % 2

            def each_read(fields: Ref, slot: jax.Array, act: Callable[[Copy], None]) -> None:
                def read(row: jax.Array, k: int) -> Copy:
                    source = table.at[pl.ds(fields[FIRST, row] + k, 1)]
                    target = fetched.at[slot, k, pl.ds(row, 1)]
                    return pltpu.make_async_copy(source, target, arrivals.at[slot])

                self.each_line(lambda row: fields[COUNT, row], lambda row, k: act(read(row, k)))

            if reads_table:
                pl.when(step == 0)(lambda: each_read(own, slot, start))
                pl.when(step + 1 < steps)(lambda: each_read(following, 1 - slot, start))
                each_read(own, slot, wait)
            kernel(own, fetched.at[slot], *rest)

        def scalars(index: Callable[[jax.Array], jax.Array]) -> pl.BlockSpec:
            shape = (None, len(fields), self.block)
            return pl.BlockSpec(shape, lambda step: (index(step), 0, 0), memory_space=pltpu.SMEM)

        return pl.pallas_call(
            pipelined,
            out[0],
            grid=(steps,),
            in_specs=[
                scalars(lambda step: step),
                scalars(lambda step: jnp.minimum(step + 1, steps - 1)),
                IN_HBM,
                *(spec for _, spec in operands),
            ],
            out_specs=out[1],
            scratch_shapes=[
                *scratch,
                pltpu.VMEM((2, self.span, self.block, LANES), table.dtype),
                pltpu.SemaphoreType.DMA((2,)),
            ],
            input_output_aliases={} if overwrites is None else {2 + overwrites: 0},
            compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
            interpret=self.interpret,
            name=f"tpurec_{kernel.__name__}",
        )(by_block, by_block, table, *(operand for operand, _ in operands))

    def each_line(
        self, count: Callable[[jax.Array], jax.Array], act: Callable[[jax.Array, int], None]
    ) -> None:
        """Call `act(row, k)` for the first `count(row)` lines of each row of the block."""

        @pl.loop(0, self.block)
        def _(row: jax.Array) -> None:
            for k in range(self.span):
                pl.when(k < count(row))(functools.partial(act, row, k))

    def rows_spec(self) -> pl.BlockSpec:
        """For a matrix with a row of whole lines for each row of the block."""
        return pl.BlockSpec((self.block, self.per_row * LANES), lambda step: (step, 0))

    def extract(self, fields: Ref, fetched: Ref, row: jax.Array) -> list[jax.Array]:
        """A fetched row, moved to lane 0. The lanes past its end hold anything."""
        parts = [fetched[k, pl.ds(row, 1)] for k in range(self.span)]
        if self.is_aligned:
            return parts
        offset = fields[OFFSET, row]
        parts = [pltpu.roll(part, (LANES - offset) % LANES, 1) for part in parts]
        return [
            jnp.where(lanes() < LANES - offset, parts[k], parts[min(k + 1, self.span - 1)])
            for k in range(self.per_row)
        ]


IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def lanes() -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, (1, LANES), 1)


def start(copy: Copy) -> None:
    copy.start()


def wait(copy: Copy) -> None:
    copy.wait()
