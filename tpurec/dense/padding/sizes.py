"""Arithmetic on the symbolic shapes of a graph's nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from tpurec.compat.pytree import tree_leaves
from tpurec.compat.symbols import SYMBOLIC, Size, expression

_ARITHMETIC = {getattr(torch.ops.aten, name) for name in ("add", "sub", "rsub", "mul", "div")}


def number(*_: object) -> None:
    """The target of a node that is a symbolic number. The host computes it from its expression."""


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def is_varying_number(node: Node) -> bool:
    return is_number(node) and varies(expression(node.meta["val"]))


def detach_numbers(graph: Graph) -> None:
    """So that a tensor is not computed, or taken to have a gradient, for its shape alone."""
    for node in filter(is_number, graph.nodes):
        node.target, node.args, node.kwargs = number, (str(node.meta["val"]),), {}


def with_float_numbers(graph: Graph) -> None:
    """A whole number that only meets floats becomes one, and so may pass 32 bits."""
    for node in graph.nodes:
        is_arithmetic = getattr(node.target, "overloadpacket", None) in _ARITHMETIC
        if is_arithmetic and results_of(node)[0].is_floating_point():
            for own in filter(is_varying_number, node.all_input_nodes):
                with graph.inserting_before(node):
                    node.replace_input_with(own, as_float := graph.call_function(number))
                as_float.meta["val"] = torch.sym_float(own.meta["val"])


def varies(size: Size) -> bool:
    return isinstance(size, sympy.Basic)


def shape_of(tensor: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(expression, tensor.shape))


def results_of(node: Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def node_shape(node: Node) -> tuple[Size, ...]:
    """That of its first result."""
    return shape_of(results_of(node)[0])


def operands_of(node: Node) -> list[Node]:
    """Its tensor arguments in order, with repeats."""
    found: list[Any] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return [own for own in found if not is_number(own)]


def has_varying_size(node: Node) -> bool:
    """Whether its operands, its results or its other arguments have one."""
    nodes = (node, *node.all_input_nodes)
    sizes = (size for own in nodes for x in results_of(own) for size in shape_of(x))
    return any(map(is_varying_number, nodes)) or any(map(varies, sizes))


@functools.lru_cache(maxsize=4096)
def factors(size: Size) -> tuple[int, tuple[Size, ...]]:
    """A whole number and the irreducible expressions, with repeats, whose product it is."""
    if not varies(size):
        return size, ()
    whole, powers = sympy.factor_list(size)
    if whole < 0 or not whole.is_Integer:
        return 1, (size,)
    return int(whole), tuple(factor for factor, power in powers for _ in range(power))


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is whole, whatever the symbols' values."""
    if not varies(size) and not varies(divisor):
        return None if not divisor or size % divisor else size // divisor
    above, below = sympy.cancel(sympy.sympify(size) / divisor).as_numer_denom()
    return None if below != 1 else above if above.free_symbols else int(above)


def varying_sizes(nodes: Sequence[Node]) -> tuple[list[Size], list[Size]]:
    """The irreducible sizes of these nodes' tensors, and the numbers that they compute with."""
    sizes = (size for node in nodes for x in results_of(node) for size in shape_of(x))
    given = (own for node in nodes for own in (*node.args, *node.kwargs.values()))
    numbers = (own for own in given if isinstance(own, Node) and is_varying_number(own))
    return (
        list(dict.fromkeys(part for size in sizes for part in factors(size)[1])),
        list(dict.fromkeys(expression(node.meta["val"]) for node in numbers)),
    )
