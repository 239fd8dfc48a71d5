"""Numba kernels that XLA calls on its own buffers.

The operands of `kernels.xla` come in, and the same results go out.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tpurec.embeddings.kernels.cpu.grouping import cut_rows, group_by_row, scratch_size
from tpurec.embeddings.kernels.cpu.pooling import (
    add_rows,
    clear_empty_bags,
    pooling_kernel,
    weight_gradient_kernel,
)
from tpurec.embeddings.kernels.cpu.threads import (
    ThreadTeam,
    count_parts,
    run_in_parts,
    run_with_scratch,
    share_of_cores,
)
from tpurec.embeddings.kernels.cpu.updating import WHOLE_ROWS, update_kernel
from tpurec.embeddings.kernels.operands import Arrays, Buffer, Entries, PieceSettings, aligned_array
from tpurec.embeddings.optimizers import FORMULAS
from tpurec.planners.sizing.stacks import StackKind
from tpurec.planners.spec.tables import Slot

LARGE_ELEMENTS = 2**20

ROW_COST = 64
"""Reaching a row takes about as long as working on so many elements."""

_TURNS = 4
"""Sources take turns, table by table at best, so that each finds the other's rows in the cache."""

SLOTS: tuple[Slot, ...] = ("weight", "momentum1", "momentum2")
NO_WEIGHTS = np.frombuffer(b"", np.float32)


def memory_of(array: jax.Array) -> np.ndarray:
    """A view of an array on one device. Unlike NumPy's own, it lets programs consume the array."""
    address, is_read_only = array.block_until_ready().unsafe_buffer_pointer(), False
    layout = {"shape": array.shape, "typestr": array.dtype.str, "data": (address, is_read_only)}
    return np.asarray(SimpleNamespace(owner=array, __array_interface__=layout | {"version": 3}))


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """On huge pages where Linux has them, since rows are read at random."""

    def call(_: object, out: object) -> None:
        array = np.asarray(out)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            first_page = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
            length = ctypes.c_size_t(array.nbytes)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first_page), length, mmap.MADV_HUGEPAGE)
        array.fill(0)

    if np.prod(shape) < LARGE_ELEMENTS:
        return jnp.zeros(shape, dtype)
    return buffer_callback(call, jax.ShapeDtypeStruct(shape, dtype))()


