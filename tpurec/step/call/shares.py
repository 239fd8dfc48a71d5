"""A step's arguments and results when each of several processes has a share of the batch.

A tensor has a row for each sample if its first dimension is the batch size when the step first
sees it, unless it is named as replicated. Other tensors must be the same in all processes.
"""

import inspect
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from tpurec.embeddings.runtime import processes
from tpurec.modules.lookup.features import check_features
from tpurec.step.arguments import Arguments, Leaf, Structure, named, resolved

_Path = tuple[object, ...]
"""The parameter, and the keys within it, that lead to a leaf."""


class OwnRows(NamedTuple):
    """This process's rows of a global batch of `total`. With `is_share`, it holds those alone.

    `digest` is that of the replicated tensors. `without_rows` are the results that have been seen
    to have no row for each sample, and it grows. `seed` is for what every host draws alike.
    """

    own: slice
    total: int
    is_share: bool
    digest: int
    without_rows: set[Hashable]
    seed: int | None = None

    def of_result(self, tensor: torch.Tensor, name: Hashable) -> torch.Tensor:
        if tensor.shape[:1] != (self.total,):
            self.without_rows.add(name)
        return tensor if name in self.without_rows else tensor[self.own]


class Share(NamedTuple):
    """One process's leaves, with whether each has a row for each of its `size` samples."""

    leaves: list[Leaf]
    has_rows: list[bool]
    size: int
    without_rows: set[Hashable]

    @staticmethod
    def check(arguments: Arguments) -> None:
        for leaf in arguments.leaves:
            if not isinstance(leaf, KeyedJaggedTensor):
                continue
            if leaf.variable_stride_per_key() or leaf.inverse_indices_or_none() is not None:
                raise NotImplementedError(
                    "Across processes, a compiled step takes no KeyedJaggedTensor with a batch "
                    "size for each feature. Give every feature the full batch, or train eagerly."
                )

    def global_shape(self, position: int, described: Any) -> Hashable:
        """`described` as it would be if all processes had a share of this size."""
        if isinstance(leaf := self.leaves[position], KeyedJaggedTensor):
            return described[0], leaf.stride() * processes.count()
        if not self.has_rows[position]:
            return described
        return (len(leaf) * processes.count(), *leaf.shape[1:]), leaf.dtype

    def among_equals(self) -> OwnRows:
        digest, start = 0, processes.rank() * self.size
        for leaf, has_rows in zip(self.leaves, self.has_rows, strict=True):
            if not has_rows:
                flat = leaf.detach().reshape(-1).contiguous()
                digest = zlib.crc32(flat.view(torch.uint8).numpy().data, digest)
        own, total = slice(start, start + self.size), processes.count() * self.size
        return OwnRows(own, total, True, digest, self.without_rows)

    def divides_among(self, devices: int) -> bool:
        features = (leaf for leaf in self.leaves if isinstance(leaf, KeyedJaggedTensor))
        return all(
            size and not size % devices for size in (self.size, *(f.stride() for f in features))
        )


