"""A model without its lookups, captured for one shape of input and any number of ids."""

import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from tpurec.compat.fields import without_torch_function
from tpurec.compat.symbols import Counts, Size, evaluate, upper_bound
from tpurec.dense.graph import Graph, check_lowerable, find_obstacle, live_nodes
from tpurec.dense.lowerings.calling import line_of
from tpurec.dense.markers import external
from tpurec.dense.padding.arrays import Layout
from tpurec.dense.padding.capacities import TowerCapacities
from tpurec.dense.padding.sizes import shape_of, varies, varying_sizes, with_float_numbers
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.modules.sharding.discovery import TableOwner
from tpurec.step.capture.division import Division
from tpurec.step.capture.host import Host
from tpurec.step.capture.trace import Trace
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter

_MAX_GRAPHS = 32
_INTEGERS, _FLOATS = "whole numbers", "other numbers"


class Tower:
    """A trace, made ready for the devices.

    Its graphs take `state`, the tensor arguments and an anchor, in that order. They give the
    result's tensors, then the next values of the buffers that the model writes.

    Args:
        with_integers: the host does the int64 arithmetic that it can, as it does the float64.
    """

    def __init__(self, trace: Trace, with_integers: bool = False) -> None:
        self.trace, self.prelude, self.sites = trace, trace.prelude, trace.sites
        self.clip_sizes = Capacities(1.25)
        self.tied_sizes: dict[str, Capacities] = defaultdict(Capacities)
        division = Division(trace, with_integers)
        self._module, self.state = division.module, division.state
        self.host_outputs, self.reads_samples = division.host_outputs, division.reads_samples
        self.rounds_at = division.rounds_at
        self.can_widen = division.has_integers_to_take
        """Whether a tower `with_integers` would differ."""
        with_float_numbers(self._module.graph)
        live = live_nodes(self._module.graph)
        check_lowerable(live)
        used = {node.args[1] for node in live if node.target is external}
        self._reads = {name: read for name, read in division.reads.items() if name in used}
        self._sizes, numbers = varying_sizes(live)
        numbers = list(dict.fromkeys((*self._sizes, *numbers)))
        self._symbols = sorted({str(symbol) for size in numbers for symbol in size.free_symbols})
        floats = [size for size in numbers if type(evaluate(size, trace.counts)) is float]
        self._numbers = {_FLOATS: floats, _INTEGERS: [n for n in numbers if n not in floats]}
        bounds = {size: upper_bound(self.prelude.shapes, size) for size in self._sizes}
        self._capacities = TowerCapacities(bounds)
        self.obstacle = find_obstacle(live) if numbers else None
        self._padded = functools.lru_cache(_MAX_GRAPHS)(self._padded_to)
        self._exact = functools.lru_cache(_MAX_GRAPHS)(self._exactly_for)
        self.graph_for(trace.counts, None)  # which refuses a constant of over 32 bits
        arguments = list(self._module.graph.find_nodes(op="placeholder"))[len(self.state) : -1]
        self.argument_shapes = [
            node.meta["val"].shape if node.users else None for node in arguments
        ]
        self.constants = list(self._module.buffers())
        self._analyze()

    def _analyze(self) -> None:
        trace = self.trace
        outputs: Any = trace.module.graph.output_node().args[0]
        self.result_likes = [node.meta["val"] for node in outputs[: trace.num_results]]
        shapes = enumerate(map(shape_of, self.result_likes))
        self.varying_results = {at: shape for at, shape in shapes if any(map(varies, shape))}
        """The shapes of those that come padded, by position."""
        written = dict(enumerate(trace.written, trace.num_results))
        self.written_by_host = {n: x for n, x in written.items() if n in self.host_outputs}
        self.written_by_devices = {n: x for n, x in written.items() if n not in self.host_outputs}
        self.positions = {id(tensor): position for position, tensor in enumerate(self.state)}
        self.position_weights = {
            number: [self.positions[id(weights)] for weights in site.position_weights.values()]
            for number, site in enumerate(self.sites)
            if site.position_weights is not None
        }
        reached = set(map(id, trace.parameters_behind(outputs[0]) if trace.has_result else ()))
        self.reached = {name: x for name, x in trace.state.items() if id(x) in reached}
        """The dense state that the loss passes a gradient to."""
        self.learning = trace.sites_behind(outputs[0]) if trace.has_result else []
        """The sites that it passes a gradient to."""
        others = [owner for owner, _ in trace.ranked.values()]
        others += [whole.collection for whole in trace.wholes.values()]
        self.collections = list(dict.fromkeys((*(site.collection for site in self.sites), *others)))
        self.reached_tables: dict[TableOwner, dict[str, TableParameter]] = defaultdict(dict)
        for site in (self.sites[number] for number in self.learning):
            weights = site.collection.table_parameters()
            self.reached_tables[site.collection] |= {
                t: weights[t] for t in site.query.features_by_table
            }
        for collection, weight, _ in map(trace.wholes.__getitem__, trace.learning_wholes):
            self.reached_tables[collection][weight.table] = weight
        tables = (weight for own in self.reached_tables.values() for weight in own.values())
        self.trainees_key = trace.ranks_for_loss, *map(id, (*self.reached.values(), *tables))
        """Equal for towers that train the same things."""

    @functools.cached_property
    def digest(self) -> int:
        """Equal in processes that have captured the same model for the same shapes."""
        return zlib.crc32(f"{self._module.code} {self.argument_shapes}".encode())

    def is_on_tpu_device(self) -> bool:
        """Whether the model is on "tpu", where its results then go."""
        first = next(iter(self.trace.state.values()), None)
        with without_torch_function():
            if first is not None and is_on_device(first):
                return True
        return bool(self.collections) and self.collections[0].device.type == "tpu"

    def shipped(self, host: Host) -> dict[str, torch.Tensor]:
        """The host's values that the graph reads."""
        return {name: host.get(read) for name, read in self._reads.items()}

    def line_reading(self, source: int | str) -> str:
        """A remark on the first use of a tensor argument, by position, or of a host's value."""
        graph = self._module.graph
        nodes: dict[object, Any] = dict(
            enumerate(list(graph.find_nodes(op="placeholder"))[len(self.state) :])
        )
        nodes |= {n.args[1]: n for n in graph.find_nodes(op="call_function", target=external)}
        return line_of(next(iter(nodes[source].users)))

    def check_ranking(self) -> None:
        if self.trace.ranks_for_loss:
            raise NotImplementedError(
                "In a compiled step the scores of top_k have no gradient, and the loss needs one. "
                "Detach them, compute queries @ weight.T, or train eagerly."
            )

    def check_loss(self) -> None:
        loss = self.result_likes[0]
        if 0 in self.varying_results or loss.numel() != 1:
            raise ValueError(
                "To train, the model's output or its first element must be the loss, one number, "
                f"but it has shape {tuple(loss.shape)}. Pass loss_fn=, wrap the model as DLRMTrain "
                "does, or call model.eval() to predict."
            )

    def graph_for(self, counts: Counts, compile_key: Hashable) -> Graph:
        """The graph for a batch with these sizes. See `TowerCapacities.fit`."""
        needs = {size: evaluate(size, counts) for size in self._sizes}
        if self.obstacle is None and min(needs.values(), default=0) >= 0:
            return self._padded(self._capacities.fit(needs, compile_key))
        return self._exact(tuple(counts[symbol] for symbol in self._symbols))

    def _padded_to(self, capacities: tuple[tuple[Size, int], ...]) -> Graph:
        return Graph(self._module, Layout(dict(capacities)) if self._symbols else None)

    def _exactly_for(self, counts: tuple[int, ...]) -> Graph:
        return Graph(self._module, Layout(counts=dict(zip(self._symbols, counts, strict=True))))

    def packed_numbers(self, counts: Counts) -> dict[str, np.ndarray]:
        """The sizes and what the model computes from them, as external values."""
        values = {name: [evaluate(n, counts) for n in own] for name, own in self._numbers.items()}
        for size, number in zip(self._numbers[_INTEGERS], values[_INTEGERS], strict=True):
            if abs(number) >= 2**31:
                uses = (n for n in self._module.graph.nodes if size in varying_sizes([n])[1])
                line = "".join(map(line_of, itertools.islice(uses, 1)))
                raise OverflowError(
                    f"The model computes {number} from a size and uses it{line}, but the "
                    "devices' integers have 32 bits. Convert it with float() first."
                )
        dtypes = {_FLOATS: np.float32, _INTEGERS: np.int32}
        return {name: np.array(own, dtypes[name]) for name, own in values.items() if own}

    def unpacked_numbers(self, externals: Mapping[str, Any]) -> dict[Size, Any]:
        named = self._numbers.items()
        return {size: externals[name][at] for name, own in named for at, size in enumerate(own)}

    def why_sizes_matter(self) -> str:
        if self.obstacle is None:
            return "a batch outgrew its buffers"
        line = line_of(self.obstacle)
        return f"a size changed, and padding could reach {self.obstacle.target}{line}"
