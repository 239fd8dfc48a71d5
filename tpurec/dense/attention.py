"""Finds attention in a graph, however the model has written it.

Attention is a batched product of queries and keys, operators that keep each query's scores apart,
and a product with values. Masks and biases that have an element for each score belong to it too.
"""

import math
import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tpurec.compat.symbols import Size
from tpurec.dense.lowerings import jagged
from tpurec.dense.markers import is_random
from tpurec.dense.padding import labels as labelling
from tpurec.dense.padding.labels import argument, kind_of, labels_of
from tpurec.dense.padding.sizes import node_shape, operands_of, quotient, varies

aten = torch.ops.aten

SAMPLE, QUERY, KEY = ROLES = "sample", "query", "key"


class Place(NamedTuple):
    """Where samples, queries or keys run in a tensor: along `dim`, inside `outer` larger steps."""

    role: str
    dim: int
    outer: Size = 1


class Use(NamedTuple):
    """A node, as attention takes it. A mask and its transpose may be two uses of one node."""

    node: Node
    places: frozenset[Place]


class Attention(NamedTuple):
    """The part of a graph that `result` can be computed from, one block of scores at a time.

    Args:
        sizes: how many there are of each role along which blocks may be cut.
        steps: what is computed for each block, in order, with its tensor operands.
        inputs: what is computed whole, beforehand.
        offsets: by role, those of a jagged tensor. Past its lengths, queries go unused and values
            are zeros.
    """

    result: Use
    scores: Node
    sizes: dict[str, Size]
    steps: dict[Use, list[Use]]
    inputs: list[Use]
    offsets: dict[str, Node]


def find_attention(nodes: Sequence[Node]) -> Iterator[Attention]:
    """`nodes` are those of a graph that are live."""
    live = set(nodes)
    for product in (node for node in nodes if node.target is aten.bmm.default):
        chain = [product]
        while len(users := _users(chain[-1], live)) == 1 and _only_moves(users[0]):
            chain.append(users[0])
        found = (_Search(live, product, result).run() for result in reversed(chain))
        if attention := next(filter(None, found), None):
            yield attention


def _users(node: Node, live: Container[Node]) -> list[Node]:
    return [user for user in node.users if user in live]


def _only_moves(node: Node) -> bool:
    return node.target in labelling.RESHAPES or kind_of(node) in (
        aten.permute,
        aten.clone,
        aten.expand,
        aten.alias,
    )


