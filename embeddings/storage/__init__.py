"""How a device keeps one array of a stack, and gets at its rows.

An array and row numbers come in, and those rows or the updated array go out. The array is `plain`,
`packed` into lines of 128 numbers, or in the `host`'s memory.
"""

from jax.sharding import Mesh

from tpurec.embeddings.runtime.targets import target_of
from tpurec.embeddings.storage.host import HostStorage
from tpurec.embeddings.storage.packed import PackedStorage, PallasStorage
from tpurec.embeddings.storage.plain import NativeStorage, Storage
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.buffers import LANES, round_up
from tpurec.planners.spec.tables import Slot

__all__ = ["NativeStorage", "Storage", "choose_storage"]


def choose_storage(stack: Stack, slot: Slot, mesh: Mesh, kernels: str) -> Storage:
    kind = stack.kind
    # SparseCore reads rows end to end, so on TPU they are packed whatever the kernels.
    packs = kernels == "pallas" or bool(kind.on_sparsecore and target_of(mesh).tpu_kind)
    chosen = Storage
    if kind.engine == "host":
        chosen = HostStorage
    elif packs and not kind.is_per_row(slot):
        chosen = PallasStorage if kernels == "pallas" else PackedStorage
    elif kernels == "numba":
        chosen = NativeStorage
    row_shape = () if kind.is_per_row(slot) else (kind.width,)
    # Sweeps take the same blocks of all slots, so an unpacked one is padded like the packed ones.
    rows = round_up(stack.rows_per_device, LANES if packs and chosen is not HostStorage else 1)
    return chosen(mesh, rows, row_shape, kind.dtype_of(slot))
