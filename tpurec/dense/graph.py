"""Runs a captured graph as a JAX function."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.registry import collecting_checks
from tpurec.tensors.conversion import jax_dtype, to_numpy

aten = torch.ops.aten

_SHAPE_ONLY = {aten.full_like.default}
_IGNORED = {aten._assert_tensor_metadata.default}


class Graph:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._stop_gradient = torch.ops.tpurec.stop_gradient.default
        self._external = torch.ops.tpurec.external.default
        self._lowerings: dict[Any, Any] = LOWERINGS | {
            operator.getitem: operator.getitem,
            self._stop_gradient: jax.lax.stop_gradient,
        }
        placeholders = program.graph.find_nodes(op="placeholder")
        self._inputs: list[Node] = []
        self._constants = {}
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self._inputs.append(node)
            else:
                self._constants[node] = to_numpy(program.constants[spec.target])
        self._outputs: Any = program.graph.output_node().args[0]
        self._calls = [
            node
            for node in program.graph.nodes
            if node.op == "call_function" and node.target not in _IGNORED
        ]
        self._check_lowerable()

    def _check_lowerable(self) -> None:
        known = self._lowerings.keys() | {self._external}
        if missing := sorted({str(n.target) for n in self._calls if n.target not in known}):
            raise NotImplementedError(
                f"tpurec.compile has no lowering for {', '.join(missing)}. Replace the layer that "
                "uses it, or train eagerly, where any PyTorch code works around the collections."
            )

    def output_like(self, position: int) -> torch.Tensor:
        return self._outputs[position].meta["val"]

    def is_copy_of_input(self, output: int, position: int) -> bool:
        node = self._outputs[output]
        return node.target is aten.clone.default and node.args[0] is self._inputs[position]

    def gradient_sources(self, output: int) -> tuple[set[int], set[str]]:
        """The inputs and the external values to which torch would pass this output's gradient.

        Optimizers skip the others, where a zero gradient would still decay them.
        """
        reached, stack = set(), [self._outputs[output]]
        while stack:
            node = stack.pop()
            value = node.meta.get("val")
            is_discrete = isinstance(value, torch.Tensor) and not value.is_floating_point()
            if node not in reached and not is_discrete:
                reached.add(node)
                if node.target not in (self._stop_gradient, self._external, *_SHAPE_ONLY):
                    stack += node.all_input_nodes
        inputs = {position for position, node in enumerate(self._inputs) if node in reached}
        return inputs, {node.args[1] for node in reached if node.target is self._external}

    def __call__(
        self, inputs: Sequence[Any], externals: Mapping[str, Any]
    ) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and whether every index was in range."""
        values = dict(zip(self._inputs, inputs, strict=True))
        values |= {node: jnp.asarray(constant) for node, constant in self._constants.items()}
        with collecting_checks() as checks:
            for node in self._calls:
                args: Any
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.target is self._external:
                    values[node] = externals[args[1]]
                    continue
                result = self._lowerings[node.target](*args, **kwargs)
                like = node.meta["val"]
                is_tensor = isinstance(like, torch.Tensor)
                values[node] = result.astype(jax_dtype(like.dtype)) if is_tensor else result
        return [values[node] for node in self._outputs], jnp.array([True, *checks]).all()
