"""What a tower needs that the host computes before each step: ids, lengths, and decisions.

Whatever depends only on a step's arguments and on buffers can be run by torch ahead of the
program, at its true size and in 64 bits. So can the random draws that it needs.
"""

import contextlib
import enum
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.fx import Node

from tpurec.compat.fields import schema
from tpurec.compat.symbols import Size, evaluate, first_expression
from tpurec.dense.markers import external, is_random
from tpurec.dense.padding.labels import kind_of
from tpurec.dense.padding.sizes import is_number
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
    node: Node,
    known: dict[Node, Sources],
    inputs: Inputs | None = None,
    reads: Container[str] = (),
    may_draw: bool = False,
) -> Sources:
    """`known` holds the answers so far. `inputs` and `reads` are a `Host`'s.

    With `may_draw`, the answer is as it would be after `draw_on_host`.
    """
    for one in _missing(node, known):
        is_drawn = is_drawn_on_host(one) or (may_draw and _takes_generator(one))
        is_left_to_devices = is_random(one) and not is_drawn
        if one.op == "placeholder" and one in (inputs or {}):
            is_leaf = isinstance((inputs or {})[one], int)
            known[one] = Sources.ARGUMENTS if is_leaf else Sources.BUFFERS
        elif is_number(one) or (one.target is external and one.args[1] in reads):
            known[one] = Sources.ARGUMENTS
        elif one.op == "placeholder" or one.target is external or is_left_to_devices:
            known[one] = Sources.DEVICES
        else:
            known[one] = Sources.ARGUMENTS if is_drawn else Sources.NONE
            for source in one.all_input_nodes:
                known[one] |= known[source]
    return known[node]


def draw_on_host(node: Node) -> None:
    """Leave to the host the random operators that `node` follows from.

    It also takes earlier draws of ids, so that they come in eager mode's order.
    """
    draws = set(filter(_takes_generator, _missing(node, ())))
    if last := max(draws, default=None):
        draws.update(own for own in node.graph.nodes if _draws_ids(own) and own < last)
    for draw in sorted(draws):
        draw.meta.setdefault("earlier draws", list(filter(is_drawn_on_host, node.graph.nodes)))


def is_drawn_on_host(node: Node) -> bool:
    return "earlier draws" in node.meta


def _draws_ids(node: Node) -> bool:
    return kind_of(node) in (torch.ops.aten.randint, torch.ops.aten.randperm)


def _takes_generator(node: Any) -> bool:
    packet = node.target.overloadpacket if is_random(node) else ()
    return any("generator" in str(schema(getattr(packet, name))) for name in packet)


class Draws:
    """One call's random numbers. Torch's own generator moves on only if the call is launched.

    Args:
        seed: one that several processes share. A lone one draws what eager mode would.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed, self._before = seed, torch.get_rng_state()
        self.generator = torch.Generator()
        self.generator.set_state(self._before) if seed is None else self.generator.manual_seed(seed)

    def are_stale(self) -> bool:
        return not torch.equal(self._before, torch.get_rng_state())

    def use_up(self) -> None:
        if self._seed is None:
            torch.set_rng_state(self.generator.get_state())
        else:
            torch.rand((), device="cpu")


class Host:
    """The values of one call. `lengths` gives that of each symbol."""

    def __init__(
        self,
        leaves: list[Leaf],
        inputs: Inputs,
        constants: object,
        reads: dict[str, HostFn],
        lengths: Mapping[str, HostFn] | None = None,
        seed: int | None = None,
    ) -> None:
        self.leaves, self._inputs, self._constants, self._reads = leaves, inputs, constants, reads
        self._known: dict[object, Any] = {}
        self._lengths, self._seed = {} if lengths is None else lengths, seed
        self.has_read_buffers = False
        self.draws: Draws | None = None

    def __getitem__(self, symbol: str) -> int:
        return self.get(self._lengths[symbol])

    def number(self, size: Size) -> Any:
        return evaluate(size, self)  # type: ignore[arg-type]

    def get(self, read: HostFn) -> Any:
        if read not in self._known:
            self._known[read] = read(self)
        return self._known[read]

    def value(self, node: Node) -> Any:
        # Ctrl-C could leave a mode switched off, so none is touched without need.
        is_casting = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_casting else contextlib.nullcontext():
            for one in (own for own in _missing(node, self._known) if own not in self._known):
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
        if is_number(node):
            return self.number(first_expression(node.meta["val"]))
        if node.target is external:
            if node.args[1] not in self._reads:
                raise NotOnHostError("looked-up rows")
            return self.get(self._reads[node.args[1]])
        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._known.__getitem__)
        if not is_random(node):
            return node.target(*args, **kwargs)
        if not is_drawn_on_host(node):
            raise NotOnHostError("dropout")
        for earlier in node.meta["earlier draws"]:
            self.value(earlier)
        self.draws = self.draws or Draws(self._seed)
        return node.target.overloadpacket(*args, **kwargs | {"generator": self.draws.generator})


def _missing(node: Node, known: Container[Any]) -> list[Node]:
    """The node and those that it follows from, in order, apart from the known ones."""
    missing, stack = set(), [node]
    while stack:
        top = stack.pop()
        if top not in known and top not in missing:
            missing.add(top)
            stack += [] if top.target is external or is_number(top) else top.all_input_nodes
    return sorted(missing)
