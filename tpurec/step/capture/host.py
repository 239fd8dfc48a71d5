"""What a tower needs that the host computes before each step: ids, lengths, and decisions.

Whatever depends only on a step's arguments and on buffers can be run by torch ahead of the
program, at its true size and in 64 bits.
"""

import contextlib
import enum
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.fx import Node

from tpurec.dense.markers import external
from tpurec.step.arguments import Leaf
from tpurec.tensors.staging import to_host

HostFn = Callable[["Host"], Any]

Inputs = Mapping[Node, int | torch.Tensor]
"""A graph's inputs that the host knows: a leaf of the arguments by its index, or a buffer."""


class NotOnHostError(NotImplementedError):
    """An error for a value that only the devices can compute."""


class Sources(enum.Flag):
    """What a node's value depends on."""

    NONE = 0
    BUFFERS = enum.auto()
    ARGUMENTS = enum.auto()
    DEVICES = enum.auto()  # parameters, looked-up rows or random numbers


def sources_of(
    node: Node, known: dict[Node, Sources], inputs: Inputs | None = None, reads: Container[str] = ()
) -> Sources:
    """`known` holds the answers so far. `inputs` and `reads` are a `Host`'s."""
    for one in _missing(node, known):
        if one.op == "placeholder" and one in (inputs or {}):
            is_leaf = isinstance((inputs or {})[one], int)
            known[one] = Sources.ARGUMENTS if is_leaf else Sources.BUFFERS
        elif one.target is external and one.args[1] in reads:
            known[one] = Sources.ARGUMENTS
        elif one.op == "placeholder" or one.target is external or _is_random(one):
            known[one] = Sources.DEVICES
        else:
            known[one] = Sources.NONE
            for source in one.all_input_nodes:
                known[one] |= known[source]
    return known[node]


class Host:
    """The values of one call."""

    def __init__(
        self, leaves: list[Leaf], inputs: Inputs, constants: object, reads: dict[str, HostFn]
    ) -> None:
        self.leaves, self._inputs, self._constants, self._reads = leaves, inputs, constants, reads
        self._known: dict[object, Any] = {}
        self.has_read_buffers = False

    def get(self, read: HostFn) -> Any:
        if read not in self._known:
            self._known[read] = read(self)
        return self._known[read]

    def value(self, node: Node) -> Any:
        # Ctrl-C could leave a mode switched off, so none is touched without need.
        is_casting = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_casting else contextlib.nullcontext():
            for one in _missing(node, self._known):
                value: Any = self._compute(one)
                self._known[one] = value.detach() if getattr(value, "requires_grad", 0) else value
        return self._known[node]

    def _compute(self, node: Any) -> object:
        if node.op == "get_attr":
            return getattr(self._constants, node.target)
        if node.op == "placeholder":
            if node not in self._inputs:
                raise NotOnHostError("a parameter")
            if isinstance(source := self._inputs[node], int):
                return self.leaves[source]
            self.has_read_buffers = True
            return to_host(source)
        if node.target is external:
            if node.args[1] not in self._reads:
                raise NotOnHostError("looked-up rows")
            return self.get(self._reads[node.args[1]])
        if _is_random(node):
            raise NotOnHostError("random numbers")
        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._known.__getitem__)
        return node.target(*args, **kwargs)


def _missing(node: Node, known: Container[Any]) -> list[Node]:
    """The node and those that it follows from, in order, apart from the known ones."""
    missing, stack = set(), [node]
    while stack:
        top = stack.pop()
        if top not in known and top not in missing:
            missing.add(top)
            stack += [] if top.target is external else top.all_input_nodes
    return sorted(missing)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
