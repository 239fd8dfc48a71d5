"""Repeats an example batch. What then grows in its tower, and by how much, follows the batch."""

from collections.abc import Collection, Sequence

import torch
from torchrec import KeyedJaggedTensor

from tpurec.step.arguments import Leaf
from tpurec.step.call.shares import joined_features


def doubled(leaves: Sequence[Leaf], samples: int, bags: Collection[int]) -> list[Leaf]:
    """Each sample twice. A tensor that has no samples, nor their jagged values, stays itself.

    Args:
        bags: the places of the ids and weights that an `EmbeddingBag` takes with offsets.
    """
    tensors = {at: x for at, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.dim()}
    integers = {at: x for at, x in tensors.items() if x.dim() == 1 and not x.is_floating_point()}
    offsets = {
        at: x
        for at, x in integers.items()
        if len(x) == samples + 1 or (len(x) == samples and bags and at not in bags)
        if x[0] == 0 and (x.diff() >= 0).all()
    }
    totals = {int(x.sum()) for x in integers.values() if len(x) == samples}
    totals |= {int(x[-1]) for x in offsets.values()}
    totals |= {len(x) for at, x in tensors.items() if at in bags}
    for leaf in leaves:
        if isinstance(leaf, KeyedJaggedTensor):
            totals |= {len(leaf.values()), *leaf.length_per_key()}

    def twice(at: int, x: Leaf) -> Leaf:
        if isinstance(x, KeyedJaggedTensor):
            if x.variable_stride_per_key():
                raise NotImplementedError(
                    "Features with batch sizes of their own are not repeated."
                )
            return joined_features([x, x])
        if at in offsets:
            return torch.cat([x, x[-samples:] + x[-1]])
        if at in tensors and len(x) > 1 and len(x) in totals:
            return torch.cat([x, x])
        return torch.cat([x, x], x.shape.index(samples)) if samples in x.shape else x

    by_identity: dict[int, Leaf] = {}  # one tensor may be passed twice
    return [by_identity.setdefault(id(x), twice(at, x)) for at, x in enumerate(leaves)]
