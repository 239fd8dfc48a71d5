"""A model on bags of one size, since LiteRT has neither jagged tensors nor `embedding_bag`."""

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import NoReturn

import torch
import torchrec
from torch import nn
from torchrec import EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection

from tpurec.compat.torchrec_settings import keys_and_widths
from tpurec.embeddings.batches import mean_weight, rows_of_ids
from tpurec.export import tables
from tpurec.modules.collection import Collection
from tpurec.step.arguments import Leaf, flatten, leaf_names, unflatten

PADDING = -1

Inputs = dict[str, torch.Tensor]
BagSize = int | Mapping[str, int] | None


class _PaddedFeatures:
    """A stand-in for a `KeyedJaggedTensor`. Each row of its int32 [batch, bag] inputs is a bag."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(
            f"The model uses KeyedJaggedTensor.{name}. For LiteRT, it may only hand its features "
            "to an EmbeddingBagCollection."
        )


class _Table(nn.Module):
    """A table's rows, as float32, or as int8 with a scale and an offset for each row."""

    values: torch.Tensor
    scales: torch.Tensor | None

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("values", torch.cat([one.float() for one in tables.blocks_of(weight)]))
        self.register_buffer("scales", None)

    def quantize(self, name: str) -> None:
        codes, self.scales = tables.split_int8(tables.to_int8(self.values, name))
        self.values = (codes ^ 128).view(torch.int8)  # LiteRT's bytes are signed

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = nn.functional.embedding(ids, self.values)
        if self.scales is None:
            return rows
        return tables.from_int8(rows.float() + 128, nn.functional.embedding(ids, self.scales))


class _PaddedBags(nn.Module):
    """A stand-in for an `EmbeddingBagCollection`, which pools `_PaddedFeatures`."""

    def __init__(self, collection: torchrec.EmbeddingBagCollection) -> None:
        super().__init__()
        self._configs, self._is_weighted = tables.configs_of(collection), collection.is_weighted()
        self._keys, self._widths = keys_and_widths(collection)
        self.policy = collection.query.out_of_range if isinstance(collection, Collection) else ""
        self.held = nn.ModuleList(
            _Table(tables.weight_of(collection, config.name)) for config in self._configs
        )

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def forward(self, features: _PaddedFeatures) -> torchrec.KeyedTensor:
        pooled = [
            self._pool(table, config, features.inputs, feature)
            for table, config in zip(self.held, self._configs, strict=True)
            for feature in config.feature_names
        ]
        return torchrec.KeyedTensor(self._keys, self._widths, torch.cat(pooled, 1))

    def _pool(
        self, table: nn.Module, config: EmbeddingBagConfig, inputs: Inputs, feature: str
    ) -> torch.Tensor:
        ids = inputs[feature]
        rows, is_kept = rows_of_ids(ids, config.num_embeddings, self.policy == "wrap")
        # Under "raise" an id past the table's end stays, for LiteRT to refuse.
        is_kept = is_kept & (ids != PADDING) if self.policy in ("wrap", "skip") else ids >= 0
        weights = is_kept.float()
        if config.pooling == torchrec.PoolingType.MEAN:
            weights = weights * mean_weight(weights.sum(1, keepdim=True))
        if self._is_weighted:
            weights = weights * inputs[f"{feature}_weights"]
        return (table(torch.where(is_kept, rows, 0)) * weights[..., None]).sum(1)

    def check_ids(self, feature: str, ids: torch.Tensor) -> None:
        """Refuse an id of the example that the file's input would take for another."""
        is_lost = (ids != ids.int()) | ((ids == PADDING) & (self.policy == "wrap"))
        if is_lost.any() and any(feature in config.feature_names for config in self._configs):
            fix = "id % num_embeddings" if self.policy == "wrap" else PADDING
            raise ValueError(
                f"Feature {feature!r} has id {ids[is_lost][0]}, but a LiteRT file takes int32 ids, "
                f"and -1 as padding. Give {fix} in its place, in the example and when serving."
            )


