"""The places where a model calls a collection, which the compiled step looks up by itself."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from tpurec.compat.jagged import bags_and_processors, with_weights
from tpurec.embeddings.batches import IdBatch, Query
from tpurec.modules.collection import Collection
from tpurec.modules.lookup.features import read_features
from tpurec.step.capture.host import Host, HostFn

FIXED_WEIGHTS = (0.0, 1.0)
"""Position weights are looked up in one vector that starts with these: padding, and no weight."""


class SiteBatch(NamedTuple):
    """The ids that a site looks up in one step, and how many of each feature were skipped."""

    ids: IdBatch
    skipped: Counter[str]


@dataclass(frozen=True, eq=False)
class Site:
    """A call of a collection. `features` gives the `KeyedJaggedTensor` that is looked up."""

    collection: Collection
    features: HostFn
    position_weights: dict[str, torch.Tensor] | None = None

    @property
    def query(self) -> Query:
        return self.collection.query

    def read(self, host: Host) -> SiteBatch:
        features = host.get(self.features)
        if self.position_weights is not None:
            features = self._with_positions(features)
        batch, _, skipped = self.collection.read_batch(features)
        return SiteBatch(batch, skipped)

    def _with_positions(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """`features`, weighted by each id's index into the vector of position weights."""
        assert self.position_weights is not None
        read_features(features, self.collection.query)  # checked, before lengths are trusted
        indices, first = {}, len(FIXED_WEIGHTS)
        for key, bags in features.to_dict().items():
            indices[key] = torch.ones(len(bags.values()))
        for key, weights in self.position_weights.items():
            if key in indices:
                lengths = features[key].lengths().numpy()
                if lengths.max(initial=0) > weights.shape[0]:
                    raise IndexError(
                        f"Feature {key!r} has a bag of {lengths.max()} ids, but only "
                        f"{weights.shape[0]} position weights. Raise max_feature_length."
                    )
                starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
                indices[key] = torch.from_numpy(first + np.arange(len(starts)) - starts).float()
            first += weights.shape[0]
        return with_weights(features, torch.cat(list(indices.values())))


def possible_sites(model: nn.Module) -> dict[nn.Module, Callable[[HostFn], Site]]:
    """The modules whose calls are replaced, each with a maker of its site."""
    makers: dict[nn.Module, Callable[[HostFn], Site]] = {}
    for module in model.modules():
        if isinstance(module, Collection):
            makers[module] = functools.partial(Site, module)
        elif isinstance(module, FeatureProcessedEmbeddingBagCollection):
            bags, processors = bags_and_processors(module)
            weights = _position_weights(processors)
            makers[module] = functools.partial(Site, bags, position_weights=weights)
    return makers


def _position_weights(processors: Any) -> dict[str, Any]:
    if type(processors) is PositionWeightedModuleCollection:
        return dict(processors.position_weights)
    if isinstance(processors, nn.ModuleDict) and all(
        type(processor) is PositionWeightedModule for processor in processors.values()
    ):
        return {key: processor.position_weight for key, processor in processors.items()}
    raise NotImplementedError(
        "Of TorchRec's feature processors, tpurec.compile takes the position-weighted ones only. "
        "Train eagerly to use others."
    )
