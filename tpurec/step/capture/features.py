"""A `KeyedJaggedTensor` as the model sees it during capture."""

import copy
import functools
from collections.abc import Callable
from operator import methodcaller

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from tpurec.compat.jagged import ComputedFeatures, constructor_arguments
from tpurec.compat.tracing import check
from tpurec.step.capture.host import Host, HostFn
from tpurec.step.capture.prelude import Prelude, reading


def _assumed(method: str, follows_from_shapes: bool = False) -> Callable[["Features"], object]:
    def assumed(self: "Features") -> object:
        what = f"a KeyedJaggedTensor's {method}()"
        read = self._then(methodcaller(method))
        return copy.copy(self.prelude.assume(read, what, follows_from_shapes))

    return assumed


class Features(ComputedFeatures):
    """A stand-in whose methods are repeated at every step on the real one, which `read` gives."""

    def __init__(self, prelude: Prelude, read: HostFn) -> None:
        self.prelude, self.read = prelude, read
        super().__init__(list(prelude.example(read, "builds a KeyedJaggedTensor").keys()))

    @classmethod
    def argument(cls, prelude: Prelude, index: int) -> "Features":
        return cls(prelude, lambda host: host.leaves[index])

    @classmethod
    def of(cls, prelude: Prelude, features: object) -> "Features":
        """`features`, which the model may have built from tensors of its own."""
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"Expected a KeyedJaggedTensor, got {type(features).__name__}.")
        if isinstance(features, Features):
            return features
        fields = constructor_arguments(features)
        fields["stride"] = None if fields["stride"] is None else int(fields["stride"])
        inverse_keys, fields["inverse"] = features.inverse_indices_or_none() or (None, None)
        reads = {name: reading(x) for name, x in fields.items() if isinstance(x, torch.Tensor)}
        fields |= dict.fromkeys(reads)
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

    values, lengths, offsets = (
        functools.partialmethod(lambda self, part: self._part(None, part), part)
        for part in ("values", "lengths", "offsets")
    )

    def weights_or_none(self) -> torch.Tensor | None:
        return self._weights_of(None)

    def inverse_indices_or_none(self) -> tuple[list[str], torch.Tensor] | None:
        inverse = self._then(methodcaller("inverse_indices_or_none"))
        keys = self.prelude.assume(lambda host: (host.get(inverse) or [None])[0], "inverse_indices")
        return keys and (keys, self.prelude.ship(lambda h: h.get(inverse)[1], "inverse_indices"))

    def __getitem__(self, key: str) -> JaggedTensor:
        values, lengths = self._part(key, "values"), self._part(key, "lengths")
        return JaggedTensor(values, self._weights_of(key), lengths)

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self.keys()}

    def split(self, segments: list[int]) -> list["Features"]:
        parts = self._then(methodcaller("split", list(segments)))
        return [
            Features(self.prelude, functools.partial(lambda at, host: host.get(parts)[at], at))
            for at in range(len(segments))
        ]

    def permute(self, indices: list[int], indices_tensor: object = None) -> "Features":
        return Features(self.prelude, self._then(methodcaller("permute", list(indices))))

    def to(self, device: object, non_blocking: bool = False, dtype: object = None) -> "Features":
        if dtype is None:
            return self
        return Features(self.prelude, self._then(methodcaller("to", device, dtype=dtype)))

    def _then(self, function: Callable[[KeyedJaggedTensor], object]) -> HostFn:
        return lambda host: function(host.get(self.read))

    def _part(self, key: str | None, part: str) -> torch.Tensor:
        parts, name = self.prelude.feature_parts, (self.read, key, part)
        if name not in parts:
            read = self._then(lambda real: getattr(real if key is None else real[key], part)())
            what = f"the {part} of {'a KeyedJaggedTensor' if key is None else f'feature {key!r}'}"
            parts[name] = self.prelude.ship(read, what, part in ("values", "weights"))
        return parts[name]

    def _weights_of(self, key: str | None) -> torch.Tensor | None:
        has_weights = self._then(lambda real: real.weights_or_none() is not None)
        if not self.prelude.assume(has_weights, "whether a KeyedJaggedTensor has weights"):
            return None
        weights = self._part(key, "weights")
        check(weights.shape[0] == self._part(key, "values").shape[0])
        return weights