def check_supported(model: nn.Module) -> None:
    plain_forwards = (torchrec.EmbeddingBagCollection.forward, Collection.forward)
    for path, module in model.named_modules():
        is_bags = isinstance(module, torchrec.EmbeddingBagCollection)
        if isinstance(module, torchrec.EmbeddingCollection | ManagedCollisionCollection) or (
            is_bags and type(module).forward not in plain_forwards
        ):
            raise NotImplementedError(
                f"{path or 'The model'} is a {type(module).__name__}, and only plain "
                "EmbeddingBagCollections are exported to LiteRT. Export to safetensors."
            )


class PaddedModel(nn.Module):
    """A copy of `model` that takes only tensors. `example` has those of `arguments`, by name."""

    def __init__(self, model: nn.Module, arguments: Sequence[object], bag_size: BagSize) -> None:
        super().__init__()
        self.example: Inputs = {}
        self._bag_size = bag_size
        memo = {id(one): _PaddedBags(one) for one in tables.collections_of(model).values()}
        self._collections = list(memo.values())
        declared = inspect.signature(model.forward).parameters.values()
        names = [one.name for one in declared if one.kind != one.VAR_POSITIONAL]
        names += [f"input_{at}" for at in range(len(names), len(arguments))]
        leaves: list[Leaf] = []
        named = dict(zip(names, arguments, strict=False))
        self._structure = flatten(named, leaves, lambda x: x is named or is_dataclass(x))
        self._names = list(map(self._add, leaf_names(self._structure, ""), leaves))
        if isinstance(bag_size, Mapping) and (unknown := bag_size.keys() - self.example.keys()):
            raise ValueError(f"bag_size names {sorted(unknown)}, which the example does not have.")
        if any(collection.policy == "wrap" for collection in self._collections):
            warnings.warn(
                "The LiteRT file wraps ids as the model does, but it takes -1 as padding and no "
                "id beyond int32. When serving, give id % num_embeddings in place of those.",
                stacklevel=3,
            )
        self.model = copy.deepcopy(model, memo).cpu()

    def _add(self, name: str, leaf: Leaf) -> str | None:
        """Add a leaf's tensors to `example`. Returns a dense tensor's name there."""
        if isinstance(leaf, KeyedJaggedTensor):
            for feature, bags in leaf.to(torch.device("cpu")).to_dict().items():
                self._add_bags(feature, bags)
            return None
        while name in self.example:
            name += "_"
        self.example[name] = leaf.detach().cpu()
        return name

    def _add_bags(self, feature: str, bags: JaggedTensor) -> None:
        for collection in self._collections:
            collection.check_ids(feature, bags.values())
        given = self._bag_size
        longest = max([1, *bags.lengths().tolist()])
        size = given.get(feature) if isinstance(given, Mapping) else given
        size = longest if size is None else size
        if size < longest:
            raise ValueError(f"bag_size is {size} for {feature!r}; the example needs {longest}.")
        is_id = torch.arange(size) < bags.lengths()[:, None]
        ids = torch.full(is_id.shape, PADDING, dtype=torch.int32)
        padded = {feature: ids.masked_scatter(is_id, bags.values().int())}
        if bags.weights_or_none() is not None:
            weights = torch.zeros(is_id.shape).masked_scatter(is_id, bags.weights().float())
            padded[f"{feature}_weights"] = weights.detach()
        if taken := padded.keys() & self.example.keys():
            raise ValueError(f"Two of the model's inputs would be named {min(taken)!r}.")
        self.example |= padded

    def quantize(self) -> None:
        for path, module in self.model.named_modules():
            if isinstance(module, _Table):
                module.quantize(path)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.example, tensors, strict=True))
        leaves = (_PaddedFeatures(inputs) if name is None else inputs[name] for name in self._names)
        return _tensors_in(self.model(*unflatten(self._structure, leaves).values()))


def named_results(result: object) -> dict[str, torch.Tensor]:
    """A dict of tensors keeps its keys. Any other result's tensors are numbered."""
    if isinstance(result, Mapping) and all(isinstance(x, torch.Tensor) for x in result.values()):
        return {str(key): tensor for key, tensor in result.items()}
    return {f"output_{at}": tensor for at, tensor in enumerate(_tensors_in(result))}


def _tensors_in(result: object) -> tuple[torch.Tensor, ...]:
    leaves: list[Leaf] = []
    flatten(result, leaves, lambda x: isinstance(x, Mapping | list | tuple | torchrec.KeyedTensor))
    return tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
