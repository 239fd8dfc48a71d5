"""Computes attention a block of scores at a time, so that its memory is linear in the length.

One loop goes through the blocks, and leaves out those past a jagged sample's length. The gradient
is a second loop, which computes each block again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from torch.fx import Node

from tpurec.dense.attention import KEY, QUERY, ROLES, SAMPLE, Attention, Use
from tpurec.dense.lowerings.registry import Nested, next_key
from tpurec.dense.markers import is_random
from tpurec.dense.padding.arrays import Axis, Extent, Layout, Padded, joined, room
from tpurec.dense.padding.sizes import node_shape, quotient
from tpurec.embeddings.runtime.mesh import AXIS, platform
from tpurec.planners.spec.buffers import round_up
from tpurec.tensors.conversion import jax_dtype


class BlockSize(NamedTuple):
    """The most queries or keys in a block, their unit, and the scores that a block aims for."""

    positions: int
    unit: int
    scores: int


ON_CPU, ON_ACCELERATOR = BlockSize(128, 8, 2**17), BlockSize(512, 128, 2**22)
"""A CPU's block stays in its cache. An accelerator's must outweigh a turn of the loop."""

MIN_QUERIES, MIN_SCORES = 512, 2**20
"""Shorter attention is faster at once, and so is one with fewer scores on each device."""

RunNode = Callable[[Node, Sequence[Any], Layout, tuple[Axis, ...]], Any]
"""Computes a node from its tensor operands, with these axes where the operands leave it open."""


class _Cut(NamedTuple):
    """A tensor as an array with a dimension for each extent, and which of those are roles."""

    whole: tuple[Axis, ...]
    block: tuple[Axis, ...]
    shape: list[int]
    dims: dict[str, int]


class _Others(NamedTuple):
    """What the loops read beside the inputs. `lengths` has each sample's, by role."""

    lengths: dict[str, jax.Array]
    values: list[jax.Array]
    key: jax.Array | None


