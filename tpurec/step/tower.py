"""A model without its lookups, captured for one shape of input and any number of ids."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torchrec
from sympy import Symbol
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection, ManagedCollisionModule
from torchrec.modules.regroup import KTRegroupAsDict

from tpurec.compat.jagged import regroup, regroup_in_torch
from tpurec.compat.patching import replaced
from tpurec.dense.capture import capture, check_not_changed
from tpurec.dense.graph import Graph, live_nodes, source_line
from tpurec.dense.markers import external
from tpurec.dense.padding import Sizes, find_obstacle, length_of, with_sizes
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.modules.collection import Collection
from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.step import snapshot
from tpurec.step.arguments import Leaf, Structure, flatten, unflatten
from tpurec.step.features import Features
from tpurec.step.guards import Guards
from tpurec.step.host import Host, HostFn
from tpurec.step.prelude import Prelude
from tpurec.step.remaps import RemapSite, capture_remap, refuse_open_slots
from tpurec.step.sites import Site, possible_sites

_MAX_GRAPHS = 32
_UNSHARDED = (
    torchrec.EmbeddingBagCollection,
    torchrec.EmbeddingCollection,
    ManagedCollisionCollection,
)


class SiteRows(NamedTuple):
    """An external value that is a site's result: all of it if pooled, and otherwise one read's."""

    site: int
    read: int | None = None


class Tower:
    """A model's dense part, as a captured graph.

    The graph's inputs are `state`, the tensor arguments and an anchor, in that order. Its
    outputs are the result's tensors, then every buffer's next value.
    """

    def __init__(
        self,
        forward: Any,
        state: dict[str, torch.Tensor],
        structure: Structure,
        leaves: list[Leaf],
        prelude: Prelude,
    ) -> None:
        self.prelude, self._sizes, self.clip_sizes = prelude, Capacities(1.25), Capacities(1.25)
        self.sites: list[Site] = []
        self.remap_sites: list[RemapSite] = []
        self.rows: dict[str, SiteRows] = {}
        self.result_structure: Structure = ""
        self.num_results = 0
        self.guards = Guards(forward, {"model": forward.model, "loss_fn": forward.loss_fn})
        buffers = [name for name, tensor in state.items() if not isinstance(tensor, nn.Parameter)]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

        def run(*given: torch.Tensor) -> list[torch.Tensor]:
            *inputs, anchor = given
            prelude.begin(anchor, leaves, _host_inputs(state, leaves))
            values = dict(zip(state, inputs, strict=False))
            values |= {name: values[name].clone() for name in buffers}
            dense = iter(inputs[len(state) :])
            arguments = (
                next(dense) if isinstance(leaf, torch.Tensor) else Features.argument(prelude, index)
                for index, leaf in enumerate(leaves)
            )
            result = torch.func.functional_call(forward, values, *unflatten(structure, arguments))
            check_not_changed(prelude.feature_parts)
            results: list[torch.Tensor] = []
            self.result_structure, self.num_results = flatten(result, results), len(results)
            if any(isinstance(leaf, KeyedJaggedTensor) for leaf in results):
                raise TypeError("A compiled step cannot return a KeyedJaggedTensor; return parts.")
            return results + [values[name] for name in buffers]

        with snapshot.unchanged(forward), self._replacing_modules(forward):
            examples = [*state.values(), *tensors, torch.empty(0)]
            self._module = capture(run, examples, prelude.rewrites(), self.guards.observe)
        self.guards.close()
        counts = prelude.end()
        live = live_nodes(self._module.graph)
        reading = (node for node in live if node.target is not torch.ops.aten.sym_size.int)
        sources = (source for node in reading for source in node.all_input_nodes)
        self._used = {node.args[1] for node in sources if node.target is external}
        self.symbols = {
            symbol
            for node in live
            for symbol in getattr(length_of(node.meta.get("val")), "free_symbols", ())
        }
        self.obstacle = find_obstacle(self._module) if self.symbols else None
        self.sized = functools.lru_cache(_MAX_GRAPHS)(self._sized)
        self._analyze(self.graph_for(counts, None), state, buffers)
        self.argument_shapes = [
            tensor.shape if node in live else None
            for tensor, node in zip(tensors, prelude.placeholders[len(state) :], strict=False)
        ]

    def _analyze(self, graph: Graph, state: dict[str, torch.Tensor], buffers: list[str]) -> None:
        self.changed_buffers = {
            position: output
            for output, position in enumerate(map(list(state).index, buffers), self.num_results)
            if not graph.is_copy_of_input(output, position)
        }
        places = {tensor: position for position, tensor in enumerate(state.values())}
        self.position_weights = {
            number: [places[weights] for weights in site.position_weights.values()]
            for number, site in enumerate(self.sites)
            if site.position_weights is not None
        }
        positions, names = graph.gradient_sources(0) if self.num_results else (set(), set())
        sites = {self.rows[name].site for name in names if name in self.rows}
        positions = positions.union(*(self.position_weights.get(number, ()) for number in sites))
        self.gradient_sources = positions, sites
        """The places in the state, and the sites, that the loss passes a gradient to."""

    def host(self, state: dict[str, torch.Tensor], leaves: list[Leaf]) -> Host:
        return self.prelude.host(leaves, _host_inputs(state, leaves))

    @functools.cached_property
    def digest(self) -> int:
        """Equal in processes that have captured the same model for the same shapes."""
        return zlib.crc32(f"{self._module.code} {self.argument_shapes}".encode())

    def shipped(self, host: Host) -> dict[str, torch.Tensor]:
        """The host's values that the graph reads."""
        return {n: host.get(read) for n, read in self.prelude.reads.items() if n in self._used}

    def result_like(self, position: int) -> torch.Tensor:
        outputs: Any = self._module.graph.output_node().args[0]
        return outputs[position].meta["val"]

    def check_loss(self) -> None:
        loss = self.result_like(0)
        if length_of(loss) is not None or loss.numel() != 1:
            raise ValueError(
                "To train, the model's output or its first element must be the loss, one number, "
                f"but it has shape {tuple(loss.shape)}. Pass loss_fn=, wrap the model as DLRMTrain "
                "does, or call model.eval() to predict."
            )

    def graph_for(self, counts: Sizes, compile_key: Hashable) -> Graph:
        """The graph for a batch with these numbers of ids. See `Capacities.fit_all`."""
        sizes = {symbol: count for symbol, count in counts.items() if symbol in self.symbols}
        if self.obstacle is None:
            sizes = self._sizes.fit_all(sizes, compile_key)
        return self.sized(tuple(sizes.items()))

    def why_sizes_matter(self) -> str:
        if self.obstacle is None:
            return "a batch outgrew its buffers"
        line = source_line(self.obstacle.meta.get("caller", ()))
        return f"the number of ids changed, and padding could reach {self.obstacle.target}{line}"

    def _sized(self, sizes: tuple[tuple[Symbol, int], ...]) -> Graph:
        if not self.prelude.lengths:
            return Graph(self._module)
        return Graph(with_sizes(self._module, dict(sizes), padded=self.obstacle is None))

    def _replacing_modules(self, model: nn.Module) -> contextlib.ExitStack:
        patches = contextlib.ExitStack()

        def replace(owner: object, name: str, method: Callable[..., object], *args: object) -> None:
            patches.enter_context(replaced(owner, **{name: functools.partial(method, *args)}))

        # TorchRec's own read tensors' values.
        patches.enter_context(replaced(KeyedJaggedTensor, sync=lambda self: self))
        patches.enter_context(replaced(KeyedTensor, regroup=staticmethod(regroup_in_torch)))

        for module, make in possible_sites(model).items():
            # A collection's own `forward` may be a subclass's, which must still run.
            name = "look_up" if isinstance(module, Collection) else "forward"
            replace(module, name, self._look_up, make)
        for module in model.modules():
            if type(module) in _UNSHARDED:
                replace(module, "forward", _refuse_unsharded)
            elif type(module) is KTRegroupAsDict:
                replace(module, "forward", regroup, module)
            elif isinstance(module, ManagedCollisions):
                replace(module, "forward", capture_remap, self.prelude, self.remap_sites, module)
            elif isinstance(module, ManagedCollisionModule):
                replace(module, "open_slots", refuse_open_slots)
        return patches

    def _look_up(self, make: Callable[[HostFn], Site], given: object) -> object:
        features, number = Features.of(self.prelude, given), len(self.sites)
        site = make(features.read)
        self.sites.append(site)
        collection: Any = site.collection
        query = site.collection.query

        def rows(size: int, read: int | None = None) -> torch.Tensor:
            name = f"lookup {number}, read {read}"
            self.rows[name] = SiteRows(number, read)
            return external(self.prelude.anchor, name, [size, query.width], torch.float32)

        self.prelude.example(site.read, "looks up ids")  # which checks them
        if collection.pooled:
            size = self.prelude.assume(
                lambda host: host.get(site.read).ids.num_results(query), "the batch size", True
            )
            return collection.wrap_result(rows(size), features, [])
        result = {}
        for index, key in enumerate(collection.output_keys()):
            ids = features[query.features[index].name]
            indices = ids.values() if collection.need_indices() else None
            result[key] = JaggedTensor(rows(ids.values().shape[0], index), indices, ids.lengths())
        return result


def _host_inputs(state: dict[str, torch.Tensor], leaves: list[Leaf]) -> list[torch.Tensor | None]:
    buffers = [None if isinstance(tensor, nn.Parameter) else tensor for tensor in state.values()]
    return [*buffers, *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), torch.empty(0)]


def _refuse_unsharded(*args: object, **kwargs: object) -> None:
    raise NotImplementedError(
        "The model calls one of TorchRec's own collections. Apply tpurec.shard(model) first."
    )
