"""A model without its lookups, captured for one shape of input."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.dense.markers import external
from tpurec.modules.collection import Collection
from tpurec.modules.sequences import EmbeddingCollection
from tpurec.step.arguments import flatten, unflatten
from tpurec.step.sites import Site, SiteBatch, possible_sites


class Tower:
    """The graph's inputs are `state`, the tensor arguments and an anchor, in that order.

    Its outputs are the result's tensors, then every buffer's next value.
    """

    def __init__(
        self, model: nn.Module, state: dict[str, torch.Tensor], structure: Any, leaves: list[Any]
    ) -> None:
        self.sites: list[Site] = []
        self.result_structure: Hashable = None
        self.num_results = 0
        buffers = [name for name, tensor in state.items() if not isinstance(tensor, nn.Parameter)]
        makers = possible_sites(model)
        # Read now, since no real tensor can be while the model is being traced.
        readings = {
            (module, index): _attempt(make, index, leaves)
            for module, make in makers.items()
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, KeyedJaggedTensor)
        }
        unread = {
            index: _Features(index, leaf)
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, KeyedJaggedTensor)
        }

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            *inputs, anchor = tensors
            values = dict(zip(state, inputs, strict=False))
            values |= {name: values[name].clone() for name in buffers}
            dense = iter(inputs[len(state) :])
            given = (unread[i] if i in unread else next(dense) for i in range(len(leaves)))
            with _replacing_forward(makers, functools.partial(self._look_up, readings, anchor)):
                result = torch.func.functional_call(model, values, *unflatten(structure, given))
            results: list[torch.Tensor] = []
            self.result_structure, self.num_results = flatten(result, results), len(results)
            return results + [values[name] for name in buffers]

        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.graph = Graph(capture(run, [*state.values(), *tensors, torch.empty(0)]))
        self.changed_buffers = {
            position: output
            for output, position in enumerate(map(list(state).index, buffers), self.num_results)
            if not self.graph.is_copy_of_input(output, position)
        }
        self.argument_shapes = [tensor.shape for tensor in tensors]
        places = {tensor: position for position, tensor in enumerate(state.values())}
        self.position_weights = {
            number: [places[weights] for weights in site.position_weights.values()]
            for number, site in enumerate(self.sites)
            if site.position_weights is not None
        }

    @functools.cached_property
    def gradient_sources(self) -> tuple[set[int], set[int]]:
        """The places in the state, and the sites, that the loss passes a gradient to."""
        positions, names = self.graph.gradient_sources(0) if self.num_results else (set(), set())
        sites = {number for number in range(len(self.sites)) if result_name(number) in names}
        return positions.union(*(self.position_weights.get(number, ()) for number in sites)), sites

    def check_loss(self) -> None:
        loss = self.graph.output_like(0)
        if loss.numel() != 1:
            raise ValueError(
                "To train, the model's output or its first element must be the loss, one number, "
                f"but it has shape {tuple(loss.shape)}. Pass loss_fn=, wrap the model as DLRMTrain "
                "does, or call model.eval() to predict."
            )

    def sizes(self, batches: list[SiteBatch]) -> Hashable:
        """The shapes that the sites' batches give to the graph."""
        return tuple(
            batch.ids.num_results(site.collection.query)
            if site.collection.pooled
            else (batch.ids.id_counts.tobytes(), batch.ids.spans.tobytes())
            for site, batch in zip(self.sites, batches, strict=True)
        )

    def _look_up(self, readings: Any, anchor: torch.Tensor, module: Any, features: Any) -> Any:
        if not isinstance(features, _Features):
            raise NotImplementedError(
                "The model builds the KeyedJaggedTensor that it looks up. A compiled step needs "
                "it among its arguments, since ids are checked and routed before the tower runs."
            )
        if isinstance(readings[module, features.argument], Exception):
            raise readings[module, features.argument]
        site, batch = readings[module, features.argument]
        number, collection = len(self.sites), site.collection
        self.sites.append(site)
        query, counts = collection.query, batch.ids.id_counts.tolist()
        shape = [batch.ids.num_results(query), query.width]
        values = external(anchor, result_name(number), shape, torch.float32)
        by_feature: dict[str, dict[str, torch.Tensor]] = {}
        for (feature, part), array in sequence_parts(site, batch).items():
            name, dtype = part_name(number, feature, part), features.dtypes[part]
            by_feature.setdefault(feature, {})[part] = external(anchor, name, [len(array)], dtype)
        jagged = {
            feature: JaggedTensor(parts.get("values"), lengths=parts["lengths"])
            for feature, parts in by_feature.items()
        }
        return collection.wrap_result(values, SimpleNamespace(to_dict=lambda: jagged), counts)


def result_name(number: int) -> str:
    return f"lookup {number}"


def part_name(number: int, feature: str, part: str) -> str:
    return f"{part} of {feature} in lookup {number}"


def sequence_parts(site: Site, batch: SiteBatch) -> dict[tuple[str, str], Any]:
    """The lengths, and the ids if wanted, that a sequence lookup hands on to the tower."""
    parts, ids = {}, batch.ids
    if isinstance(site.collection, EmbeddingCollection):
        for read, (first, stop) in zip(site.collection.query.reads, ids.spans, strict=True):
            offsets = ids.offsets[first : stop + 1]
            parts[read.feature, "lengths"] = offsets[1:] - offsets[:-1]
            if site.collection.need_indices():
                parts[read.feature, "values"] = ids.ids[offsets[0] : offsets[-1]]
    return parts


def integer_dtypes(features: KeyedJaggedTensor) -> dict[str, torch.dtype]:
    lengths = features.lengths_or_none()
    lengths = features.offsets_or_none() if lengths is None else lengths
    return {"values": features.values().dtype, "lengths": getattr(lengths, "dtype", torch.int32)}


class _Features:
    """Stands for a `KeyedJaggedTensor`, whose values the graph would otherwise keep for ever."""

    def __init__(self, argument: int, features: KeyedJaggedTensor) -> None:
        self.argument, self.dtypes = argument, integer_dtypes(features)
        self._keys, self._stride = list(features.keys()), features.stride()

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        return self._stride

    def to(self, *args: Any, **kwargs: Any) -> "_Features":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotImplementedError(
            f"The model calls {name} on a KeyedJaggedTensor. In a compiled step only tpurec's "
            "collections can read one: apply tpurec.shard(model) to TorchRec's, and pass what the "
            "tower needs as a tensor of its own."
        )

    def __getitem__(self, key: str) -> Any:
        return self.__getattr__(f"[{key!r}]")


def _attempt(make: Callable[[int], Site], index: int, leaves: list[Any]) -> Any:
    """An error counts only if the model does pass this argument to this collection."""
    try:
        site = make(index)
        return site, site.read(leaves)
    except (ValueError, TypeError, LookupError, NotImplementedError) as error:
        return error


@contextlib.contextmanager
def _replacing_forward(modules: Any, forward: Callable[..., Any]) -> Iterator[None]:
    # A collection's own `forward` may be a subclass's, which must still run.
    names = {m: "look_up" if isinstance(m, Collection) else "forward" for m in modules}
    for module, name in names.items():
        setattr(module, name, functools.partial(forward, module))
    try:
        yield
    finally:
        for module, name in names.items():
            delattr(module, name)
