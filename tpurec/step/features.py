"""A `KeyedJaggedTensor` as the model sees it during capture."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any
from unittest import mock

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.jagged_tensor import _regroup_keyed_tensors

from tpurec.step.host import Host, HostFn
from tpurec.step.prelude import Prelude, reading

_PARTS = ("values", "weights", "lengths", "offsets")


def _assumed(method: str, follows_from_shapes: bool = False) -> Callable[["Features"], Any]:
    def assumed(self: "Features") -> Any:
        what = f"a KeyedJaggedTensor's {method}()"
        read = self._then(methodcaller(method))
        return copy.copy(self.prelude.assume(read, what, follows_from_shapes))

    return assumed


class Features(KeyedJaggedTensor):
    """Each method is repeated on the real one at every step. `read` gives that."""

    _length_per_key = _offset_per_key = _index_per_key = None

    def __init__(self, prelude: Prelude, read: HostFn) -> None:
        self.prelude, self.read = prelude, read
        self._keys = list(prelude.example(read, "builds a KeyedJaggedTensor").keys())
        self._shipped: dict[tuple[str | None, str], torch.Tensor] = {}

    @classmethod
    def argument(cls, prelude: Prelude, index: int) -> "Features":
        return cls(prelude, lambda host: host.leaves[index])

    @classmethod
    def of(cls, prelude: Prelude, features: Any) -> "Features":
        """`features`, which the model may have built from tensors of its own."""
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"Expected a KeyedJaggedTensor, got {type(features).__name__}.")
        if isinstance(features, Features):
            return features
        fields = {name: getattr(features, f"_{name}") for name in (*_PARTS, "stride")}
        fields["stride"] = None if fields["stride"] is None else int(fields["stride"])
        fields["stride_per_key_per_rank"] = features._stride_per_key_per_rank
        inverse_keys, fields["inverse"] = features.inverse_indices_or_none() or (None, None)
        reads = {name: reading(x) for name, x in fields.items() if isinstance(x, torch.Tensor)}
        keys, prelude.reads_samples = list(features.keys()), True

        def build(host: Host) -> KeyedJaggedTensor:
            real = fields | {name: read(host) for name, read in reads.items()}
            inverse = real.pop("inverse")
            return KeyedJaggedTensor(
                keys, **real, inverse_indices=inverse_keys and (inverse_keys, inverse)
            )

        return cls(prelude, build)

    stride = _assumed("stride", True)
    stride_per_key = _assumed("stride_per_key", True)
    stride_per_key_per_rank = _assumed("stride_per_key_per_rank")
    variable_stride_per_key = _assumed("variable_stride_per_key", True)
    length_per_key = _assumed("length_per_key")
    offset_per_key = _assumed("offset_per_key")
    lengths_offset_per_key = _assumed("lengths_offset_per_key")

    _values = property(lambda self: self._part(None, "values"))
    _weights = property(lambda self: self._weights_of(None))
    _lengths = property(lambda self: self._part(None, "lengths"))
    _offsets = property(lambda self: self._part(None, "offsets"))

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        return self._offsets

    @property
    def _inverse_indices(self) -> Any:
        inverse = self._then(methodcaller("inverse_indices_or_none"))
        keys = self.prelude.assume(lambda host: (host.get(inverse) or [None])[0], "inverse_indices")
        return keys and (keys, self.prelude.ship(lambda h: h.get(inverse)[1], "inverse_indices"))

    def __getitem__(self, key: str) -> JaggedTensor:
        values, lengths = self._part(key, "values"), self._part(key, "lengths")
        return JaggedTensor(values, self._weights_of(key), lengths)

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self._keys}

    def split(self, segments: list[int]) -> list["Features"]:
        parts = self._then(methodcaller("split", list(segments)))
        return [
            Features(self.prelude, functools.partial(lambda at, host: host.get(parts)[at], at))
            for at in range(len(segments))
        ]

    def permute(self, indices: list[int], indices_tensor: Any = None) -> "Features":
        return Features(self.prelude, self._then(methodcaller("permute", list(indices))))

    def to(self, device: Any, non_blocking: bool = False, dtype: Any = None) -> "Features":
        if dtype is None:
            return self
        return Features(self.prelude, self._then(methodcaller("to", device, dtype=dtype)))

    def _then(self, function: Callable[[Any], Any]) -> HostFn:
        return lambda host: function(host.get(self.read))

    def _part(self, key: str | None, part: str) -> torch.Tensor:
        if (key, part) not in self._shipped:
            read = self._then(lambda real: getattr(real if key is None else real[key], part)())
            what = f"the {part} of {'a KeyedJaggedTensor' if key is None else f'feature {key!r}'}"
            self._shipped[key, part] = self.prelude.ship(read, what, part in ("values", "weights"))
            self.prelude.feature_parts.append(self._shipped[key, part])
        return self._shipped[key, part]

    def _weights_of(self, key: str | None) -> torch.Tensor | None:
        has_weights = self._then(lambda real: real.weights_or_none() is not None)
        if not self.prelude.assume(has_weights, "whether a KeyedJaggedTensor has weights"):
            return None
        weights = self._part(key, "weights")
        torch._check(weights.shape[0] == self._part(key, "values").shape[0])
        return weights


def regroup(module: Any, keyed_tensors: list[KeyedTensor]) -> dict[str, torch.Tensor]:
    """Stands for `KTRegroupAsDict.forward`, which changes the module at its first call."""
    groups = module.embedding_cast(_regroup_keyed_tensors(keyed_tensors, module._groups))
    return dict(zip(module._keys, groups, strict=True))


@contextlib.contextmanager
def tracing_torchrec() -> Iterator[None]:
    """Swap in the equivalents that read no tensor's values."""
    with (
        mock.patch.object(KeyedJaggedTensor, "sync", lambda self: self),
        mock.patch.object(KeyedTensor, "regroup", staticmethod(_regroup_keyed_tensors)),
    ):
        yield
