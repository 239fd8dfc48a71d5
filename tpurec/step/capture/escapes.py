"""Tensors that a model makes while it is captured, and keeps: in a cache, a log or a hook's list.

They have no values. A constant, such as a mask, is given its own at once. Any other becomes a
result of the program, which can then serve only that one call.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tpurec.compat.pytree import tree_leaves
from tpurec.compat.tracing import is_traced, make_real
from tpurec.dense.capture import Stack
from tpurec.dense.markers import node_of
from tpurec.step.capture.host import Host, Sources, sources_of


class Kept(NamedTuple):
    """A traced tensor, its node, and the lines that made it."""

    reference: weakref.ref[torch.Tensor]
    node: Node
    stack: Stack


class Escapes:
    """The tensors of one capture, held weakly, so that those which outlive it can be told."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], Stack]] = {}
        self._found: list[Kept] = []

    def note(self, result: object, stack: Stack) -> None:
        for tensor in filter(is_traced, tree_leaves(result)):
            known = self._made.get(id(tensor))
            if known is None or known[0]() is not tensor:
                self._made[id(tensor)] = weakref.ref(tensor), stack

    def find_nodes(self) -> None:
        """Call when the model has returned or raised, before the capture ends."""
        for reference, stack in self._made.values():
            if (tensor := reference()) is not None:
                self._found.append(Kept(reference, node_of(tensor), stack))

    def fill_constants(self, constants: object) -> None:
        """Call after the capture. `constants` holds those that the graph reads."""
        host, known = Host([], {}, constants, {}), {}  # type: ignore[var-annotated]
        for reference, node, _ in self._found:
            if (tensor := reference()) is not None and sources_of(node, known) is Sources.NONE:
                make_real(tensor, host.value(node).clone())

    def the_rest(self) -> list[Kept]:
        if any(is_traced(one.reference()) for one in self._found):
            gc.collect()
        return [one for one in self._found if is_traced(one.reference())]


def fill(kept: Iterable[Kept], values: Iterable[Any]) -> None:
    for (reference, *_), value in zip(kept, values, strict=True):
        if (tensor := reference()) is not None and is_traced(tensor):
            make_real(tensor, value.clone())
