"""Numba kernels that XLA calls on its own buffers. They mirror the XLA reference."""

import ctypes
import functools
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tpurec.embeddings.kernels.cpu.grouping import scratch_size
from tpurec.embeddings.kernels.cpu.pooling import clear_empty_bags, pooling_kernel
from tpurec.embeddings.kernels.cpu.threads import run_in_parts, thread_scratch
from tpurec.embeddings.kernels.cpu.updating import update_kernel
from tpurec.embeddings.kernels.operands import Arrays, Entries, PieceSettings
from tpurec.planners.stacks import StackKind

_HUGE_PAGE_ELEMENTS = 2**20
_NO_GAINS = np.empty(0, np.float32)
_NO_MOMENT = np.empty((0, 0), np.float32)


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """On huge pages where Linux has them, since rows are read at random."""

    def call(_: Any, out: Any) -> None:
        array = np.asarray(out)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            first_page = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
            length = ctypes.c_size_t(array.nbytes)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first_page), length, mmap.MADV_HUGEPAGE)
        array.fill(0)

    if np.prod(shape) < _HUGE_PAGE_ELEMENTS:
        return jnp.zeros(shape, dtype)
    return buffer_callback(call, jax.ShapeDtypeStruct(shape, dtype))()


def pool(dtype: str, weight: jax.Array, entries: Entries, num_bags: int) -> jax.Array:
    kernel, devices = pooling_kernel(dtype), _mesh_size()
    width = weight.shape[1]

    def call(_: Any, out: Any, weight: Any, entries: Entries) -> None:
        sums, (rows, bags, gains) = np.asarray(out), _entry_views(entries)
        clear_empty_bags(sums, bags)
        work = functools.partial(kernel, sums, _frozen(weight), rows, bags, gains)
        run_in_parts(work, len(rows) * width, devices)

    result = jax.ShapeDtypeStruct((num_bags, width), np.float32)
    return buffer_callback(call, result)(weight, entries)


def update(
    kind: StackKind,
    arrays: Arrays,
    entries: Entries,
    gradients: jax.Array,
    pieces: PieceSettings,
    after: Any = None,
) -> Arrays:
    kernel, devices = update_kernel(kind.optimizer, kind.dtype), _mesh_size()
    slots = list(arrays)

    def call(_: Any, outs: list[Any], *inputs: Any) -> None:
        entries, gradients, pieces, _after = inputs[len(slots) :]
        views = {
            slot: np.asarray(out).reshape(out.shape[0], -1)
            for slot, out in zip(slots, outs, strict=True)
        }
        operands = (
            views["weight"],
            views.get("first", _NO_MOMENT),
            views.get("second", _NO_MOMENT),
            *_entry_views(entries),
            *map(_frozen, (gradients, *pieces)),
        )
        count = entries.rows.shape[0]

        def work(part: int, parts: int) -> None:
            kernel(*operands, thread_scratch(scratch_size(count)), part, parts)

        run_in_parts(work, count * (kind.width + 16), devices)

    state = list(arrays.values())
    in_place = buffer_callback(call, state, input_output_aliases={i: i for i in range(len(state))})
    return dict(zip(slots, in_place(*state, entries, gradients, pieces, after), strict=True))


def _mesh_size() -> int:
    return jax.sharding.get_abstract_mesh().size


def _frozen(buffer: Any) -> np.ndarray:
    """Numba compiles anew for each mix of writable and read-only arguments."""
    view = np.asarray(buffer).view()
    view.flags.writeable = False
    return view


def _entry_views(entries: Entries) -> list[np.ndarray]:
    gains = _NO_GAINS if entries.gains is None else entries.gains
    return [_frozen(entries.rows), _frozen(entries.bags), _frozen(gains)]
