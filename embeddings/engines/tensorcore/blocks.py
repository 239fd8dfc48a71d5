"""Partial sums on CPU devices, where an all-to-all takes and gives a buffer for each peer.

Large ones are made apart, so that XLA need not cut or join them.
"""

import jax
import jax.numpy as jnp

from tpurec.embeddings.engines.tensorcore.exchange import AllToAll, swap
from tpurec.embeddings.engines.tensorcore.strategies import PartialSums
from tpurec.embeddings.kernels import cpu
from tpurec.embeddings.kernels.operands import take
from tpurec.embeddings.storage import NativeStorage, Storage

LARGE_BLOCK = 2**18
"""Copying so many elements takes longer than a kernel's call."""


class BlockSums(PartialSums):
    """One device's `PartialSums`, exchanged without copies."""

    @staticmethod
    def suits(sums: PartialSums, comm: AllToAll, storage: Storage) -> bool:
        return (
            isinstance(storage, NativeStorage)
            and (comm.ragged, comm.dtype) == (False, "float32")
            and sums.targets.shape[1] * storage.width >= LARGE_BLOCK
        )

    def input_dist(self, comm: AllToAll) -> PartialSums:
        sent = jax.tree.map(swap, self.entries._replace(column_groups=None))
        entries = sent._replace(column_groups=self.entries.column_groups)
        return PartialSums(entries, self.targets, *comm.both_ways(self.id_counts, self.sum_counts))

    def look_up(self, dtype: str, weight: jax.Array, num_pooled: int) -> jax.Array:
        """Pooling and `output_dist` in one."""
        sums = cpu.pool_by_source(dtype, weight, self.entries, self.targets.shape[1])
        return cpu.add_up(swap(sums), self.targets, num_pooled)

    def output_dist_backward(self, comm: AllToAll, gradients: jax.Array) -> jax.Array:
        blocks = [take(gradients, own[None]) for own in self.targets]
        return swap(jnp.concatenate(blocks)).reshape(self.targets.size, -1)
