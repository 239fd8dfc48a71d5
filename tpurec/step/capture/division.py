"""Divides a traced graph between the host, which has 64 bits, and the devices, which have 32.

The host takes all float64 arithmetic that follows from the arguments, the buffers and constants.
It takes such int64 arithmetic too, once that has been seen to need more than 32 bits.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tpurec.compat.pytree import tree_leaves
from tpurec.dense.graph import live_nodes
from tpurec.dense.lowerings.overflow import has_large_number
from tpurec.dense.markers import external
from tpurec.step.capture.host import Host, HostFn, Sources, is_drawn_on_host, sources_of
from tpurec.step.capture.trace import Trace
from tpurec.tensors.conversion import jax_dtype

aten = torch.ops.aten


class Division:
    """The devices' graph, in `module`, and what the host computes for it and beside it.

    Its inputs are `state`, which has only what it reads, the tensor arguments and an anchor. Its
    outputs are the trace's, with None for those in `host_outputs`.
    """

    def __init__(self, trace: Trace, with_integers: bool) -> None:
        self._trace, self._known = trace, dict[Node, Sources]()
        self.reads = dict(trace.prelude.reads)
        self.host_outputs = dict(trace.result_features)
        self.reads_samples = trace.prelude.reads_samples or bool(self.host_outputs)
        *nodes, output = live_nodes(trace.module.graph)
        on_host = [node for node in nodes if Sources.DEVICES not in self._sources(node)]
        integers = [node for node in on_host if torch.int64 in _dtypes_around(node)]
        with_integers = with_integers or any(map(self._has_large_number, integers))
        self.has_integers_to_take = bool(integers) and not with_integers
        wide = {torch.float64, torch.int64} if with_integers else {torch.float64}
        self._wide = {dtype for dtype in wide if jax_dtype(dtype).itemsize < dtype.itemsize}
        self._taken: set[Node] = set()
        for node in filter(self._is_for_host, on_host):  # which looks at those taken so far
            self._taken.add(node)
        self._build(nodes, output)
        rounding = filter(_computes_in_float64, self.module.graph.nodes)
        self.rounds_at = next(rounding, None) if torch.float64 in self._wide else None
        """The first node that the devices compute in float32, where torch would in float64."""

    def _sources(self, node: Node) -> Sources:
        return sources_of(node, self._known, self._trace.prelude.inputs, self._trace.prelude.reads)

    def _has_large_number(self, node: Node) -> bool:
        if node.op == "get_attr":
            constant = getattr(self._trace.module, str(node.target))
            return bool((constant != constant.int()).any())
        numbers = [x for x in node.args if not isinstance(x, Node)]
        return has_large_number(node.target, numbers, node.kwargs)

    def _is_for_host(self, node: Node) -> bool:
        if node.op != "call_function" or node.target is external or not _dtypes(node):
            return False
        if is_drawn_on_host(node):
            return True
        if node.target is operator.getitem:
            return node.args[0] in self._taken
        is_argument = any(source.op == "placeholder" for source in node.all_input_nodes)
        if is_argument and _only_rounds(node):  # as sending it does
            return False
        return not self._wide.isdisjoint(_dtypes_around(node))

    def _build(self, nodes: list[Node], output: Node) -> None:
        self._graph, self._constants = Graph(), dict[str, torch.Tensor]()
        placeholders = self._trace.prelude.placeholders
        self._copies: dict[Any, Node] = {node: self._graph.node_copy(node) for node in placeholders}
        self._anchor = self._copies[placeholders[-1]]
        for node in nodes:
            if node.op == "get_attr":
                self._constants[str(node.target)] = getattr(self._trace.module, str(node.target))
            if node not in self._copies and node not in self._taken:
                self._copies[node] = self._graph.node_copy(node, functools.partial(self._for, node))
        results: list[Node | None] = []
        for position, node in enumerate(tree_leaves(output.args[0])):
            is_wide = self._is_wide_on_host(node) and position not in self.host_outputs
            if is_wide:
                self.host_outputs[position] = self._reading(node, None, copy=True)
            results.append(None if position in self.host_outputs else self._for(output, node))
        self._graph.output(results)
        weights = (x for site in self._trace.sites for x in (site.position_weights or {}).values())
        written = enumerate(self._trace.written, self._trace.num_results)
        kept = (tensor for position, tensor in written if position not in self.host_outputs)
        needed, live = set(map(id, (*weights, *kept))), set(live_nodes(self._graph))
        self.state = []
        for node, tensor in zip(placeholders, self._trace.state.values(), strict=False):
            if self._copies[node] in live or id(tensor) in needed:
                self.state.append(tensor)
                live.add(self._copies[node])
        unused = {self._copies[node] for node in placeholders[: len(self._trace.state)]} - live
        for node in reversed(self._graph.nodes):
            if node in unused or (node not in live and node.op != "placeholder"):
                self._graph.erase_node(node)
        self.module = GraphModule(self._constants, self._graph)

    def _is_wide_on_host(self, node: Node) -> bool:
        is_wide = not self._wide.isdisjoint(_dtypes(node))
        return is_wide and Sources.DEVICES not in self._sources(node)

    def _for(self, user: Node, node: Node) -> Node:
        """What stands for `node` among the operands of `user` on the devices."""
        dtype, (*results,) = None, _dtypes(user)
        is_promoted = torch.Tag.pointwise in getattr(user.target, "tags", ())
        is_promoted |= user.target is aten.cat.default
        if is_promoted and _dtypes(node) == {torch.int64} and self._is_wide_on_host(node):
            dtype = results[0] if results and results[0].is_floating_point else None
        if node not in self._taken and dtype is None:
            return self._copies[node]
        if (node, dtype) not in self._copies:
            self._copies[node, dtype] = self._send(node, dtype)
        return self._copies[node, dtype]

    def _send(self, node: Node, dtype: torch.dtype | None) -> Node:
        like, read = node.meta["val"], self._reading(node, dtype)
        if dtype is not None:
            with like.fake_mode:
                like = like.to(dtype)
        if self._sources(node) is Sources.NONE:
            name = f"constant_{len(self._constants)}"
            self._constants[name] = read(Host([], {}, self._trace.prelude.root, {}))
            sent = self._graph.get_attr(name)
        else:
            self.reads[name := f"host value {len(self.reads)}"] = read
            sent = self._graph.call_function(external, (self._anchor, name, [], like.dtype))
        sent.meta.update(node.meta, val=like)
        return sent

    def _reading(self, node: Node, dtype: torch.dtype | None, copy: bool = False) -> HostFn:
        self.reads_samples |= Sources.ARGUMENTS in self._sources(node)
        return lambda host: host.value(node).to(dtype=dtype, copy=copy)


def _dtypes(*nodes: Node) -> set[torch.dtype]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return {value.dtype for value in values if isinstance(value, torch.Tensor)}


def _dtypes_around(node: Node) -> set[torch.dtype]:
    return _dtypes(node, *node.all_input_nodes)


def _only_rounds(node: Node) -> bool:
    is_cast = node.target is aten._to_copy.default and _dtypes(node) == {torch.float32}
    return is_cast and torch.float64 in _dtypes_around(node)


def _computes_in_float64(node: Node) -> bool:
    computes = node.op == "call_function" and node.target is not external and bool(_dtypes(node))
    return computes and torch.float64 in _dtypes_around(node) and not _only_rounds(node)
