"""Runs a captured graph as a JAX function."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.fx import Node

from tpurec.compat.symbols import expression
from tpurec.dense.attention import find_attention
from tpurec.dense.blocks import Blocks
from tpurec.dense.lowerings import jagged
from tpurec.dense.lowerings.calling import ASSERTIONS, call_lowering, fix_lowering, line_of
from tpurec.dense.lowerings.registry import (
    Nested,
    collecting_checks,
    drawing_from,
    missing_lowering,
    naming_checks,
    next_key,
)
from tpurec.dense.markers import external, has_gradient, is_random, stop_gradient
from tpurec.dense.padding.arrays import Axis, Layout, Padded, is_dealt, room
from tpurec.dense.padding.labels import PICKING, kind_of
from tpurec.dense.padding.rules import Call, rule_for
from tpurec.dense.padding.sizes import has_varying_size, is_number, node_shape, operands_of
from tpurec.embeddings.runtime.mesh import AXIS
from tpurec.tensors.conversion import to_numpy
from tpurec.tensors.torchtpu import check_chips_are_free

aten = torch.ops.aten

_SHAPE_ONLY = {
    aten.full_like.default,
    aten.fill.Scalar,
    aten.rand_like.default,
    aten.randn_like.default,
    aten.bernoulli.p,
    aten.uniform.default,
    aten.normal_functional.default,
    aten.exponential.default,
}
_IGNORED = {aten._assert_tensor_metadata.default}
_GATHERS = {external.overloadpacket, *jagged.TO_PADDED, *jagged.TO_JAGGED, *PICKING}

_Values = dict[Node, Any]
"""For a tensor an array, or a `Padded` if its size varies. For a size, its expression."""


class Graph:
    """A captured graph, as a function of JAX arrays.

    Args:
        layout: the room for the sizes that vary. An external value must come padded to it, as
            `external_shapes` says, and so do the outputs.
    """

    def __init__(self, module: torch.fx.GraphModule, layout: Layout | None = None) -> None:
        check_chips_are_free()
        self._layout, self._output = layout or Layout(), module.graph.output_node()
        self._inputs: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        self._live = live = live_nodes(module.graph)
        check_lowerable(live)
        self._constants = {
            node: to_numpy(getattr(module, str(node.target)))
            for node in live
            if node.op == "get_attr"
        }
        self._calls = [node for node in live if node.op == "call_function"]
        self.external_shapes: dict[Any, tuple[int, ...]] = {
            node.args[1]: tuple(map(room, self._layout.axes(node_shape(node))))
            for node in live
            if node.target is external
        }
        self.problems: list[str] = []
        """What each of its checks looks for, and where. It is known once JAX has traced it."""

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether a call needs a key."""
        return any(map(is_random, self._calls))

    def __call__(
        self,
        inputs: Sequence[jax.Array | None],
        externals: Mapping[str, jax.Array],
        key: jax.Array | None = None,
    ) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and whether every check held. Random operators draw from `key`."""
        outputs, holds = self.checked(inputs, externals, key)
        return outputs, holds.all()

    def checked(
        self,
        inputs: Sequence[jax.Array | None],
        externals: Mapping[str, jax.Array | Padded],
        key: jax.Array | None,
        sizes: Mapping[Any, jax.Array] | None = None,
        mesh: Mesh | None = None,
    ) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and for each of `problems` whether it is absent.

        Args:
            sizes: the values of those that vary.
            mesh: the devices that the caller's program is for.
        """
        run = _Run(replace(self._layout, values=sizes or {}), externals, mesh)
        values: _Values = dict(zip(self._inputs, inputs, strict=True))
        values |= {node: jnp.asarray(constant) for node, constant in self._constants.items()}
        for attention in find_attention(self._live):
            if (blocks := Blocks(attention, self._layout, mesh)).is_worthwhile:
                run.blocks[attention.result.node] = blocks
        with collecting_checks() as checks, drawing_from(key):
            run.compute(self._calls, self._output, values)
        self.problems = [f"{check.error}{check.line}" for check in checks]
        holds = jnp.array([check.holds for check in checks], bool)
        return [run.compact(node, values.get(node)) for node in self._output.args[0]], holds  # type: ignore[union-attr, arg-type]


