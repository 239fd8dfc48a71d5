"""Private fields of TorchRec's `KeyedJaggedTensor`, and of the modules around its lookups."""

from operator import methodcaller
from typing import Any

import torch
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import _regroup_keyed_tensors as regroup_in_torch


class ComputedFeatures(KeyedJaggedTensor):
    """A `KeyedJaggedTensor` whose fields are what a subclass's public methods compute."""

    _length_per_key = _offset_per_key = _index_per_key = None
    _values, _lengths, _offsets, _weights, _inverse_indices = (
        property(methodcaller(name))
        for name in ("values", "lengths", "offsets", "weights_or_none", "inverse_indices_or_none")
    )

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys


def constructor_arguments(features: KeyedJaggedTensor) -> dict[str, Any]:
    """Its tensors and batch sizes as they are held. The public methods would compute some."""
    names = ("values", "weights", "lengths", "offsets", "stride", "stride_per_key_per_rank")
    return {name: getattr(features, f"_{name}") for name in names}


def with_weights(features: KeyedJaggedTensor, weights: torch.Tensor) -> KeyedJaggedTensor:
    weighted = object.__new__(KeyedJaggedTensor)
    vars(weighted).update(vars(features), _weights=weights)
    return weighted


def regroup(module: KTRegroupAsDict, keyed_tensors: list[KeyedTensor]) -> dict[str, torch.Tensor]:
    """Stands for `module.forward`, which changes the module at its first call."""
    groups = module.embedding_cast(regroup_in_torch(keyed_tensors, module._groups))
    return dict(zip(module._keys, groups, strict=True))


def bags_and_processors(module: FeatureProcessedEmbeddingBagCollection) -> tuple[Any, object]:
    return module._embedding_bag_collection, module._feature_processors


def stride_per_key_per_rank(features: KeyedJaggedTensor) -> torch.Tensor | None:
    """The batch sizes as the constructor takes them. The public method converts them to lists."""
    return features._stride_per_key_per_rank
