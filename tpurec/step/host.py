"""What a tower needs that the host computes before each step: ids, lengths, and decisions.

Whatever depends only on a step's arguments and on buffers can be run by torch ahead of the
program, at its true size and in 64 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tpurec.dense.markers import external
from tpurec.step.arguments import Leaf
from tpurec.tensors.staging import to_host

HostFn = Callable[["Host"], Any]


class NotOnHostError(NotImplementedError):
    """An error for a value that only the devices can compute."""


class Host:
    """The values of one call. `inputs` are the graph's, with None for those that train."""

    def __init__(
        self,
        leaves: list[Leaf],
        inputs: dict[Node, object],
        constants: object,
        reads: dict[str, HostFn],
    ) -> None:
        self.leaves, self._inputs, self._constants, self._reads = leaves, inputs, constants, reads
        self._known: dict[object, Any] = {}

    def get(self, read: HostFn) -> Any:
        if read not in self._known:
            self._known[read] = read(self)
        return self._known[read]

    def value(self, node: Node) -> Any:
        missing, stack = set(), [node]
        while stack:
            top = stack.pop()
            if top not in self._known and top not in missing:
                missing.add(top)
                stack += [] if top.target is external else top.all_input_nodes
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for one in sorted(missing):
                self._known[one] = self._compute(one)
        return self._known[node]

    def has_read_buffers(self) -> bool:
        arguments = {id(leaf) for leaf in self.leaves}
        return any(n in self._known and id(x) not in arguments for n, x in self._inputs.items())

    def _compute(self, node: Any) -> object:
        if node.op == "get_attr":
            return getattr(self._constants, node.target)
        if node.op == "placeholder":
            if self._inputs[node] is None:
                raise NotOnHostError("a parameter")
            return to_host(self._inputs[node])
        if node.target is external:
            if node.args[1] not in self._reads:
                raise NotOnHostError("looked-up rows")
            return self.get(self._reads[node.args[1]])
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotOnHostError("random numbers")
        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._known.__getitem__)
        return node.target(*args, **kwargs)
