"""Pallas kernels that gather packed rows, and that gather and pool them."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpurec.embeddings.kernels.operands import PADDING, Buffer, Entries
from tpurec.embeddings.kernels.pallas.lines import COUNT, IN_HBM, Copy, Lines, Ref, start, wait
from tpurec.planners.spec.buffers import LANES, round_up

_BAG, _ENDS_BAG = 3, 4


def gather_rows(lines: Lines, table: jax.Array, rows: Buffer) -> jax.Array:
    """The words of `rows`, with zeros for padding."""

    def gather(fields: Ref, fetched: Ref, out: Ref) -> None:
        @pl.loop(0, lines.block)
        def _(row: jax.Array) -> None:
            whole = jnp.concatenate(lines.extract(fields, fetched, row), axis=1)
            out[pl.ds(row, 1)] = jnp.where(fields[COUNT, row] > 0, whole, 0)

    shape = (round_up(len(rows), lines.block), lines.per_row * LANES)
    out = jax.ShapeDtypeStruct(shape, table.dtype), lines.rows_spec()
    return lines.call(gather, table, lines.locate(rows), [], out)[: len(rows), : lines.words]


def pool_rows(lines: Lines, table: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
    """The sums of float32 rows by bag. No row that is gathered goes back to HBM."""

    def pool(fields: Ref, fetched: Ref, _: Ref, weights: Ref, out: Ref, *scratch: Ref) -> None:
        running, finished, departures = scratch

        @pl.when(pl.program_id(0) == 0)
        def _clear() -> None:
            running[...] = jnp.zeros_like(running)

        @pl.loop(0, lines.block)
        def _add(row: jax.Array) -> None:
            for k, part in enumerate(lines.extract(fields, fetched, row)):
                scaled = jnp.where(fields[COUNT, row] > 0, part * weights[0, row], 0)
                finished[k, pl.ds(row, 1)] = total = running[k] + scaled
                running[k] = jnp.where(fields[_ENDS_BAG, row] > 0, 0, total)

        def store(row: jax.Array, k: int) -> Copy:
            k = min(k, lines.per_row - 1)
            target = out.at[pl.ds(fields[_BAG, row] * lines.per_row + k, 1)]
            return pltpu.make_async_copy(finished.at[k, pl.ds(row, 1)], target, departures)

        for act in (start, wait):
            lines.each_line(
                lambda row: fields[_ENDS_BAG, row] * lines.per_row,
                lambda row, k, act=act: act(store(row, k)),  # type: ignore[misc]
            )

    bags = entries.bags
    ends_bag = (bags != PADDING) & (bags != jnp.append(bags[1:], PADDING))
    weights = (
        jnp.ones(len(bags)) if entries.per_sample_weights is None else entries.per_sample_weights
    )
    weights_spec = pl.BlockSpec(
        (None, 1, lines.block), lambda n: (n, 0, 0), memory_space=pltpu.SMEM
    )
    empty = jnp.zeros((num_bags * lines.per_row, LANES))
    sums = lines.call(
        pool,
        table,
        [*lines.locate(entries.rows), bags, ends_bag.astype(jnp.int32)],
        [(empty, IN_HBM), (lines.in_blocks(weights)[:, None], weights_spec)],
        (jax.ShapeDtypeStruct(empty.shape, empty.dtype), IN_HBM),
        scratch=[
            pltpu.VMEM((lines.per_row, 1, LANES), jnp.float32),
            pltpu.VMEM((lines.per_row, lines.block, LANES), jnp.float32),
            pltpu.SemaphoreType.DMA(()),
        ],
        overwrites=1,
    )
    return sums.reshape(num_bags, -1)[:, : lines.words]
