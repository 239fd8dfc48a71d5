"""How a device keeps one array of a stack, and gets at its rows."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from jax.sharding import Mesh

from tpurec.embeddings.mesh import platform
from tpurec.embeddings.storage.host import HostStorage
from tpurec.embeddings.storage.packed import PackedStorage
from tpurec.embeddings.storage.plain import NativeStorage, Storage
from tpurec.planners.buffers import LANES, round_up
from tpurec.planners.stacks import Stack
from tpurec.planners.tables import Slot

__all__ = ["NativeStorage", "Storage", "choose_storage", "use_kernels"]

_kernels: ContextVar[str | None] = ContextVar("kernels", default=None)


@contextlib.contextmanager
def use_kernels(kernels: str) -> Iterator[None]:
    """Overrides TPUREC_KERNELS for the tables that are laid out in this block."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def choose_storage(stack: Stack, slot: Slot, mesh: Mesh) -> Storage:
    kind, device = stack.kind, platform(mesh)
    kernels = _kernels.get() or os.environ.get("TPUREC_KERNELS", "auto")
    if kernels not in ("auto", "xla", "pallas"):
        raise ValueError(f"TPUREC_KERNELS is {kernels!r}; set it to 'auto', 'xla' or 'pallas'.")
    # SparseCore reads rows end to end, so on TPU they are packed whatever the kernels.
    packs = kernels == "pallas" or (device == "tpu" and (kernels == "auto" or kind.on_sparsecore))
    chosen = Storage
    if kind.engine == "host":
        chosen = HostStorage
    elif packs and not kind.is_per_row(slot):
        chosen = PackedStorage
    elif kernels == "auto" and device == "cpu":
        chosen = NativeStorage
    row_shape = () if kind.is_per_row(slot) else (kind.width,)
    # Sweeps take the same blocks of all slots, so an unpacked one is padded like the packed ones.
    rows = round_up(stack.rows_per_device, LANES if packs and chosen is not HostStorage else 1)
    return chosen(mesh, rows, row_shape, kind.dtype_of(slot))