class _Run:
    """One pass of JAX's tracing over a graph."""

    def __init__(self, layout: Layout, externals: Mapping[str, Any], mesh: Mesh | None) -> None:
        self._layout, self._externals, self._mesh = layout, externals, mesh
        self.blocks: dict[Node, Blocks] = {}

    def compute(self, calls: Sequence[Node], output: Node, values: _Values) -> None:
        """What attention computes by block is left out, unless something else needs it."""
        needed = {
            *output.all_input_nodes,
            *(n for n in calls if n.target in ASSERTIONS or not n.users),
        }
        for node in reversed(calls):
            if node in needed:
                needed.update(self._sources(node))
        nodes = [node for node in calls if node in needed]
        for number, group in itertools.groupby(nodes, lambda node: node.meta.get("checkpoint")):
            own = list(group)
            if number is None:
                self._compute_each(own, values)
                continue
            later = (self._sources(node) for node in nodes[nodes.index(own[-1]) + 1 :])
            wanted = set(output.all_input_nodes).union(*later)
            values |= self._checkpoint(own, [node for node in own if node in wanted], values)

    def _sources(self, node: Node) -> Iterable[Node]:
        return self.blocks[node].sources if node in self.blocks else node.all_input_nodes

    def _checkpoint(self, nodes: list[Node], wanted: list[Node], values: _Values) -> _Values:
        """The gradient computes these nodes again, and so only their inputs are kept."""
        nested, key = Nested(), next_key() if any(map(self._draws, nodes)) else None
        tensors = [node for node in wanted if not is_number(node)]

        def compute() -> list[Any]:
            own = dict(values)
            self._compute_each(nodes, own)
            return [own[node] for node in tensors]

        results, holds = jax.checkpoint(lambda: nested.run(compute, key))()
        nested.pass_on(holds)
        return dict(zip(tensors, results, strict=True))

    def _draws(self, node: Node) -> bool:
        return self.blocks[node].draws if node in self.blocks else is_random(node)

    def _compute_each(self, nodes: Iterable[Node], values: _Values) -> None:
        for node in (node for node in nodes if not is_number(node)):
            with naming_checks(functools.partial(line_of, node)):
                values[node] = self._placed(node, self._compute_one(node, values))

    def _compute_one(self, node: Node, values: _Values) -> Any:
        layout = self._layout
        if node in self.blocks:
            given = {n: self._padded(values[n]) for n in self.blocks[node].sources}
            return self.blocks[node].run(given, layout, _run_padded)
        if node.target is external:
            value, axes = self._externals[str(node.args[1])], layout.axes(node_shape(node))
            return (
                value
                if isinstance(value, Padded) or not axes
                else layout.masked(Padded(value, axes))
            )
        operands = operands_of(node)
        is_padded = any(isinstance(values[own], Padded) for own in operands)
        is_padded |= bool(layout.values) and layout.counts is None and has_varying_size(node)
        if is_padded and node.target is not operator.getitem:
            if rule_for(node) is not None:
                given = {own: self._padded(values[own]) for own in operands}
                axes = layout.axes(node_shape(node))
                return _run_padded(node, [given[own] for own in operands], layout, axes)
            values = values | {own: self.compact(own, values[own]) for own in operands}
        args: Any
        args, kwargs = torch.fx.map_arg(
            (node.args, node.kwargs), lambda n: _number(layout, n) if is_number(n) else values[n]
        )
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is aten.as_strided.default:
            args = _strided_arguments(node, values, layout)
        return call_lowering(node, args, kwargs)

    def _placed(self, node: Node, value: Any) -> Any:
        """A tensor of a fixed size goes as its array. The devices share the others' work.

        Left to itself, XLA would have each device compute all rows that a gather gives.
        """
        if not isinstance(value, Padded):
            return [self._placed(node, own) for own in value] if isinstance(value, list) else value
        dims = [dim for dim, axis in enumerate(value.axes) if is_dealt(axis[:1])]
        is_fixed = all(own.is_full for axis in value.axes for own in axis)
        if self._mesh is not None and self._mesh.size > 1:
            is_gathered = kind_of(node) in _GATHERS and value.array.ndim > 1
            is_gathered &= node.target is not external or not is_fixed
            dims += [0] if is_gathered and not len(value.array) % self._mesh.size else []
            for dim in dims[:1]:
                sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * dim, AXIS))
                value = replace(
                    value, array=jax.lax.with_sharding_constraint(value.array, sharding)
                )
        return value.array if is_fixed else value

    def _padded(self, value: Any) -> Padded:
        return value if isinstance(value, Padded) else Padded(value, self._layout.axes(value.shape))

    def compact(self, node: Node | None, value: Any) -> Any:
        if node is None or not isinstance(value, Padded):
            return value
        return self._layout.arranged_as(value, self._layout.axes(node_shape(node))).array


