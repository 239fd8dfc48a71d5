"""Arrays with spare room along the axes whose sizes vary.

The padding may hold anything, NaN included, and so may its gradient. So an operator masks an
operand whose padding could reach a real result, and a result whose padding came of real operands.
A mask selects and never multiplies, and it acts on the gradient too.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpurec.compat.symbols import Counts, Size, evaluate
from tpurec.dense.padding.sizes import factors, quotient, varies


class Extent(NamedTuple):
    """`size` positions in room for `capacity`. A `window` holds only some, from its start.

    `dealt` is for a table's rows, which go in turn to equal runs that the devices share. It has the
    number of runs, and the one that gets the first row.
    """

    size: Size
    capacity: int
    window: str | None = None
    dealt: tuple[int, int] | None = None

    @property
    def is_in_order(self) -> bool:
        return self.window is None and self.dealt is None

    @property
    def is_full(self) -> bool:
        return self.size == self.capacity and self.is_in_order

    @property
    def has_padding(self) -> bool:
        return varies(self.size) or self.size % max(self.capacity, 1) != 0


Axis = tuple[Extent, ...]
"""Axes that a reshape has joined keep their own padding, so that it moves nothing."""


def joined(extents: Iterable[Extent]) -> Axis:
    """In the one form that equal layouts have."""
    axis: list[Extent] = []
    for extent in (own for own in extents if own != _full(1)):
        if axis and axis[-1].is_full and extent.is_full:
            extent = _full(axis.pop().size * extent.size)
        axis.append(extent)
    return tuple(axis)


def _full(size: int) -> Extent:
    return Extent(size, size)


def room(axis: Axis) -> int:
    return math.prod(extent.capacity for extent in axis)


def has_padding(axis: Axis) -> bool:
    return any(extent.has_padding for extent in axis)


def is_dealt(axis: Axis) -> bool:
    return any(extent.dealt for extent in axis)


def is_compact(axis: Axis) -> bool:
    """Whether its positions come first and in order, and then all padding."""
    return all(extent.is_full for extent in axis[1:]) and all(own.is_in_order for own in axis)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """A tensor. With `is_zeroed`, its padding is known to be zeros."""

    array: jax.Array
    axes: tuple[Axis, ...] = field(metadata={"static": True})
    is_zeroed: bool = field(default=False, metadata={"static": True})

    def with_axis(self, dim: int, axis: Axis, array: jax.Array) -> "Padded":
        return Padded(array, (*self.axes[:dim], axis, *self.axes[dim + 1 :]))


@dataclass(frozen=True)
class Layout:
    """The capacities of one program's sizes, and their true values in one call of it.

    Args:
        capacities: of the irreducible sizes.
        values: of those, and of the other numbers that the graph computes with.
        starts: the first position of each window.
        counts: if given, the program is for just these, and nothing varies.
    """

    capacities: Mapping[Size, int] = field(default_factory=dict)
    values: Mapping[Size, jax.Array] = field(default_factory=dict)
    starts: Mapping[str, jax.Array] = field(default_factory=dict)
    counts: Counts | None = None

    def known(self, size: Size) -> Size:
        return size if self.counts is None else evaluate(size, self.counts)

    def value(self, size: Size) -> Any:
        if not varies(size := self.known(size)) or size in self.values:
            return self.values[size] if varies(size) else size
        whole, parts = factors(size)
        return math.prod((self.values[part] for part in parts), start=whole)

    def length(self, axis: Axis) -> Any:
        return math.prod(self.value(extent.size) for extent in axis)

    def axis(self, size: Size) -> Axis:
        """The compact one."""
        whole, parts = factors(self.known(size))
        rest = Extent(math.prod(parts), math.prod(self.capacities[part] for part in parts))
        return joined([rest, _full(whole)])

    def axes(self, shape: Sequence[Size]) -> tuple[Axis, ...]:
        return tuple(map(self.axis, shape))

    def compact_form(self, axis: Axis) -> Axis:
        return axis if is_compact(axis) else self.axis(math.prod(own.size for own in axis))

    def _along(self, extent: Extent) -> jax.Array:
        own = jnp.arange(extent.capacity)
        if extent.dealt:
            runs, first = extent.dealt
            run, within = jnp.divmod(own, extent.capacity // runs)
            return within * runs + (run - first) % runs
        return own if extent.window is None else own + self.starts[extent.window]

    def positions(self, axis: Axis) -> jax.Array:
        """For each place of the array, the tensor's index there."""
        found = jnp.zeros((), int)
        for extent in axis:
            found = found[..., None] * self.value(extent.size) + self._along(extent)
        return found.ravel()

    def places(self, axis: Axis, positions: jax.Array) -> jax.Array:
        """The inverse of `positions`. What is out of range goes to some place that exists."""
        if is_compact(axis):
            return jnp.clip(positions, 0, room(axis) - 1)
        found, stride = jnp.zeros_like(positions), 1
        for extent in reversed(axis):
            positions, own = jnp.divmod(positions, jnp.maximum(self.value(extent.size), 1))
            own = own if extent.window is None else own - self.starts[extent.window]
            if extent.dealt:
                runs, first = extent.dealt
                own = (own + first) % runs * (extent.capacity // runs) + own // runs
            found += stride * jnp.clip(own, 0, extent.capacity - 1)
            stride *= extent.capacity
        return found

    def is_real(self, axes: Sequence[Axis], dims: Iterable[int] | None = None) -> jax.Array | None:
        """False in the padding of these dimensions, or None if they have none. It broadcasts."""
        found = None
        for dim in (
            n for n in (range(len(axes)) if dims is None else dims) if has_padding(axes[n])
        ):
            own = jnp.ones((), bool)
            for extent in axes[dim]:
                own = own[..., None] & (self._along(extent) < self.value(extent.size))
            own = own.reshape([-1 if n == dim else 1 for n in range(len(axes))])
            found = own if found is None else found & own
        return found

    def masked(self, x: Padded, fill: Any = 0) -> Padded:
        if (x.is_zeroed and fill == 0) or (is_real := self.is_real(x.axes)) is None:
            return x
        return Padded(
            jnp.where(is_real, x.array, jnp.array(fill, x.array.dtype)), x.axes, fill == 0
        )

    def arranged(self, x: Padded, dim: int, axis: Axis) -> Padded:
        """`x` with another layout of one axis. If that has fewer positions, the first are kept."""
        old = x.axes[dim]
        if old == axis:
            return x
        if is_compact(old) and is_compact(axis):
            return x.with_axis(dim, axis, resized(x.array, dim, room(axis)))
        places = self.places(old, self.positions(axis))
        return self.masked(x.with_axis(dim, axis, jnp.take(x.array, places, dim, mode="clip")))

    def arranged_as(self, x: Padded, axes: Sequence[Axis]) -> Padded:
        for dim, axis in enumerate(axes):
            x = self.arranged(x, dim, axis)
        return x

    def reshaped(self, x: Padded, shape: Sequence[Size], otherwise: Sequence[Axis]) -> Padded:
        """Elements move only if the new axes cut across the old. They then go as in `otherwise`."""
        flat = joined(extent for axis in x.axes for extent in axis)
        if (axes := _regrouped(flat, map(self.known, shape))) is not None:
            return replace(x, array=x.array.reshape(list(map(room, axes))), axes=axes)
        wanted = joined(extent for axis in otherwise for extent in axis)
        if not x.array.size or not room(wanted):
            return Padded(jnp.zeros(list(map(room, otherwise)), x.array.dtype), tuple(otherwise))
        width = math.gcd(
            *(own[-1].size if own and own[-1].is_full else 1 for own in (flat, wanted))
        )
        flat, wanted = (
            joined([*own[:-1], _full(own[-1].size // width)]) if width > 1 else own
            for own in (flat, wanted)
        )
        rows = Padded(x.array.reshape(-1, width), (flat, self.axis(width)))
        moved = self.arranged(rows, 0, wanted)
        return replace(moved, array=moved.array.reshape(list(map(room, otherwise))), axes=otherwise)  # type: ignore[arg-type]


def resized(array: jax.Array, dim: int, size: int) -> jax.Array:
    if size <= array.shape[dim]:
        return jax.lax.slice_in_dim(array, 0, size, axis=dim)
    return jnp.pad(array, [(0, (size - n) * (at == dim)) for at, n in enumerate(array.shape)])


def _regrouped(flat: Axis, shape: Iterable[Size]) -> tuple[Axis, ...] | None:
    waiting, axes = list(flat), []
    for size in shape:
        axis = []
        while size != 1:
            if not waiting or size == 0:
                return None
            first = waiting.pop(0)
            if quotient(size, first.size) is None:
                part = math.gcd(factors(size)[0], first.size) if first.is_full else 1
                if part == 1 or not first.size:
                    return None
                waiting.insert(0, _full(first.size // part))
                first = _full(part)
            axis.append(first)
            size = quotient(size, first.size)
        axes.append(joined(axis))
    return None if waiting else tuple(axes)
