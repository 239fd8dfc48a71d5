"""A model without its lookups, captured for one shape of input and any number of ids."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from sympy import Symbol
from torch.fx.experimental.symbolic_shapes import free_symbols

from tpurec.compat.fields import without_torch_function
from tpurec.dense.graph import Graph, live_nodes, source_line
from tpurec.dense.markers import external
from tpurec.dense.padding import Sizes, find_obstacle, length_of, with_sizes
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.modules.sharding.discovery import TableOwner
from tpurec.step.capture.division import Division
from tpurec.step.capture.host import Host
from tpurec.step.capture.trace import Trace
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter

_MAX_GRAPHS = 32


class Tower:
    """A trace, made ready for the devices.

    Its graphs take `state`, the tensor arguments and an anchor, in that order. They give the
    result's tensors, then the next values of the buffers that the model writes.

    Args:
        with_integers: the host does the int64 arithmetic that it can, as it does the float64.
    """

    def __init__(self, trace: Trace, with_integers: bool = False) -> None:
        self.trace, self.prelude, self.sites = trace, trace.prelude, trace.sites
        self._sizes, self.clip_sizes = Capacities(1.25), Capacities(1.25)
        division = Division(trace, with_integers)
        self._module, self.state = division.module, division.state
        self.host_outputs, self.reads_samples = division.host_outputs, division.reads_samples
        self.rounds_at = division.rounds_at
        self.can_widen = division.has_integers_to_take
        """Whether a tower `with_integers` would differ."""
        live = live_nodes(self._module.graph)
        reading = (node for node in live if node.target is not torch.ops.aten.sym_size.int)
        sources = (source for node in reading for source in node.all_input_nodes)
        used = {node.args[1] for node in sources if node.target is external}
        self._reads = {name: read for name, read in division.reads.items() if name in used}
        self.symbols = {
            symbol
            for node in live
            if "val" in node.meta
            for symbol in free_symbols(node.meta["val"])
        }
        self.obstacle = find_obstacle(self._module) if self.symbols else None
        self.sized = functools.lru_cache(_MAX_GRAPHS)(self._sized)
        self.graph_for(trace.counts, None)  # which refuses operators that have no lowering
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
        self.result_lengths = list(map(length_of, self.result_likes))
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
        ranked = (owner for owner, _ in trace.ranked.values())
        self.collections = list(dict.fromkeys((*(site.collection for site in self.sites), *ranked)))
        self.reached_tables: dict[TableOwner, dict[str, TableParameter]] = defaultdict(dict)
        for site in (self.sites[number] for number in self.learning):
            weights = site.collection.table_parameters()
            self.reached_tables[site.collection] |= {
                t: weights[t] for t in site.query.features_by_table
            }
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
        return source_line(next(iter(nodes[source].users)).meta.get("caller", ()))

    def check_ranking(self) -> None:
        if self.trace.ranks_for_loss:
            raise NotImplementedError(
                "In a compiled step the scores of top_k have no gradient, and the loss needs one. "
                "Detach them, compute queries @ weight.T, or train eagerly."
            )

    def check_loss(self) -> None:
        loss = self.result_likes[0]
        if self.result_lengths[0] is not None or loss.numel() != 1:
            raise ValueError(
                "To train, the model's output or its first element must be the loss, one number, "
                f"but it has shape {tuple(loss.shape)}. Pass loss_fn=, wrap the model as DLRMTrain "
                "does, or call model.eval() to predict."
            )

    def graph_for(self, counts: Sizes, compile_key: Hashable) -> Graph:
        """The graph for a batch with these numbers of ids. See `Capacities.fit_all`."""
        sizes = {symbol: count for symbol, count in counts.items() if symbol in self.symbols}
        if sizes and self.obstacle is None:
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
