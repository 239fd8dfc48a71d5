"""Records, during capture, what the host must compute and check before each step."""

import contextlib
import functools
import inspect
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import nn

from tpurec.compat import symbols, tracing
from tpurec.compat.patching import replaced, replaced_in_thread
from tpurec.compat.symbols import Size
from tpurec.dense.capture import calling_line
from tpurec.dense.markers import ANY_LENGTH, external, node_of, outside_capture, tracer
from tpurec.dense.padding.rewrites import REWRITES
from tpurec.dense.padding.sizes import shape_of, varies
from tpurec.step.arguments import Leaf
from tpurec.step.capture import builtins
from tpurec.step.capture.host import Host, HostFn, NotOnHostError, draw_on_host
from tpurec.step.capture.python_values import enclosing_calls, is_library

aten = torch.ops.aten

Items = dict[tuple[str, int], int | None]
"""The whole numbers that a model takes from tensors, by line and turn. None is one that varies."""

_MAX_SIZE = 2**31 - 1
_MESSAGES = {"_assert", "_check", "print", "record_function"}
_MESSAGES |= {"debug", "info", "warn", "warning", "error", "exception"}


class Condition(NamedTuple):
    """An assumption of a graph, which holds only for calls in which `read` gives `value`."""

    read: HostFn
    value: object
    what: str


class Treatment(NamedTuple):
    """What a capture keeps symbolic.

    Args:
        items: if given, more is symbolic: the arguments' sizes that have varied, lengths in Python,
            and each item that differs from what it was in these earlier captures.
        fixed_at: if given, not even the numbers of ids are. It names the line that needs them.
    """

    items: Items | None = None
    fixed_at: str | None = None


