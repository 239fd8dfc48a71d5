"""The shapes that a tower is captured for, and which of them a step has seen to vary."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tpurec.planners.spec.buffers import power_of_two
from tpurec.step.arguments import Arguments, first_places
from tpurec.tensors.staging import autocast_dtype

_ANY = "any length"

_SHORT = 64
"""Sizes up to this share a program. Longer ones share one if they are within a power of two."""

_SIZES_TO_VARY = 3
"""Two are usual in a model of fixed shapes: one to train, and one to evaluate."""


class Signature(NamedTuple):
    """What a tower is captured for, apart from its guards and its conditions.

    `shapes` has each tensor's shape and dtype, and each `KeyedJaggedTensor`'s keys and batch size.
    """

    dtypes: Hashable
    structure: Hashable
    shapes: tuple[Any, ...]

    @classmethod
    def of(cls, arguments: Arguments, varying: "Varying | None" = None) -> "Signature":
        structure, leaves = arguments
        shapes = [*map(_describe, leaves)]
        if varying is not None:
            for at, dims in varying.within(arguments).dims.items():
                shape, dtype = shapes[at]
                free = {dim: _ANY if at in varying.bags else _range_of(shape[dim]) for dim in dims}
                shapes[at] = tuple(free.get(dim, n) for dim, n in enumerate(shape)), dtype
        return cls(present_dtypes(), (structure, first_places(leaves)), tuple(shapes))

    def difference(self, old: "Signature") -> str:
        if self.dtypes != old.dtypes:
            return f"autocast or the default dtype changed from {old.dtypes} to {self.dtypes}"
        if self.structure != old.structure:
            return "the arguments' nesting changed, or a Python value among them"
        was, now = next(
            pair for pair in zip(old.shapes, self.shapes, strict=True) if len({*pair}) > 1
        )
        return f"an argument changed from {was} to {now}"


class Varying(NamedTuple):
    """The axes that may have any size, by the position of their tensor among a step's leaves.

    `bags` are the positions of an `EmbeddingBag`'s ids and weights.
    """

    dims: dict[int, set[int]]
    bags: set[int]

    def within(self, arguments: Arguments) -> "Varying":
        """Without the leaves that have come to lack such an axis."""
        ranks = [getattr(leaf, "ndim", 0) for leaf in arguments.leaves]
        return self._replace(
            dims={at: own for at, own in self.dims.items() if max(own) < ranks[at]}
        )

    def of_bags(self) -> "Varying":
        return self._replace(dims={at: own for at, own in self.dims.items() if at in self.bags})

    def note_bags(self, bags: set[int], old: Signature, new: Signature) -> None:
        """Once the ids of bags have come in another number, they are taken in any."""
        are_vectors = all(_is_tensor(new.shapes[at]) and len(new.shapes[at][0]) == 1 for at in bags)
        if are_vectors and any(old.shapes[at] != new.shapes[at] for at in bags):
            self.bags.update(bags)
            self.dims.update({at: {0} for at in bags})

    def note_sizes(self, seen: Sequence[Signature], new: Signature) -> bool:
        """Returns whether another axis varies. Lengths that are far apart are a loader's buckets.

        A first axis is a batch size, unless it varies while some lengths keep theirs.
        """
        lengths = [at for at, own in enumerate(new.shapes) if _are_lengths(own)]
        jagged = [old for old in seen if any(old.shapes[at] == new.shapes[at] for at in lengths)]
        found = False
        for at, described in enumerate(new.shapes):
            for dim, size in enumerate(described[0] if _is_tensor(described) else ()):
                shapes = (old.shapes[at][0] for old in (seen if dim else jagged))
                sizes = {size, *(n for shape in shapes for n in shape[dim : dim + 1])}
                near = [n for n in sizes if type(n) is int and _range_of(n) == _range_of(size)]
                if len(near) >= _SIZES_TO_VARY and at not in self.bags:
                    self.dims.setdefault(at, set()).add(dim)
                    found = True
        return found


def _range_of(size: int | str) -> str:
    if isinstance(size, str):
        return size
    return f"at most {max(_SHORT, power_of_two(size))}"


def present_dtypes() -> Hashable:
    return autocast_dtype(), torch.get_default_dtype()


def _is_tensor(described: Any) -> bool:
    return isinstance(described[1], torch.dtype)


def _are_lengths(described: Any) -> bool:
    """Whether a leaf is a vector of integers of a fixed size, as lengths and offsets are."""
    shape, dtype = described
    return dtype in (torch.int32, torch.int64) and len(shape) == 1 and type(shape[0]) is int


def _describe(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, torch.Tensor)
    tensor = leaf if is_tensor else leaf.weights_or_none()
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "An argument requires a gradient, which a compiled step does not hand back. Detach "
            "it, or move what computes it into the model."
        )
    return (tuple(leaf.shape), leaf.dtype) if is_tensor else (tuple(leaf.keys()), leaf.stride())
