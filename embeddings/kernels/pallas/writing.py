"""The Pallas kernel that updates packed rows in place."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpurec.embeddings.kernels.pallas.lines import (
    COUNT,
    FIRST,
    IN_HBM,
    OFFSET,
    Copy,
    Lines,
    Ref,
    lanes,
    start,
    wait,
)
from tpurec.planners.spec.buffers import LANES

_TAKES_OVER, _HANDS_ON = 3, 4


def update_rows(lines: Lines, table: jax.Array, rows: jax.Array, words: jax.Array) -> jax.Array:
    """Replace `rows`, which are distinct and ascending, and leave their neighbours as they are.

    Where two of them share a line, the first hands it on unwritten. So each line is written once,
    by the last row in it, and no read that is still needed can race with a write.
    """

    def update(fields: Ref, fetched: Ref, new: Ref, out: Ref, held: Ref, departures: Ref) -> None:
        @pl.loop(0, lines.block)
        def _merge(row: jax.Array) -> None:
            whole, offset = new[pl.ds(row, 1)], fields[OFFSET, row]
            parts = [whole[:, k * LANES : (k + 1) * LANES] for k in range(lines.per_row)]
            if lines.is_aligned:
                for k, part in enumerate(parts):
                    fetched[k, pl.ds(row, 1)] = part
                return
            parts = [pltpu.roll(part, offset, 1) for part in parts]
            for k in range(lines.span):
                line = fetched[k, pl.ds(row, 1)]
                if k == 0:
                    line = jnp.where(fields[_TAKES_OVER, row] > 0, held[...], line)
                own = jnp.where(
                    lanes() < offset, parts[max(k - 1, 0)], parts[min(k, len(parts) - 1)]
                )
                column = k * LANES + lanes() - offset
                line = jnp.where((column >= 0) & (column < lines.words), own, line)
                fetched[k, pl.ds(row, 1)] = line
                held[...] = jnp.where(k < fields[COUNT, row], line, held[...])

        def store(row: jax.Array, k: int) -> Copy:
            target = out.at[pl.ds(fields[FIRST, row] + k, 1)]
            return pltpu.make_async_copy(fetched.at[k, pl.ds(row, 1)], target, departures)

        for act in (start, wait):
            lines.each_line(
                lambda row: fields[COUNT, row] - fields[_HANDS_ON, row],
                lambda row, k, act=act: act(store(row, k)),  # type: ignore[misc]
            )

    first, offset, count = lines.locate(rows)
    shared = ((count[1:] > 0) & (first[1:] == (first + count - 1)[:-1])).astype(jnp.int32)
    padded = jnp.pad(words, ((0, -len(rows) % lines.block), (0, -lines.words % LANES)))
    return lines.call(
        update,
        table,
        [first, offset, count, jnp.pad(shared, (1, 0)), jnp.pad(shared, (0, 1))],
        [(padded, lines.rows_spec())],
        (jax.ShapeDtypeStruct(table.shape, table.dtype), IN_HBM),
        scratch=[pltpu.VMEM((1, LANES), table.dtype), pltpu.SemaphoreType.DMA(())],
        overwrites=0,
        reads_table=not lines.is_aligned,
    )
