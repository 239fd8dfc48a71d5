"""Runs a captured graph as a JAX function."""

import functools
import linecache
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.fx import Node

from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.overflow import (
    has_large_number,
    require_no_overflow,
    with_large_numbers_as_floats,
)
from tpurec.dense.lowerings.registry import (
    cast_like,
    collecting_checks,
    describe_caller,
    drawing_from,
    missing_lowering,
    require,
)
from tpurec.dense.markers import external, has_gradient, stop_gradient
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
ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg}
_IGNORED = {aten._assert_tensor_metadata.default}
_BUILT_IN: dict[object, Any] = {
    operator.getitem: operator.getitem,
    stop_gradient: jax.lax.stop_gradient,
}
_BUILT_IN |= dict.fromkeys(ASSERTIONS, lambda x, text="an assertion failed.": require(x != 0, text))


class Graph:
    """A captured graph, as a function of JAX arrays."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        check_chips_are_free()
        self._lowerings: dict[object, Any] = LOWERINGS | _BUILT_IN
        self._inputs: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        self._outputs: Any = module.graph.output_node().args[0]
        live = live_nodes(module.graph)
        self._constants = {
            node: to_numpy(getattr(module, str(node.target)))
            for node in live
            if node.op == "get_attr"
        }
        self._calls = [node for node in live if node.op == "call_function"]
        self.external_shapes: dict[Any, tuple[int, ...]] = {
            node.args[1]: tuple(node.meta["val"].shape) for node in live if node.target is external
        }
        self.problems: list[str] = []
        """What each of its checks looks for, and where. It is known once JAX has traced it."""
        self._check_lowerable()

    def _check_lowerable(self) -> None:
        known = self._lowerings.keys() | {external}
        missing = {str(n.target): _source_line(n) for n in self._calls if n.target not in known}
        if missing:
            raise missing_lowering(", ".join(name + line for name, line in missing.items()))

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether a call needs a key."""
        return any(
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            for node in self._calls
        )

    def output_like(self, position: int) -> torch.Tensor:
        return self._outputs[position].meta["val"]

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
        externals: Mapping[str, jax.Array],
        key: jax.Array | None,
    ) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and for each of `problems` whether it is absent."""
        values: dict[Node | None, Any] = dict(zip(self._inputs, inputs, strict=True))
        values |= {node: jnp.asarray(constant) for node, constant in self._constants.items()}
        problems: list[str] = []
        with collecting_checks() as checks, drawing_from(key):
            for node in self._calls:
                is_external, name = node.target is external, node.args[1:2]
                values[node] = externals[str(*name)] if is_external else self._run(node, values)
                problems += [f"{c.error}{_source_line(node)}" for c in checks[len(problems) :]]
        self.problems = problems
        holds = jnp.array([check.holds for check in checks], bool)
        return [values.get(node) for node in self._outputs], holds  # type: ignore[misc]

    def _run(self, node: Node, values: Mapping[Any, Any]) -> object:
        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, like = with_large_numbers_as_floats(node.target, args), node.meta.get("val")
        if node.target is aten.as_strided.default:
            args = _strided_arguments(node, values)
        if has_large_number(node.target, args, kwargs):
            raise OverflowError(
                f"The model computes with an integer beyond 32 bits{_source_line(node)}. That is "
                "exact only in what follows from the step's arguments and buffers. Use a number "
                "that fits torch.int32, or compute this before the weights come in."
            )
        result = cast_like(self._lowerings[node.target](*args, **kwargs), like)
        if getattr(like, "dtype", None) == torch.int64:
            require_no_overflow(node.target, args, kwargs, result)
        return result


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


def _source_line(node: Node) -> str:
    return source_line(node.meta.get("caller", ()))


def source_line(stack: Sequence[tuple[str, int]]) -> str:
    """Where in these (file, line) the user's code is, as a remark to follow a name."""
    return describe_caller([(*frame, linecache.getline(*frame).strip()) for frame in stack])


def _strided_arguments(node: Any, values: Mapping[Node, Any]) -> tuple[object, ...]:
    """`as_strided` addresses the memory of the tensor that its argument is a view of."""
    base, size, stride = node.args[:3]
    while getattr(base.target, "is_view", False) or base.target is operator.getitem:
        if base.target is operator.getitem and not base.args[0].target.is_view:
            break
        base = base.args[0]
    strides = base.meta["val"].stride()
    memory = values[base].transpose(sorted(range(len(strides)), key=lambda n: -strides[n])).ravel()
    return memory, size, stride, node.meta["val"].storage_offset()
