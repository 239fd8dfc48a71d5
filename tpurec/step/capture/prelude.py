"""Records, during capture, what the host must compute and check before each step."""

import enum
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from sympy import Symbol
from torch import nn

from tpurec.compat import tracing
from tpurec.dense.capture import calling_line
from tpurec.dense.markers import ANY_LENGTH, external, node_of, outside_capture, tracer
from tpurec.step.arguments import Leaf
from tpurec.step.capture.host import Host, HostFn, NotOnHostError

aten = torch.ops.aten


class Condition(NamedTuple):
    """An assumption of a graph, which holds only for calls in which `read` gives `value`."""

    read: HostFn
    value: object
    what: str


class Lengths(enum.Enum):
    """The ways in which a graph treats the numbers of ids, from the most general to the least."""

    FREE = enum.auto()
    LINKED = enum.auto()  # those that are equal in the example batch have one symbol
    FIXED = enum.auto()


class Prelude:
    """The host's part of a tower, which grows while the tower is captured."""

    def __init__(self, treatment: Lengths, fixed_at: str = "") -> None:
        """`fixed_at` names the line that a more general treatment failed at."""
        self._treatment, self._fixed_at = treatment, fixed_at
        self.reads: dict[str, HostFn] = {}
        self.conditions: list[Condition] = []
        self.lengths: dict[Symbol, HostFn] = {}
        """For each symbol, the tensor whose length it is."""
        self.reads_samples = False
        """Whether the host needs more of a batch than its shapes, apart from the lookups."""
        self.feature_parts: dict[Hashable, torch.Tensor] = {}
        """What `Features` have handed out, and the stand-ins of jagged arguments and tables."""
        self.root: object = None
        self._by_length: dict[int, tuple[int, HostFn]] = {}

    def anew(self) -> "Prelude":
        return Prelude(self._treatment, self._fixed_at)

    def begin(self, anchor: torch.Tensor, leaves: list[Leaf], state: list[torch.Tensor]) -> None:
        self._anchor, self.root = anchor, tracer().root
        self.placeholders = list(tracer().graph.find_nodes(op="placeholder"))
        tensors = (at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor))
        sources = zip(self.placeholders, [*state, *tensors, torch.empty(0)], strict=True)
        self.inputs: Any = {node: x for node, x in sources if not isinstance(x, nn.Parameter)}
        self._example = self.host(leaves)

    @property
    def anchor(self) -> torch.Tensor:
        """Unwrapped within a decomposition, which runs beneath functionalization."""
        return self._anchor if tracing.is_functionalizing() else tracing.unwrapped(self._anchor)

    def host(self, leaves: list[Leaf]) -> Host:
        return Host(leaves, self.inputs, self.root, self.reads)

    def drop_tensors(self) -> None:
        """So that a traced tensor which lives on is one that the model has kept."""
        self.feature_parts.clear()
        vars(self).pop("_anchor", None)

    def end(self) -> dict[Symbol, int]:
        """Let go of the example batch, and return its lengths."""
        shapes = self.placeholders[0].meta["val"].fake_mode.shape_env
        self._relations = [a.expr for own in shapes.deferred_runtime_asserts.values() for a in own]
        for relation in self._relations:
            sides = [shapes.replace(side) for side in relation.args if side.is_Symbol]
            if relation.is_Equality and len({side for side in sides if side.is_Symbol}) == 2:
                tracing.equate_symbols(shapes, sides[0], sides[1], "equal lengths are padded alike")
        example = vars(self).pop("_example")
        if not self._relations_hold(example):
            raise ValueError("The numbers of ids do not fit the shapes that the model gives them.")
        return self.counts(example)

    def counts(self, host: Host) -> dict[Symbol, int]:
        return {symbol: len(host.get(read)) for symbol, read in self.lengths.items()}

    def failure(self, host: Host) -> str | None:
        """Why the graph does not hold for this call, if it does not."""
        for read, value, what in self.conditions:
            if host.get(read) != value:
                return f"{what} changed from {value} to {host.get(read)}"
        return None if self._relations_hold(host) else "the numbers of ids fit together no longer"

    def _relations_hold(self, host: Host) -> bool:
        """Tracing takes on trust what operators need of symbols, such as that two are equal."""
        counts = self._relations and self.counts(host)
        return all(relation.xreplace(counts) for relation in self._relations)

    def example(self, read: HostFn, use: str) -> Any:
        """What `read` gives for the call that is being captured."""
        try:
            return outside_capture(lambda: self._example.get(read))
        except NotOnHostError as source:
            raise NotOnHostError(
                f"The model {use}{calling_line()}, and that depends on {source}. A compiled step "
                "can do so only with what follows from its arguments and buffers. Use "
                "torch.where or a mask, pass the value as an argument, or train eagerly."
            ) from None

    def assume(self, read: HostFn, what: str, follows_from_shapes: bool = False) -> Any:
        """The present result of `read`. A call that gives another is captured anew."""
        value = self.example(read, f"needs {what}")
        self.conditions.append(Condition(read, value, what))
        self.reads_samples |= not follows_from_shapes
        return value

    def ship(self, read: HostFn, what: str, jagged: bool = False) -> torch.Tensor:
        """The tensor that `read` gives at each call, as a value of the graph."""
        is_symbolic = jagged and self._treatment is not Lengths.FIXED
        if jagged and not is_symbolic:
            needed = f"the length of {what}, which the model needs{self._fixed_at},"
            self.assume(lambda host: len(host.get(read)), needed)
        dtype, *shape = self.assume(
            lambda host: (host.get(read).dtype, *host.get(read).shape[is_symbolic:]),
            f"the type and shape of {what}",
        )
        name = f"host value {len(self.reads)}"
        self.reads[name] = read
        if not is_symbolic:
            return external(self.anchor, name, shape, dtype)
        length = self.example(lambda host: len(host.get(read)), what)
        if self._treatment is Lengths.LINKED and length in self._by_length:
            size, twin = self._by_length[length]
            self.assume(
                lambda host: len(host.get(read)) == len(host.get(twin)),
                f"whether {what} is as long as an earlier tensor",
            )
            return external(self.anchor, name, [size, *shape], dtype)
        tensor = external(self.anchor, name, [ANY_LENGTH, *shape], dtype)
        self.lengths[tensor.shape[0].node.expr] = read
        self._by_length[length] = tensor.shape[0], read
        return tensor

    def rewrites(self) -> tracing.Decompositions:
        """Decompositions of the operators whose result or its shape depends on data."""
        return {
            aten._local_scalar_dense.default: self._scalar,
            aten.nonzero.default: self._nonzero,
            aten.repeat_interleave.Tensor: self._repeats,
            aten.index.Tensor: _index_by_mask,
            aten.masked_select.default: _masked_select,
            torch.ops.fbgemm.dense_to_jagged.default: self._to_jagged,
        }

    def _scalar(self, x: torch.Tensor) -> float:
        line = calling_line()
        return self.assume(reading(x, operator.methodcaller("item")), f"a tensor's value{line}")

    def _nonzero(self, x: torch.Tensor) -> torch.Tensor:
        return self.ship(reading(x, torch.nonzero), "what a mask selects", jagged=True)

    def _repeats(self, counts: torch.Tensor, output_size: object = None) -> object:
        if isinstance(output_size, int):
            return NotImplemented
        return self.ship(reading(counts, torch.repeat_interleave), "what is repeated", jagged=True)

    def _to_jagged(
        self, dense: torch.Tensor, offsets: Sequence[torch.Tensor], total_L: object = None
    ) -> object:
        if total_L is not None:
            return NotImplemented
        rows = reading(offsets[-1], lambda ends: torch.empty(int(ends[-1])))
        total = self.ship(rows, "a jagged tensor", jagged=True).shape[0]
        return torch.ops.fbgemm.dense_to_jagged(dense, offsets, total)


def reading(
    tensor: torch.Tensor, function: Callable[[torch.Tensor], object] = lambda x: x
) -> HostFn:
    """Applies `function` to the true value of a tensor that is being captured."""
    node = node_of(tensor)
    return lambda host: function(host.value(node))


def _index_by_mask(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    is_mask = [index is not None and index.dtype == torch.bool for index in indices]
    if not any(is_mask):
        return NotImplemented
    places: list[Any] = []
    for index, mask in zip(indices, is_mask, strict=True):
        if mask:
            for axis, size in enumerate(index.shape, len(places)):
                tracing.check_index(size == x.shape[axis], lambda: "The mask has another shape.")
        places += index.nonzero().unbind(1) if mask else [index]
    return aten.index(x, places)


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index_by_mask(x, [mask])
