"""Runs one of AOTAutograd's graphs as XLA programs, with the work on ids between them.

Lookups are programs of their own. What computes with integers or in float64, or has a size that
depends on data, is left to torch: it needs 64 bits, or would compile anew for each batch.
"""

import logging
import operator
from collections import defaultdict
from typing import Any

import torch
from jax.sharding import Mesh
from sympy import Symbol
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    statically_known_true,
)

from tpurec.backend.segment import Segment, call_node
from tpurec.compat.pytree import tree_leaves
from tpurec.dense.lowerings.overflow import GROWING
from tpurec.modules.lookup.custom_op import OPERATORS

_log = logging.getLogger("tpurec")


class Stages:
    """A graph, cut into stages that torch and XLA run in turn."""

    def __init__(self, module: GraphModule, mesh: Mesh, jagged: set[Symbol]) -> None:
        """`jagged` holds the symbols for numbers of ids, which backward learns from forward."""
        for node in module.graph.find_nodes(op="call_function", target=OPERATORS[0]):
            batch_size = _symbols(node.args[-2])
            jagged |= _symbols([node, node.args[2]]) - batch_size
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._outputs = module.graph.output_node().args[0]
        self._constants = {
            node: operator.attrgetter(str(node.target))(module)
            for node in module.graph.find_nodes(op="get_attr")
        }
        # Even stages are torch's and odd ones XLA's. Each node joins the first that it can.
        numbers: dict[Node, int] = defaultdict(int)
        stages: dict[int, list[Node]] = defaultdict(list)
        for node in module.graph.nodes:
            if node.op == "call_function":
                earliest = max((numbers[source] for source in node.all_input_nodes), default=0)
                numbers[node] = earliest + (earliest % 2 == _is_for_torch(node, earliest, jagged))
                stages[numbers[node]].append(node)
        self._stages = [
            Segment(nodes, mesh) if number % 2 else nodes
            for number, nodes in sorted(stages.items())
        ]
        calls = (node for nodes in stages.values() for node in nodes)
        if left := {str(node.target) for node in calls if _computes_on_jagged_rows(node, jagged)}:
            _log.info("Left to torch, since their sizes depend on data: %s.", sorted(left))

    def __call__(self, *inputs: object) -> object:
        values: dict[Node, Any] = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for stage in self._stages:
            if isinstance(stage, Segment):
                values |= stage(values)
            else:
                for node in stage:
                    values[node] = call_node(node, values)
        return torch.fx.map_arg(self._outputs, values.__getitem__)


def _values(*nodes: Node) -> list[Any]:
    return tree_leaves([node.meta.get("val") for node in nodes])


def _tensors(*nodes: Node) -> list[torch.Tensor]:
    return [value for value in _values(*nodes) if isinstance(value, torch.Tensor)]


def _is_for_torch(node: Node, earliest: int, jagged: set[Symbol]) -> bool:
    if node.target is operator.getitem:
        return earliest % 2 == 0
    if node.target in OPERATORS or not _tensors(node) or _depends_on_data(node, jagged):
        return True
    if _needs_64_bits(node):
        return True
    # Nor is a program worth starting for a single number.
    has_floats = any(
        x.is_floating_point() and not statically_known_true(x.numel() <= 1)
        for x in _tensors(node, *node.all_input_nodes)
    )
    return not has_floats and earliest % 2 == 0


def _needs_64_bits(node: Node) -> bool:
    """Float64, and int64 where it is a number. As an index it fits, or is refused."""
    results, operands = (
        {x.dtype for x in _tensors(*own)} for own in ([node], node.all_input_nodes)
    )
    if torch.float64 in results | operands:
        return True
    if torch.int64 in results:
        return node.target in GROWING or not any(dtype.is_floating_point for dtype in operands)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return torch.int64 in operands and (is_pointwise or node.target in GROWING)


def _symbols(arguments: object) -> set[Symbol]:
    nodes = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]
    return set(free_symbols([value for value in _values(*nodes) if value is not None]))


def _depends_on_data(node: Node, jagged: set[Symbol]) -> bool:
    # After a graph break, a number of ids looks like any dynamic size but for FBGEMM's use of it.
    is_fbgemm = getattr(node.target, "namespace", "") == "fbgemm"
    symbols = _symbols([node, *node.all_input_nodes])
    return any(is_fbgemm or symbol in jagged or free_unbacked_symbols(symbol) for symbol in symbols)


def _computes_on_jagged_rows(node: Node, jagged: set[Symbol]) -> bool:
    if node.target in (operator.getitem, *OPERATORS) or not _depends_on_data(node, jagged):
        return False
    return any(tensor.is_floating_point() for tensor in _tensors(node))
