"""A model on bags of one size, since LiteRT has neither jagged tensors nor `embedding_bag`."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection

from tpurec.export import tables
from tpurec.modules.collection import Collection

Inputs = dict[str, torch.Tensor]


class _PaddedFeatures:
    """Takes the place of a `KeyedJaggedTensor`. A row of ids is a bag, and -1 is padding."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self.inputs = inputs

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(
            f"The model uses KeyedJaggedTensor.{name}. For LiteRT, it may only hand its features "
            "to an EmbeddingBagCollection."
        )


class _Table(nn.Module):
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
    def __init__(self, collection: Any) -> None:
        super().__init__()
        self._configs, self._is_weighted = tables.configs_of(collection), collection.is_weighted()
        self._keys, self._widths = collection._embedding_names, collection._lengths_per_embedding
        self._policy = collection.query.out_of_range if isinstance(collection, Collection) else ""
        self.held = nn.ModuleList(
            _Table(tables.weight_of(collection, config.name)) for config in self._configs
        )

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def forward(self, features: _PaddedFeatures) -> torchrec.KeyedTensor:
        pooled = [
            self._pool(table, config, features.inputs, feature)
            for table, config in zip(self.held, self._configs, strict=True)
            for feature in config.feature_names
        ]
        return torchrec.KeyedTensor(self._keys, self._widths, torch.cat(pooled, 1))

    def _pool(self, table: Any, config: Any, inputs: Any, feature: str) -> torch.Tensor:
        ids = inputs[feature]
        is_id = ids >= 0
        if self._policy == "wrap":
            ids = ids % config.num_embeddings
        elif self._policy == "skip":
            is_id = is_id & (ids < config.num_embeddings)
        per_sample_weights = is_id.float()
        if config.pooling == torchrec.PoolingType.MEAN:
            per_sample_weights = per_sample_weights / per_sample_weights.sum(1, keepdim=True).clamp(
                min=1
            )
        if self._is_weighted:
            per_sample_weights = per_sample_weights * inputs[f"{feature}_weights"]
        return (table(torch.where(is_id, ids, 0)) * per_sample_weights[..., None]).sum(1)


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

    def __init__(
        self, model: nn.Module, arguments: Sequence[Any], bag_size: int | Mapping[str, int] | None
    ) -> None:
        super().__init__()
        self.example: Inputs = {}
        self._bag_size = bag_size
        declared = inspect.signature(model.forward).parameters.values()
        names = [one.name for one in declared if one.kind != one.VAR_POSITIONAL]
        names += [f"input_{at}" for at in range(len(names), len(arguments))]
        self._builders = [self._add(*pair) for pair in zip(names, arguments, strict=False)]
        if isinstance(bag_size, Mapping) and (unknown := bag_size.keys() - self.example.keys()):
            raise ValueError(f"bag_size names {sorted(unknown)}, which the example does not have.")
        memo = {id(one): _PaddedBags(one) for one in tables.collections_of(model).values()}
        self.model = copy.deepcopy(model, memo).cpu()

    def _add(self, name: str, value: Any) -> Callable[[Inputs], Any]:
        """Add an argument's tensors to `example`, and return what puts it together again."""
        if isinstance(value, KeyedJaggedTensor):
            for feature, bags in value.to(torch.device("cpu")).to_dict().items():
                self._add_bags(feature, bags)
            return _PaddedFeatures
        if isinstance(value, torch.Tensor):
            while name in self.example:
                name += "_"
            self.example[name] = value.detach().cpu()
            return lambda inputs: inputs[name]
        if dataclasses.is_dataclass(value):
            fields = {key: self._add(key, own) for key, own in vars(value).items()}
            return lambda inputs: type(value)(**{key: f(inputs) for key, f in fields.items()})  # type: ignore[misc]
        return lambda inputs: value

    def _add_bags(self, feature: str, bags: Any) -> None:
        given = self._bag_size
        longest = max([1, *bags.lengths().tolist()])
        size = given.get(feature) if isinstance(given, Mapping) else given
        size = longest if size is None else size
        if size < longest:
            raise ValueError(f"bag_size is {size} for {feature!r}; the example needs {longest}.")
        is_id = torch.arange(size) < bags.lengths()[:, None]
        ids = torch.full(is_id.shape, -1, dtype=torch.int32)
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
        return _tensors_in(self.model(*(build(inputs) for build in self._builders)))


def named_results(result: Any) -> dict[str, torch.Tensor]:
    """A dict of tensors keeps its keys. Any other result's tensors are numbered."""
    if isinstance(result, Mapping) and all(isinstance(x, torch.Tensor) for x in result.values()):
        return {str(key): tensor for key, tensor in result.items()}
    return {f"output_{at}": tensor for at, tensor in enumerate(_tensors_in(result))}


def _tensors_in(result: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(result, torchrec.KeyedTensor):
        return (result.values(),)
    if isinstance(result, Mapping | list | tuple):
        items = result.values() if isinstance(result, Mapping) else result
        return tuple(tensor for item in items for tensor in _tensors_in(item))
    return (result,) if isinstance(result, torch.Tensor) else ()
