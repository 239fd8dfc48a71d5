"""Numba kernels that XLA calls on its own buffers.

The operands of `kernels.xla` come in, and the same results go out.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tpurec.embeddings.kernels.cpu.grouping import (
    Groups,
    cut_rows,
    group_by_row,
    group_untouched,
    scratch_size,
)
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
    run_on_ranges,
    run_with_scratch,
    share_of_cores,
)
from tpurec.embeddings.kernels.cpu.updating import (
    NO_SUMS,
    OWN_SUMS,
    READ_SUMS,
    WRITE_SUMS,
    update_kernel,
)
from tpurec.embeddings.kernels.operands import Arrays, Buffer, Entries, PieceSettings, aligned_array
from tpurec.embeddings.optimizers import FORMULAS, Settings
from tpurec.planners.sizing.stacks import StackKind
from tpurec.planners.spec.tables import Slot

LARGE_ELEMENTS = 2**20

ROW_COST = 64
"""Reaching a row takes about as long as working on so many elements."""

_ROWS_AT_ONCE = 2**16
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
    elements = count * (weight.shape[1] + ROW_COST)

    def call(_: object, out: object, *operands: object) -> None:
        kernel, views = weight_gradient_kernel(dtype), (np.asarray(out), *map(frozen, operands))
        run_on_ranges(functools.partial(kernel, *views), count, elements, team)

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
    team, operands = share_of_cores(_mesh_size()), (entries, gradients, pieces)
    if sum_column_shards is None:
        return _in_place(functools.partial(_step, kind, team), arrays, operands, after)

    def sum_terms(_: object, out: object, arrays: Any, operands: Any) -> None:
        np.asarray(out).fill(0)
        entries, gradients, pieces = operands
        _step(kind, team, arrays, entries, gradients, pieces, out, WRITE_SUMS)

    shape = len(entries.rows), FORMULAS[kind.optimizer].num_terms
    own = buffer_callback(sum_terms, jax.ShapeDtypeStruct(shape, np.float32))(arrays, operands)
    step = functools.partial(_step, kind, team, mode=READ_SUMS)
    return _in_place(step, arrays, (*operands, sum_column_shards(own)), after)


def update_untouched(
    kind: StackKind, arrays: Arrays, touched: Buffer, pieces: PieceSettings
) -> Arrays:
    """XLA would pass over the rows on one core."""
    step = functools.partial(_step_untouched, kind, share_of_cores(_mesh_size()))
    return _in_place(step, arrays, (touched, pieces))


def _in_place(
    step: Callable[..., None], arrays: Arrays, operands: tuple[object, ...], after: object = None
) -> Arrays:
    slots, state = list(arrays), list(arrays.values())

    def call(_: object, outs: list[object], *inputs: Any) -> None:
        step(dict(zip(slots, outs, strict=True)), *inputs[len(slots)])

    in_place = buffer_callback(call, state, input_output_aliases={i: i for i in range(len(state))})
    return dict(zip(slots, in_place(*state, operands, after), strict=True))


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


def _step(
    kind: StackKind,
    team: ThreadTeam,
    arrays: Arrays,
    entries: Entries,
    gradients: Buffer,
    pieces: PieceSettings,
    sums: object = None,
    mode: int = OWN_SUMS,
) -> None:
    """`sums` [entry, term] are `update_kernel`'s `row_sums`, for each entry of a row."""
    (rows, bags, weights), starts = _entry_views(entries), frozen(pieces.starts)
    step = _bound_kernel(kind, arrays, pieces.settings, gradients)
    parts = count_parts(len(rows) * (kind.width + ROW_COST), team)
    bounds = cut_rows(rows, starts, arrays["weight"].shape[0], parts)
    payload = [bags, weights]
    if mode != OWN_SUMS:
        payload = [frozen(np.arange(len(rows), dtype=np.int32)), NO_WEIGHTS]

    def work(part: int, scratch: np.ndarray) -> None:
        # Backwards, since the rows that were looked up last are still in the cache.
        first, stop = bounds[-part - 2], bounds[-part - 1]
        segments, groups = group_by_row(rows, *payload, starts, first, stop, scratch)
        if mode == OWN_SUMS:
            return step(segments, groups)
        (touched, runs, order, no_weights), by_entry = groups, np.asarray(sums)
        own = bags.take(order), weights.take(order) if len(weights) else no_weights
        by_row, terms = np.zeros((len(touched), 4), np.float32), slice(by_entry.shape[1])
        if mode == READ_SUMS:
            by_row[:, terms] = by_entry.take(order.take(runs[:-1]), 0)
        step(segments, (touched, runs, *own), mode, by_row)
        if mode == WRITE_SUMS:
            by_entry[order] = by_row[:, terms].repeat(np.diff(runs), 0)

    run_with_scratch(work, parts, team, scratch_size(len(rows)))


def _step_untouched(
    kind: StackKind, team: ThreadTeam, arrays: Arrays, touched: Buffer, pieces: PieceSettings
) -> None:
    num_rows, given = arrays["weight"].shape[0], Settings(*np.asarray(pieces.settings).T)
    settings = np.stack(given._replace(active=given.every_row), axis=1)
    step = _bound_kernel(kind, arrays, settings, np.zeros((1, kind.width), np.float32))
    is_touched = np.zeros(num_rows + 1, bool)  # the last stands for padding
    is_touched[np.minimum(touched, num_rows)] = True
    parts = max(count_parts(num_rows * kind.width, team), -(-num_rows // _ROWS_AT_ONCE))

    def work(part: int, scratch: np.ndarray) -> None:
        first, stop = num_rows * part // parts, num_rows * (part + 1) // parts
        step(*group_untouched(is_touched, frozen(pieces.starts), first, stop, scratch))

    run_with_scratch(work, parts, team, scratch_size(-(-num_rows // parts)))


def _bound_kernel(
    kind: StackKind, arrays: Arrays, settings: Buffer, gradients: Buffer
) -> Callable[..., None]:
    """`update_kernel` for one device, with a scratch row of its own at each call."""
    addresses = np.array([[np.asarray(arrays[s]).ctypes.data if s in arrays else 0 for s in SLOTS]])
    kernel = update_kernel(kind.optimizer, kind.dtype, fixed_width(arrays["weight"].shape))
    operands = addresses, frozen(settings), frozen(gradients), 4 * kind.width

    def step(
        segments: np.ndarray, groups: Groups, mode: int = OWN_SUMS, sums: np.ndarray = NO_SUMS
    ) -> None:
        kernel(*operands, segments, groups, aligned_array((1, kind.width), np.float32), mode, sums)

    return step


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