class Prelude:
    """The host's part of a tower, which grows while the tower is captured.

    Args:
        seed: that of the example's draws. See `Draws`.
    """

    def __init__(self, treatment: Treatment, seed: int | None = None) -> None:
        self.treatment, self._seed = treatment, seed
        self.reads: dict[str, HostFn] = {}
        self.conditions: list[Condition] = []
        self.lengths: dict[str, HostFn] = {}
        """What gives the value of each symbol."""
        self.items: Items = {}
        self.reads_samples = False
        """Whether the host needs more of a batch than its shapes, apart from the lookups."""
        self.feature_parts: dict[Hashable, torch.Tensor] = {}
        """What `Features` have handed out, and the stand-ins of jagged arguments and tables."""
        self.root: object = None
        self._counts: dict[str, int] = {}
        self._turns, self._item_symbols, self._equal = Counter[str](), set[Size](), list[Size]()

    def anew(self) -> "Prelude":
        return Prelude(self.treatment, self._seed)

    def begin(self, anchor: torch.Tensor, leaves: list[Leaf], state: list[torch.Tensor]) -> None:
        self._anchor, self.root = anchor, tracer().root
        self.placeholders = list(tracer().graph.find_nodes(op="placeholder"))
        tensors = (at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor))
        sources = zip(self.placeholders, [*state, *tensors, torch.empty(0)], strict=True)
        self.inputs: Any = {node: x for node, x in sources if not isinstance(x, nn.Parameter)}
        self._example = self.host(leaves, self._seed)
        self.shapes = self.placeholders[0].meta["val"].fake_mode.shape_env
        symbols.decide_by_example(self.shapes, self._counts, self._depend_on)

    def _depend_on(self, size: Size, value: object) -> None:
        what = "a comparison of sizes" if isinstance(value, bool) else "a size that the model needs"
        self.conditions.append(
            Condition(lambda host: host.number(size), value, what + calling_line())
        )
        if size.is_Equality and value is True:
            self._equal.append(size)

    def with_symbolic_numbers(self) -> contextlib.ExitStack:
        """A block in which they act as Python's own do.

        The text of one needs its value, unless it goes straight into a message.
        """
        patches, describe = contextlib.ExitStack(), vars(torch.SymInt)["__repr__"]

        def text(number: Any) -> str:
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            if is_library(caller.f_globals.get("__name__")) or enclosing_calls(caller) & _MESSAGES:
                return describe(number)
            return repr(int(number))

        patches.enter_context(replaced_in_thread(torch.SymInt, __repr__=text))
        if self.treatment.items is not None:
            patches.enter_context(replaced(math, sqrt=builtins.sqrt))
        return patches

    @property
    def anchor(self) -> torch.Tensor:
        """Unwrapped within a decomposition, which runs beneath functionalization."""
        return self._anchor if tracing.is_functionalizing() else tracing.unwrapped(self._anchor)

    def host(self, leaves: list[Leaf], seed: int | None = None) -> Host:
        return Host(leaves, self.inputs, self.root, self.reads, self.lengths, seed)

    def drop_tensors(self) -> None:
        """So that a traced tensor which lives on is one that the model has kept."""
        self.feature_parts.clear()
        vars(self).pop("_anchor", None)

    def end(self) -> dict[str, int]:
        """Let go of the example batch, and return its lengths."""
        for relation in self._equal:
            sides = [self.shapes.replace(side) for side in relation.args]
            if sides[0] != sides[1] and all(side.is_Symbol for side in sides):
                symbols.equate(self.shapes, sides[0], sides[1], "equal lengths are padded alike")
        del self._example
        return self._counts

    @property
    def has_jagged_sizes(self) -> bool:
        """Whether a capture with plain items would still have symbols."""
        return len(self.lengths) > len(self._item_symbols)

    def counts(self, host: Host) -> dict[str, int]:
        return {symbol: host[symbol] for symbol in self.lengths}

    def failure(self, host: Host) -> str | None:
        """Why the graph does not hold for this call, if it does not."""
        for read, value, what in self.conditions:
            if host.get(read) != value:
                return f"{what} changed from {value} to {host.get(read)}"
        return None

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
        return self._ship(read, what, {0} if jagged else set())

    def argument(self, index: int, is_jagged: bool, dims: Set[int]) -> torch.Tensor:
        """A tensor among the step's leaves, whose sizes have been seen to vary along some axes."""
        tensor = self._ship(lambda host: host.leaves[index], "an argument", dims)
        self._item_symbols.update(() if is_jagged else filter(varies, shape_of(tensor)))
        return self.feature_parts.setdefault(("argument", index), tensor)

    def _ship(self, read: HostFn, what: str, dims: Set[int]) -> torch.Tensor:
        if dims and self.treatment.fixed_at is not None:
            needed = f"the length of {what}, which the model needs{self.treatment.fixed_at},"
            self.assume(functools.partial(_size, read, min(dims)), needed)
            dims = set()

        def describe(host: Host) -> tuple[Any, ...]:
            x = host.get(read)
            return x.dtype, *(ANY_LENGTH if dim in dims else n for dim, n in enumerate(x.shape))

        dtype, *shape = self.assume(describe, f"the type and shape of {what}")
        tensor = self.send(read, shape, dtype)
        for dim in sorted(dims):
            symbol = str(symbols.first_expression(tensor.shape[dim]))
            self.lengths[symbol] = functools.partial(_size, read, dim)
            self._counts[symbol] = self.example(self.lengths[symbol], what)
        return tensor

    def send(self, read: HostFn, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Like `ship`, for a tensor that is sure to have this shape."""
        self.reads[name := f"host value {len(self.reads)}"] = read
        return external(self.anchor, name, shape, dtype)

    def rewrites(self) -> tracing.Decompositions:
        """Decompositions of the operators whose result or its shape depends on data."""
        return REWRITES | {
            aten._local_scalar_dense.default: self._scalar,
            aten.nonzero.default: self._nonzero,
            aten.repeat_interleave.Tensor: self._repeats,
            aten.index.Tensor: _index_by_mask,
            aten.index_put.default: _put_by_mask,
            aten.masked_select.default: _masked_select,
            aten._unique2.default: self._unique,
            torch.ops.fbgemm.dense_to_jagged.default: self._to_jagged,
        }

    def _scalar(self, x: torch.Tensor) -> float:
        """It is taken for a constant until it has been seen to change."""
        line, read = calling_line(), reading(x, operator.methodcaller("item"))
        value = self.example(read, "needs a tensor's value")
        if type(value) is not int or not 0 <= value <= _MAX_SIZE:
            return self.assume(read, f"a tensor's value{line}")
        self._turns[line] += 1
        key = line, self._turns[line]
        self.items[key] = value if (self.treatment.items or {}).get(key, value) == value else None
        if self.items[key] is not None:
            return self.assume(read, f"a tensor's value{line}")
        self.assume(lambda host: 0 <= host.get(read) <= _MAX_SIZE, f"whether it is a size{line}")
        size = self.size(read, f"a tensor's value{line}")
        self._item_symbols.add(symbols.first_expression(size))
        return size

    def size(self, read: HostFn, what: str) -> int:
        """The number that `read` gives at each call, as a symbol."""
        return self.ship(lambda host: torch.empty(host.get(read), 0), what, jagged=True).shape[0]

    def _unique(self, x: torch.Tensor, *args: bool, **kwargs: bool) -> list[torch.Tensor]:
        found = reading(x, lambda real: aten._unique2(real, *args, **kwargs))
        wanted = (
            dict(zip(("sorted", "return_inverse", "return_counts"), args, strict=False)) | kwargs
        )
        values, inverse, counts = (
            self.ship(functools.partial(_part, found, at), "the distinct values", jagged=True)
            for at in range(3)
        )
        if wanted.get("return_inverse"):
            tracing.check(inverse.shape[0] == x.numel())
            inverse = inverse.view(x.shape)
        if wanted.get("return_counts"):
            tracing.check(counts.shape[0] == values.shape[0])
        return [values, inverse, counts]

    def _nonzero(self, x: torch.Tensor) -> torch.Tensor:
        return self.ship(reading(x, torch.nonzero), "what a mask selects", jagged=True)

    def _repeats(self, counts: torch.Tensor, output_size: object = None) -> object:
        if isinstance(output_size, int):
            return NotImplemented
        return self.ship(reading(counts, torch.repeat_interleave), "what is repeated", jagged=True)

    def _to_jagged(
        self, dense: torch.Tensor, offsets: Sequence[torch.Tensor], total_L: object = None
    ) -> object:
        """The offsets are handed back as they came, or tracing would take them for a result."""
        if total_L is None:
            total_L = self.size(reading(offsets[-1], lambda ends: int(ends[-1])), "a jagged tensor")
        return torch.ops.fbgemm.dense_to_jagged_forward(dense, offsets, total_L), offsets


def reading(
    tensor: torch.Tensor, function: Callable[[torch.Tensor], object] = lambda x: x
) -> HostFn:
    """Applies `function` to the true value of a tensor that is being captured."""
    draw_on_host(node := node_of(tensor))
    return lambda host: function(host.value(node))


def _size(read: HostFn, dim: int, host: Host) -> int:
    return host.get(read).shape[dim]


def _part(read: HostFn, at: int, host: Host) -> torch.Tensor:
    return host.get(read)[at].reshape(-1)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _places(x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    places: list[Any] = []
    for index in indices:
        for axis, size in enumerate(index.shape if _is_mask(index) else (), len(places)):
            tracing.check_index(size == x.shape[axis], lambda: "The mask has another shape.")
        places += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return places


def _index_by_mask(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    return aten.index(x, _places(x, indices)) if any(map(_is_mask, indices)) else NotImplemented


def _put_by_mask(
    x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False
) -> Any:
    """If every place gets the same values, the host need not know the mask."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    *skipped, mask = indices
    after = x.dim() - len(skipped) - mask.dim() if _is_mask(mask) else 0
    by_place = shape_of(values)[: max(values.dim() - after, 0)]
    if any(own is not None for own in skipped) or any(size != 1 for size in by_place):
        return aten.index_put(x, _places(x, indices), values, accumulate)
    if not any(map(varies, shape_of(x))):
        return NotImplemented
    values = values.view(values.shape[len(by_place) :]).to(x.dtype)
    return torch.where(
        mask.view(*mask.shape, *[1] * after), x + values if accumulate else values, x
    )


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index_by_mask(x, [mask])