class Rows:
    """Which of a step's tensors have a row for each sample. That is decided once for each."""

    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., object] | None, replicated: Iterable[str]
    ) -> None:
        self._replicated = {replicated} if isinstance(replicated, str) else set(replicated)
        self._unseen, self._has_rows = set(self._replicated), dict[Hashable, bool]()
        self.results_without_rows: set[Hashable] = set()
        function = loss_fn or model
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):  # a function of C's, or of TorchScript's
            signature = inspect.Signature()
        parameters = list(signature.parameters.values())[loss_fn is not None :]
        self._parameters = [one.name for one in parameters if one.kind < one.VAR_POSITIONAL]
        self._unseen -= {one.name for one in parameters}

    def check_names(self, arguments: Arguments) -> None:
        if self._unseen:
            seen = {key for path in self._paths(arguments.structure) for key in path}
            if unknown := sorted(self._unseen - seen):
                raise ValueError(
                    f"replicated names {unknown[0]!r}, which is no argument of the step. Its "
                    f"tensors go by {sorted(key for key in seen if isinstance(key, str))}."
                )
            self._unseen.clear()

    def share_of(self, arguments: Arguments) -> Share | None:
        """None if some tensor is new, or does not fit what was decided."""
        paths, leaves = self._paths(arguments.structure), arguments.leaves
        known = [self._has_rows.get(_key(*pair)) for pair in zip(paths, leaves, strict=True)]
        if None in known:
            return None
        size, has_rows = self._size(paths, leaves), list(map(bool, known))
        if any(own and not _fits(leaf, size) for own, leaf in zip(has_rows, leaves, strict=True)):
            return None
        return Share(leaves, has_rows, size, self.results_without_rows)

    def decide(self, structure: Structure, shares: Sequence[list[Leaf]]) -> list[Share]:
        """`shares` are the leaves of all processes that have any."""
        paths, has_rows = self._paths(structure), []
        sizes = [self._size(paths, leaves) for leaves in shares]
        for position, path in enumerate(paths):
            leaves = [own[position] for own in shares]
            fits = all(map(_fits, leaves, sizes))
            is_stated = isinstance(leaves[0], torch.Tensor) and not self._replicated.isdisjoint(
                path
            )
            has_rows.append(
                self._has_rows.setdefault(_key(path, leaves[0]), fits and not is_stated)
            )
            if has_rows[-1] and not fits:
                name = next((key for key in reversed(path) if isinstance(key, str)), path[0])
                raise ValueError(
                    f"The argument {name!r} had a row for each sample in the first batch, and now "
                    f"has shape {tuple(leaves[0].shape)} for {sizes[0]} samples. If it is the same "
                    f"in all processes, compile the step with replicated=[{name!r}]."
                )
        return [
            Share(leaves, has_rows, size, self.results_without_rows)
            for leaves, size in zip(shares, sizes, strict=True)
        ]

    def _size(self, paths: list[_Path], leaves: list[Leaf]) -> int:
        for leaf in leaves:
            if isinstance(leaf, KeyedJaggedTensor):
                return leaf.stride()
        for path, leaf in zip(paths, leaves, strict=True):
            if leaf.dim() and self._replicated.isdisjoint(path):
                return len(leaf)
        return 0

    def _paths(self, structure: Any) -> list[_Path]:
        (_, (_, args)), (_, (_, kwargs)) = structure[1]
        names = dict(enumerate(self._parameters))
        given = [*((names.get(at, at), own) for at, own in args), *kwargs]
        return [path for name, own in given for path in _paths_in(own, (name,))]


def _paths_in(structure: Structure, path: _Path) -> Iterator[_Path]:
    if isinstance(structure, str):
        yield path
    elif isinstance(structure[1], tuple):
        for key, item in structure[1]:
            yield from _paths_in(item, (*path, key))


def _key(path: _Path, leaf: Leaf) -> Hashable:
    return path, leaf.dim() if isinstance(leaf, torch.Tensor) else None


def _fits(leaf: Leaf, size: int) -> bool:
    return isinstance(leaf, KeyedJaggedTensor) or (leaf.dim() > 0 and len(leaf) == size)


def gather_batch(
    arguments: Arguments | None, rows: Rows, with_structure: bool
) -> tuple[Arguments, OwnRows]:
    """The global batch, on every host. A process without a share needs the others' structure."""
    with processes.before_exchange():
        sent = arguments and (
            named(arguments.structure) if with_structure else None,
            list(map(_as_tensors, arguments.leaves)),
            zlib.crc32(torch.get_rng_state().numpy().data),
        )
    received: list[Any] = processes.gather("gather a batch", sent)
    present = [one for one in received if one]
    with processes.before_exchange():
        structure = arguments.structure if arguments else resolved(present[0][0])
    if with_structure:  # which only a process without a share can have failed to find
        processes.gather("join a batch", None)
    shares = rows.decide(structure, [list(map(_rebuilt, leaves)) for _, leaves, _ in present])
    in_turn = iter(shares)
    sizes = [next(in_turn).size if one else 0 for one in received]
    leaves = [_joined(shares, position) for position in range(len(shares[0].leaves))]
    start = sum(sizes[: processes.rank()])
    own = slice(start, start + sizes[processes.rank()])
    own_rows = OwnRows(own, sum(sizes), False, 0, shares[0].without_rows, present[0][2])
    return Arguments(structure, leaves), own_rows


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
        return joined_features(leaves)
    if shares[0].has_rows[position]:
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


def joined_features(shares: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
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