def pool(dtype: str, weight: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
    team = share_of_cores(_mesh_size())

    def call(_: object, out: object, weight: object, entries: Entries) -> None:
        _pool_into([np.asarray(out)], dtype, np.asarray(weight), [entries], team)

    result = jax.ShapeDtypeStruct((num_bags, weight.shape[1]), np.float32)
    return buffer_callback(call, result)(weight, entries)


def pool_by_source(dtype: str, weight: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
    """Sums [source, bag, column] of entries [source, position].

    An all-to-all on CPU takes and gives a buffer for each peer. This and `add_up` do so too, so
    XLA need not cut or join them.
    """
    team = share_of_cores(_mesh_size())

    def call(_: object, outs: list[object], weight: object, entries: Entries) -> None:
        fields = (repeat(None) if field is None else np.asarray(field) for field in entries)
        sums = [np.asarray(out)[0] for out in outs]
        _pool_into(sums, dtype, np.asarray(weight), list(map(Entries, *fields)), team)

    block = jax.ShapeDtypeStruct((1, num_bags, weight.shape[1]), np.float32)
    return jnp.concatenate(buffer_callback(call, [block] * len(entries.rows))(weight, entries))


def add_up(sums: jax.Array, targets: Buffer, num_bags: int) -> jax.Array:
    """`segment_sum` of sums [owner, place, column], by their `targets` [owner, place]."""

    def call(_: object, out: object, targets: object, blocks: list[object]) -> None:
        pooled, is_filled = np.asarray(out), np.zeros(num_bags, bool)
        for own, block in zip(frozen(targets), blocks, strict=True):
            add_rows(pooled, is_filled, own, frozen(block)[0])
        pooled[~is_filled] = 0

    result = jax.ShapeDtypeStruct((num_bags, sums.shape[2]), np.float32)
    return buffer_callback(call, result)(targets, [sums[n : n + 1] for n in range(len(sums))])


def weight_gradients(
    dtype: str, weight: jax.Array, entries: Entries, gradients: jax.Array
) -> jax.Array:
    team, count = share_of_cores(_mesh_size()), len(entries.rows)
    parts = count_parts(count * (weight.shape[1] + ROW_COST), team)

    def call(_: object, out: object, *operands: object) -> None:
        kernel, views = weight_gradient_kernel(dtype), (np.asarray(out), *map(frozen, operands))
        bounds = [count * part // parts for part in range(parts + 1)]
        run_in_parts(lambda part: kernel(*views, *bounds[part : part + 2]), parts, team)

    result = jax.ShapeDtypeStruct((count,), np.float32)
    return buffer_callback(call, result)(weight, entries.rows, entries.bags, gradients)


def update(
    kind: StackKind,
    arrays: Arrays,
    entries: Entries,
    gradients: jax.Array,
    pieces: PieceSettings,
    after: object = None,
    sum_column_shards: Callable[[jax.Array], jax.Array] | None = None,
) -> Arrays:
    """A kernel cannot make a collective, so with `sum_column_shards` it runs before and after."""
    slots, team = list(arrays), share_of_cores(_mesh_size())
    state, operands, sums = list(arrays.values()), (entries, gradients, pieces), None

    def run(state: Sequence[object], operands: Any, sums: object, only_sums: bool) -> None:
        views = dict(zip(slots, map(np.asarray, state), strict=True))
        (entries, gradients, pieces), own = operands, None if sums is None else np.asarray(sums)
        _update_in_place(kind, views, entries, gradients, pieces, team, own, only_sums)

    def sum_terms(_: object, out: object, state: list[object], operands: object) -> None:
        np.asarray(out).fill(0)
        run(state, operands, out, only_sums=True)

    def step(_: object, outs: list[object], *inputs: object) -> None:
        operands, sums, _after = inputs[len(slots) :]
        run(outs, operands, sums, only_sums=False)

    if sum_column_shards:
        shape = len(entries.rows), FORMULAS[kind.optimizer].num_terms
        own = buffer_callback(sum_terms, jax.ShapeDtypeStruct(shape, np.float32))(state, operands)
        sums = sum_column_shards(own)
    in_place = buffer_callback(step, state, input_output_aliases={i: i for i in range(len(state))})
    return dict(zip(slots, in_place(*state, operands, sums, after), strict=True))


def _pool_into(
    outs: Sequence[np.ndarray],
    dtype: str,
    weight: np.ndarray,
    by_source: Sequence[Entries],
    team: ThreadTeam,
) -> None:
    kernel, sources = pooling_kernel(dtype, fixed_width(weight.shape)), []
    for out, entries in zip(outs, by_source, strict=True):
        rows, bags, weights = _entry_views(entries)
        clear_empty_bags(out, bags)
        sources.append(functools.partial(kernel, out, frozen(weight), rows, bags, weights))
    size = by_source[0].rows.shape[0] + len(outs[0])  # the same for all sources
    parts = count_parts(size * (weight.shape[1] + ROW_COST), team)
    parts *= _TURNS if len(sources) > 1 else 1

    def work(part: int) -> None:
        for source in sources:
            source(parts, part)

    run_in_parts(work, parts, team)


def _update_in_place(
    kind: StackKind,
    arrays: Mapping[Slot, np.ndarray],
    entries: Entries,
    gradients: Buffer,
    pieces: PieceSettings,
    team: ThreadTeam,
    sums: np.ndarray | None,
    only_sums: bool,
) -> None:
    """`sums` [entry, term] are `update_kernel`'s `split_rows`, but for each entry."""
    weight, (rows, bags, weights) = arrays["weight"], _entry_views(entries)
    starts, gradients = frozen(pieces.starts), frozen(gradients)
    addresses = np.array([[arrays[s].ctypes.data if s in arrays else 0 for s in SLOTS]])
    kernel = update_kernel(kind.optimizer, kind.dtype, fixed_width(weight.shape))
    step = functools.partial(kernel, addresses, frozen(pieces.settings), gradients, 4 * kind.width)
    parts = count_parts(len(rows) * (kind.width + ROW_COST), team)
    bounds = cut_rows(rows, starts, len(weight), parts)

    # The sort's payload: with `sums`, each entry's number.
    payload = (
        (bags, weights)
        if sums is None
        else (frozen(np.arange(len(rows), dtype=np.int32)), NO_WEIGHTS)
    )

    def work(part: int, scratch: np.ndarray) -> None:
        # Backwards, since the rows that were looked up last are still in the cache.
        first, stop = bounds[-part - 2], bounds[-part - 1]
        segments, groups = group_by_row(rows, *payload, starts, first, stop, scratch)
        summed = aligned_array((1, kind.width), np.float32)
        if sums is None:
            return step(segments, groups, summed, WHOLE_ROWS)
        touched, runs, order, no_weights = groups
        groups = (
            touched,
            runs,
            bags.take(order),
            weights.take(order) if len(weights) else no_weights,
        )
        row_sums, terms = np.zeros((len(touched), 4), np.float32), slice(sums.shape[1])
        if not only_sums:
            row_sums[:, terms] = sums.take(order.take(runs[:-1]), 0)
        step(segments, groups, summed, (row_sums, only_sums))
        if only_sums:
            sums[order] = row_sums[:, terms].repeat(np.diff(runs), 0)

    run_with_scratch(work, parts, team, scratch_size(len(rows)))


def fixed_width(shape: tuple[int, ...]) -> int:
    """A kernel for one width is faster, but takes seconds to compile. 0 stands for any."""
    return shape[1] if shape[0] * shape[1] >= LARGE_ELEMENTS else 0


def _mesh_size() -> int:
    return jax.sharding.get_abstract_mesh().size


def frozen(buffer: object) -> np.ndarray:
    """Numba compiles anew for each mix of writable and read-only arguments."""
    view = np.asarray(buffer).view()
    view.flags.writeable = False
    return view


def _entry_views(entries: Entries) -> list[np.ndarray]:
    weights = NO_WEIGHTS if entries.per_sample_weights is None else entries.per_sample_weights
    return [frozen(entries.rows), frozen(entries.bags), frozen(weights)]