def _number(layout: Layout, node: Node) -> Any:
    return layout.known(expression(node.meta["val"]))


def _run_padded(node: Node, operands: Sequence[Any], layout: Layout, axes: tuple[Axis, ...]) -> Any:
    given, rule = iter(operands), rule_for(node)
    assert rule is not None
    args, kwargs = torch.fx.map_arg(
        (node.args, node.kwargs),
        lambda own: _number(layout, own) if is_number(own) else next(given),
    )
    with naming_checks(functools.partial(line_of, node)):
        return rule(Call(node, args, kwargs, layout, axes))


def _operators(nodes: Iterable[Node]) -> Iterator[Node]:
    calls = (node for node in nodes if node.op == "call_function")
    return (node for node in calls if node.target is not external and not is_number(node))


def check_lowerable(nodes: Iterable[Node]) -> None:
    missing = {
        str(node.target): line_of(node) for node in _operators(nodes) if not fix_lowering(node)
    }
    if missing:
        raise missing_lowering(", ".join(name + line for name, line in missing.items()))


def find_obstacle(nodes: Iterable[Node]) -> Node | None:
    """The first operator through which padding might reach a result."""
    varying = filter(has_varying_size, _operators(nodes))
    return next((node for node in varying if rule_for(node) is None), None)


def gradient_sources(output: Node) -> set[Node]:
    """The nodes to which torch would pass this one's gradient.

    Optimizers skip other parameters, where a zero gradient would still decay them.
    """
    reached, stack = set(), [output]
    while stack:
        node = stack.pop()
        value = node.meta.get("val")
        is_discrete = isinstance(value, torch.Tensor) and not has_gradient(value.dtype)
        if node not in reached and not is_discrete:
            reached.add(node)
            if node.target not in (stop_gradient, external, *_SHAPE_ONLY):
                stack += node.all_input_nodes
    return reached


def live_nodes(graph: torch.fx.Graph) -> list[Node]:
    """The nodes that the outputs or an assertion depend on, in order."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        is_root = node.op != "placeholder" and node.is_impure(impure_random=False)
        if node in live or node.target in ASSERTIONS or (is_root and node.target not in _IGNORED):
            live.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in live]


def _strided_arguments(node: Any, values: _Values, layout: Layout) -> tuple[object, ...]:
    """`as_strided` addresses the memory of the tensor that its argument is a view of."""
    base, like = node.args[0], node.meta["val"]

    def known(*sizes: Any) -> list[int]:
        return [layout.known(expression(size)) for size in sizes]

    while getattr(base.target, "is_view", False) or base.target is operator.getitem:
        if base.target is operator.getitem and not base.args[0].target.is_view:
            break
        base = base.args[0]
    strides = known(*base.meta["val"].stride())
    memory = values[base].transpose(sorted(range(len(strides)), key=lambda n: -strides[n])).ravel()
    return memory, known(*like.shape), known(*like.stride()), *known(like.storage_offset())
