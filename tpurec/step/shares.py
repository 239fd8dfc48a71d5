"""A step's arguments and results when each of several processes has a share of the batch.

A tensor has a row for each sample if its first dimension is the batch size. Other tensors must be
the same in all processes.
"""

import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torchrec import KeyedJaggedTensor

from tpurec.embeddings.runtime import processes
from tpurec.modules.lookup.features import check_features
from tpurec.step.arguments import Leaf, Structure, named, resolved


class OwnRows(NamedTuple):
    """This process's rows of a global batch of `total`. With `is_share`, it holds those alone."""

    own: slice
    total: int
    is_share: bool


class Share(NamedTuple):
    """One process's flattened arguments."""

    structure: Structure
    leaves: list[Leaf]

    @property
    def size(self) -> int:
        for leaf in self.leaves:
            if isinstance(leaf, KeyedJaggedTensor):
                return leaf.stride()
        return next((len(leaf) for leaf in self.leaves if leaf.dim()), 0)

    def has_rows(self, leaf: Leaf) -> bool:
        if isinstance(leaf, KeyedJaggedTensor):
            return True
        return leaf.dim() > 0 and len(leaf) == self.size

    def check(self) -> None:
        for leaf in self.leaves:
            if not isinstance(leaf, KeyedJaggedTensor):
                continue
            if leaf.variable_stride_per_key() or leaf.inverse_indices_or_none() is not None:
                raise NotImplementedError(
                    "Across processes, a compiled step takes no KeyedJaggedTensor with a batch "
                    "size for each feature. Give every feature the full batch, or train eagerly."
                )

    def global_shape(self, leaf: Leaf, described: Any) -> Hashable:
        """`described` as it would be if all processes had a share of this size."""
        if isinstance(leaf, KeyedJaggedTensor):
            return described[0], leaf.stride() * processes.count()
        if not self.has_rows(leaf):
            return described
        return (len(leaf) * processes.count(), *leaf.shape[1:]), leaf.dtype

    def among_equals(self) -> OwnRows:
        start = processes.rank() * self.size
        return OwnRows(
            slice(start, start + self.size), processes.count() * self.size, is_share=True
        )

    def divides_among(self, devices: int) -> bool:
        features = (leaf for leaf in self.leaves if isinstance(leaf, KeyedJaggedTensor))
        return all(
            size and not size % devices for size in (self.size, *(f.stride() for f in features))
        )

    def digest_of_rest(self) -> list[int]:
        rest = (leaf.detach().reshape(-1) for leaf in self.leaves if not self.has_rows(leaf))
        return [zlib.crc32(leaf.contiguous().view(torch.uint8).numpy().data) for leaf in rest]


def gather_batch(share: Share | None, with_structure: bool) -> tuple[Share, OwnRows]:
    """The global batch, on every host. A process without a `share` needs the others' structure."""
    with processes.before_exchange():
        sent = share and (
            named(share.structure) if with_structure else None,
            list(map(_as_tensors, share.leaves)),
        )
    received: list[Any] = processes.gather("gather a batch", sent)
    shares = [Share(one[0], list(map(_rebuilt, one[1]))) if one else None for one in received]
    sizes = [one.size if one else 0 for one in shares]
    present = [one for one in shares if one]
    leaves = [_joined(present, position) for position in range(len(present[0].leaves))]
    start = sum(sizes[: processes.rank()])
    rows = OwnRows(slice(start, start + sizes[processes.rank()]), sum(sizes), is_share=False)
    with processes.before_exchange():
        return Share(share.structure if share else resolved(present[0].structure), leaves), rows


def _as_tensors(leaf: Leaf) -> Any:
    """A tensor, or the parts of a `KeyedJaggedTensor`. Empty ids may come as floats."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    check_features(leaf)  # since joining trusts the lengths
    values, lengths = (x if len(x) else x.int() for x in (leaf.values(), leaf.lengths()))
    return leaf.keys(), values, leaf.weights_or_none(), lengths


def _rebuilt(sent: Any) -> Leaf:
    return sent if isinstance(sent, torch.Tensor) else KeyedJaggedTensor(*sent)


def _joined(shares: Sequence[Share], position: int) -> Leaf:
    leaves = [share.leaves[position] for share in shares]
    if isinstance(leaves[0], KeyedJaggedTensor):
        return _joined_features(leaves)
    if all(share.has_rows(leaf) for share, leaf in zip(shares, leaves, strict=True)):
        kinds = [(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        processes.refuse_unequal(kinds, f"the type or shape of a sample's tensor: {set(kinds)}")
        return torch.cat(leaves)
    if not all(torch.equal(leaf, leaves[0]) for leaf in leaves):
        raise ValueError(
            f"An argument of shape {tuple(leaves[0].shape)} differs between processes, but has no "
            f"row for each of the {shares[0].size} samples, so their shares cannot be joined. Put "
            "the batch first, or pass it in a KeyedJaggedTensor."
        )
    return leaves[0]


def _joined_features(shares: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    kinds = [(one.keys(), one.weights_or_none() is None) for one in shares]
    processes.refuse_unequal(kinds, "the keys of a KeyedJaggedTensor, or whether it has weights")
    keys, unweighted = kinds[0]
    by_key = [one.lengths().view(len(keys), one.stride()) for one in shares]

    def key_by_key(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        pieces = [x.split(own.sum(1).tolist()) for x, own in zip(parts, by_key, strict=True)]
        return torch.cat([piece for of_key in zip(*pieces, strict=True) for piece in of_key])

    weights = None if unweighted else key_by_key([one.weights() for one in shares])
    values = key_by_key([one.values() for one in shares])
    return KeyedJaggedTensor(keys, values, weights, torch.cat(by_key, dim=1).ravel())