class _Search:
    """Follows the three roles from a result back through a graph."""

    def __init__(self, live: Container[Node], product: Node, result: Node) -> None:
        self._live, self._product, self._result = live, product, result
        _, queries, keys = node_shape(operands_of(product)[0])
        self._sizes = {QUERY: queries, KEY: keys}
        self._steps: dict[Use, list[Use]] = {}
        self._inputs: dict[Use, None] = {}
        self._has_keys_apart = True

    def run(self) -> Attention | None:
        """With the result's first axis for the samples, if they can be followed, or without."""
        shape = node_shape(self._result)
        if 1 in self._sizes.values() or 0 in shape:
            return None
        dims = [dim for dim, size in enumerate(shape) if size == self._sizes[QUERY]]
        for has_samples in (True, False) if shape and not varies(shape[0]) else (False,):
            for dim in dims:
                places = {Place(QUERY, dim)}
                if has_samples and dim and shape[0] > 1:
                    self._sizes[SAMPLE] = shape[0]
                    places.add(Place(SAMPLE, 0))
                elif has_samples:
                    continue
                if found := self._from(Use(self._result, frozenset(places))):
                    return found
                self._sizes.pop(SAMPLE, None)
        return None

    def _from(self, result: Use) -> Attention | None:
        self._steps, self._inputs, self._has_keys_apart = {}, {}, True
        tail, use = {}, result
        while use.node is not self._product:
            if (operands := self._operands(use)) is None:
                return None
            tail[use], (use,) = operands, operands
        if Place(QUERY, 1) not in use.places or any(place.dim == 2 for place in use.places):
            return None
        if (operands := self._operands(use)) is None:
            return None
        weights, values = (
            own._replace(places=own.places | {Place(KEY, dim)})
            for own, dim in zip(operands, (2, 1), strict=True)
        )
        self._visit(weights)
        self._inputs[values] = None
        self._steps |= {use: [weights, values], **dict(reversed(tail.items()))}
        scores = [own.node for own in self._steps if own.node.target is aten.bmm.default][:-1]
        if not scores or not self._is_private({*scores}):
            return None
        sizes = {role: n for role, n in self._sizes.items() if role != KEY or self._has_keys_apart}
        offsets = {QUERY: self._query_offsets(result), KEY: self._key_offsets(values)}
        known = {role: node for role, node in offsets.items() if node and role in sizes}
        return Attention(result, scores[0], sizes, self._steps, list(self._inputs), known)

    def _visit(self, use: Use) -> None:
        if use in self._steps or use in self._inputs:
            return
        is_of_scores = {QUERY, KEY} <= {place.role for place in use.places}
        if not is_of_scores or (operands := self._operands(use)) is None:
            self._inputs[use] = None
            return
        for operand in operands:
            self._visit(operand)
        self._steps[use] = operands

    def _operands(self, use: Use) -> list[Use] | None:
        """None unless a block of the node follows from blocks of its operands."""
        node, places = use
        operands = operands_of(node)
        if node.op != "call_function" or not hasattr(node.target, "tags"):
            is_item = (
                node.target is operator.getitem and kind_of(operands[0]) is aten.native_dropout
            )
            return [Use(operands[0], places)] if is_item else None
        if node.target in labelling.RESHAPES:
            found = [
                self._in_shape(own, node_shape(node), node_shape(operands[0])) for own in places
            ]
            return None if None in found else [Use(operands[0], frozenset(filter(None, found)))]
        if (labels := labels_of(node)) is None or kind_of(node) is aten.gather:
            return None
        followed = {label for own in labels.operands for label in own}
        may_spread = labelling.is_elementwise(node) or kind_of(node) in (
            aten.expand,
            *labelling.FACTORIES,
        )
        if any(place.dim not in followed for place in places) and not may_spread:
            return None
        mixed = {place.role for place in places if place.dim in labels.across}
        if mixed - {KEY}:
            return None
        self._has_keys_apart &= not mixed
        return [
            Use(
                operand, frozenset(p._replace(dim=own.index(p.dim)) for p in places if p.dim in own)
            )
            for operand, own in zip(operands, labels.operands, strict=True)
        ]

    def _in_shape(self, place: Place, old: Sequence[Size], new: Sequence[Size]) -> Place | None:
        outer = math.prod(old[: place.dim]) * place.outer
        for dim, size in enumerate(new):
            if quotient(size, outer * self._sizes[place.role]) is not None:
                return Place(place.role, dim, outer)
            if (outer := quotient(outer, size)) is None:
                return None
        return None

    def _is_private(self, scores: set[Node]) -> bool:
        """Whether nothing else needs the scores, or the random numbers that each block draws."""
        nodes = [use.node for use in self._steps]
        if any(is_random(node) and nodes.count(node) > 1 for node in nodes):
            return False
        if any(is_random(use.node) and len(use.places) < len(self._sizes) for use in self._steps):
            return False  # samples that share them could fall in different blocks
        for node in nodes[:-1]:
            if node in scores or is_random(node) or not scores.isdisjoint(node.all_input_nodes):
                scores.add(node)
                if any(user not in nodes for user in _users(node, self._live)):
                    return False
        return scores.isdisjoint(use.node for use in self._inputs)

    def _query_offsets(self, result: Use) -> Node | None:
        users: Any = _users(result.node, self._live)
        if len(users) > 1 or kind_of(users[0]) not in jagged.TO_JAGGED:
            return None
        return self._offsets(users[0], result, QUERY)

    def _key_offsets(self, values: Use) -> Node | None:
        while _only_moves(values.node) and (operands := self._operands(values)):
            (values,) = operands
        if kind_of(values.node) not in jagged.TO_PADDED or argument(values.node, "padding_value"):
            return None
        return self._offsets(values.node, values, KEY)

    def _offsets(self, converter: Node, dense: Use, role: str) -> Node | None:
        _, offsets, *deeper = operands_of(converter)
        fits = dense.places == {Place(SAMPLE, 0), Place(role, 1)} and not deeper
        fits = fits and node_shape(dense.node)[:2] == (self._sizes[SAMPLE], self._sizes[role])
        return offsets if fits and offsets < self._result else None