class Blocks:
    """One attention of a program. The devices of `mesh` share its samples, if they divide."""

    def __init__(self, attention: Attention, layout: Layout, mesh: Mesh | None) -> None:
        self._attention, self._layout = attention, layout
        size = ON_ACCELERATOR if mesh is not None and platform(mesh) != "cpu" else ON_CPU
        samples = attention.sizes.get(SAMPLE, 1)
        self._mesh = (
            mesh if mesh is not None and mesh.size > 1 and not samples % mesh.size else None
        )
        devices = self._mesh.size if self._mesh else 1
        rooms = {role: room(layout.axis(n)) for role, n in attention.sizes.items()}
        scores = math.prod(map(room, layout.axes(node_shape(attention.scores))))
        self.is_worthwhile = rooms[QUERY] > MIN_QUERIES and scores >= MIN_SCORES * devices
        self._widths: dict[str, int] = {}
        for role in rooms.keys() & {QUERY, KEY}:
            # Without lengths to stop at, cutting the keys would only add up more partial results.
            count = -(-rooms[role] // size.positions) if role in (QUERY, *attention.offsets) else 1
            self._widths[role] = round_up(-(-rooms[role] // count), size.unit if count > 1 else 1)
            scores = scores // rooms[role] * self._widths[role]
        if SAMPLE in rooms:
            own, most = samples // devices, max(1, size.scores * samples // max(scores, 1))
            self._widths[SAMPLE] = max(n for n in range(1, min(own, most) + 1) if not own % n)
        self._rooms = {role: round_up(n, self._widths[role]) for role, n in rooms.items()}
        self.sources = [*(use.node for use in attention.inputs), *attention.offsets.values()]
        self.draws = any(is_random(use.node) for use in attention.steps)
        self._groups = samples // devices // self._widths.get(SAMPLE, 1)

    def _cut(self, use: Use) -> _Cut:
        layout, whole, block, dims = self._layout, list[Axis](), list[Axis](), dict[str, int]()
        places = sorted(
            (place for place in use.places if place.role in self._widths),
            key=lambda place: room(layout.axis(place.outer)),
        )
        shape: list[int] = []
        for dim, size in enumerate(node_shape(use.node)):
            extents: list[tuple[Extent, Extent]] = []
            passed = 1
            for role, _, outer in (place for place in places if place.dim == dim):
                extents += [(own, own) for own in layout.axis(quotient(outer, passed))]
                count, dims[role] = self._attention.sizes[role], len(shape) + len(extents)
                known, passed = layout.known(count), outer * count
                extents.append(
                    (Extent(known, self._rooms[role]), Extent(known, self._widths[role], role))
                )
            extents += [(own, own) for own in layout.axis(quotient(size, passed))]
            whole.append(joined(own for own, _ in extents))
            block.append(joined(own for _, own in extents))
            shape += [own.capacity for own, _ in extents]
        return _Cut(tuple(whole), tuple(block), shape, dims)

    def run(self, values: Mapping[Node, Padded], layout: Layout, run_node: RunNode) -> Padded:
        attention, self._run_node = self._attention, run_node
        self._cuts = {use: self._cut(use) for use in (*attention.inputs, *attention.steps)}
        self._nested, self._sizes = Nested(), list(layout.values)
        cuts, result = [self._cuts[use] for use in attention.inputs], self._cuts[attention.result]
        arrays = [
            layout.arranged_as(values[use.node], cut.whole).array.reshape(cut.shape)
            for use, cut in zip(attention.inputs, cuts, strict=True)
        ]
        lengths = {}
        for role in self._widths.keys() & {QUERY, KEY}:
            own = jnp.full(attention.sizes.get(SAMPLE, 1), layout.value(attention.sizes[role]))
            if role in attention.offsets:
                own = jnp.clip(jnp.diff(values[attention.offsets[role]].array), 0, own)
            lengths[role] = own
        others = _Others(lengths, list(layout.values.values()), next_key() if self.draws else None)

        attend: Any = jax.custom_vjp(self._forward)
        attend.defvjp(self._forward_for_gradient, self._backward, symbolic_zeros=True)
        if self._mesh is not None:
            by_sample, everywhere = PartitionSpec(AXIS), PartitionSpec()
            attend = jax.shard_map(
                attend,
                mesh=self._mesh,
                in_specs=(list(map(_spec, cuts)), _Others(by_sample, everywhere, everywhere)),  # type: ignore[arg-type]
                out_specs=(_spec(result), by_sample),
                check_vma=False,
            )
        array, holds = attend(arrays, others)
        self._nested.pass_on(jax.lax.stop_gradient(holds).all(0))
        whole = Padded(array.reshape(list(map(room, result.whole))), result.whole)
        return layout.arranged_as(whole, layout.axes(node_shape(attention.result.node)))

    def _loop(self, others: _Others, turn: Callable[..., Any], state: Any) -> Any:
        """`turn` takes a block's starts and key, and the state."""
        counts = {
            role: -(-own.reshape(self._groups, -1).max(1) // self._widths[role])
            for role, own in others.lengths.items()
        }
        across = counts.get(KEY, jnp.ones(self._groups, int))
        ends = jnp.cumulative_sum(counts[QUERY] * across, include_initial=True)
        key = others.key
        if key is not None and self._mesh is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))

        def body(number: jax.Array, state: Any) -> Any:
            group = (ends[1:] <= number).sum()
            blocks = zip(
                ROLES, (group, *jnp.divmod(number - ends[group], across[group])), strict=True
            )
            starts = {role: at * self._widths[role] for role, at in blocks if role in self._widths}
            return turn(starts, None if key is None else jax.random.fold_in(key, number), state)

        return jax.lax.fori_loop(0, ends[-1], body, state)

    def _window(self, cut: _Cut, starts: Mapping[str, jax.Array]) -> tuple[list[Any], list[int]]:
        corner: list[Any] = [0] * len(cut.shape)
        shape = list(cut.shape)
        for role, dim in cut.dims.items():
            corner[dim], shape[dim] = starts[role], self._widths[role]
        return corner, shape

    def _read(self, use: Use, array: jax.Array, starts: Mapping[str, jax.Array]) -> jax.Array:
        return jax.lax.dynamic_slice(array, *self._window(self._cuts[use], starts))

    def _add(self, use: Use, total: jax.Array, block: jax.Array, starts: Any) -> jax.Array:
        block = self._read(use, total, starts) + block
        return jax.lax.dynamic_update_slice(total, block, self._window(self._cuts[use], starts)[0])

    def _block(
        self, blocks: Sequence[jax.Array], others: _Others, starts: Any, key: Any
    ) -> tuple[jax.Array, jax.Array]:
        attention, sizes = self._attention, dict(zip(self._sizes, others.values, strict=True))
        layout = replace(self._layout, values=sizes, starts=starts)

        def compute() -> jax.Array:
            values: dict[Use, Any] = {}
            for use, block in zip(attention.inputs, blocks, strict=True):
                axes = self._cuts[use].block
                values[use] = Padded(block.reshape(list(map(room, axes))), axes)
            for use, operands in attention.steps.items():
                given = [values[operand] for operand in operands]
                values[use] = self._run_node(use.node, given, layout, self._cuts[use].block)
            cut = self._cuts[attention.result]
            result = layout.arranged_as(values[attention.result], cut.block).array
            return result.reshape(self._window(cut, starts)[1])

        return self._nested.run(compute, key)

    def _forward(self, arrays: list[jax.Array], others: _Others) -> tuple[jax.Array, jax.Array]:
        inputs, result = self._attention.inputs, self._attention.result
        cut, dtype = self._cuts[result], jax_dtype(result.node.meta["val"].dtype)

        def turn(starts: Any, key: Any, state: Any) -> Any:
            blocks = [self._read(*pair, starts) for pair in zip(inputs, arrays, strict=True)]
            block, holds = self._block(blocks, others, starts, key)
            return self._add(result, state[0], block, starts), state[1] & holds

        shape = list(cut.shape)
        if self._mesh is not None:
            shape[cut.dims[SAMPLE]] //= self._mesh.size
        total, starts = _zeros(shape, dtype), dict.fromkeys(self._widths, 0)
        checks = jax.eval_shape(lambda: turn(starts, others.key, (total, True)))[1].shape
        total, holds = self._loop(others, turn, (total, jnp.ones(checks, bool)))
        return total.astype(dtype), holds[None]

    def _forward_for_gradient(self, arrays: Any, others: Any) -> Any:
        plain = jax.custom_derivatives.custom_vjp_primal_tree_values((arrays, others))
        learning = {
            at: x.value for at, x in enumerate(arrays) if x.perturbed and _is_float(x.value)
        }
        return self._forward(*plain), (learning, *plain)

    def _backward(self, saved: Any, gradients: Any) -> Any:
        (learning, arrays, others), inputs = saved, self._attention.inputs
        if isinstance(gradients[0], jax.custom_derivatives.SymbolicZero):
            return None, None

        def turn(starts: Any, key: Any, sums: dict[int, jax.Array]) -> dict[int, jax.Array]:
            blocks = [self._read(*pair, starts) for pair in zip(inputs, arrays, strict=True)]

            def block(own: dict[int, jax.Array]) -> jax.Array:
                given = [own.get(at, x) for at, x in enumerate(blocks)]
                return self._block(given, others, starts, key)[0]

            _, pull_back = jax.vjp(block, {at: blocks[at] for at in sums})
            (found,) = pull_back(self._read(self._attention.result, gradients[0], starts))
            return {at: self._add(inputs[at], sums[at], found[at], starts) for at in sums}

        sums = self._loop(
            others, turn, {at: _zeros(x.shape, x.dtype) for at, x in learning.items()}
        )
        return [sums[n].astype(x.dtype) if n in sums else None for n, x in enumerate(arrays)], None


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _zeros(shape: Sequence[int], dtype: Any) -> jax.Array:
    """Blocks are added up in float32 at least."""
    return jnp.zeros(shape, jnp.promote_types(dtype, jnp.float32))


def _spec(cut: _Cut) -> PartitionSpec:
    return (
        PartitionSpec(*[None] * cut.dims[SAMPLE], AXIS) if SAMPLE in cut.dims else PartitionSpec()
    )
