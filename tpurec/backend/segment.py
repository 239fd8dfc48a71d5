"""A run of a graph's operators, compiled by XLA for each shape that it meets."""

import functools
import logging
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import torch
from jax.sharding import Mesh, NamedSharding
from jax.stages import Wrapped
from torch.fx import Node

from tpurec.compat.tracing import source_of
from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.dense.lowerings import LOWERINGS
from tpurec.dense.lowerings.registry import missing_lowering, source_line
from tpurec.dense.markers import outside_capture
from tpurec.dense.precision import matmul_precision
from tpurec.dense.randomness import draw_seed, key_of
from tpurec.embeddings.runtime.mesh import replicated, sharded
from tpurec.tensors.conversion import to_numpy, to_torch
from tpurec.tensors.memory import array_of, from_array, is_on_device

aten = torch.ops.aten

_MAX_PROGRAMS = 32
_log = logging.getLogger("tpurec")


def call_node(node: Any, values: Mapping[Node, Any]) -> object:
    args: Any
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    # A tensor that has been through XLA may have other strides than it was traced with.
    is_view = node.target in (aten.view.default, aten._unsafe_view.default)
    return (torch.reshape if is_view else node.target)(*args, **kwargs)


class Segment:
    """Nodes of a graph that run as one XLA program."""

    def __init__(self, nodes: Sequence[Node], mesh: Mesh) -> None:
        for node in nodes:
            if node.target not in LOWERINGS and node.target is not operator.getitem:
                raise missing_lowering(f"{node.target}{source_line(source_of(node))}")
        own, self._nodes, self._mesh = set(nodes), nodes, mesh
        sources = (source for node in nodes for source in node.all_input_nodes)
        self._inputs = [node for node in dict.fromkeys(sources) if node not in own]
        self._outputs = [node for node in nodes if not own.issuperset(node.users)]
        self._program = functools.lru_cache(_MAX_PROGRAMS)(self._compile)
        self._last: tuple[Hashable, ...] = ()

    def __call__(self, values: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
        inputs = [values[node] for node in self._inputs]
        signature = tuple((x.shape, x.dtype) if torch.is_tensor(x) else x for x in inputs)
        graph, program = self._program((*signature, torch.get_float32_matmul_precision()))
        arrays = [_upload(x, self._mesh) for x in inputs if torch.is_tensor(x)]
        results, in_range = program(arrays, draw_seed(graph))
        if not in_range:
            raise IndexError(
                "An index was out of range, an integer passed 32 bits, or an operator got a value "
                "that torch refuses. Run the batch without torch.compile to see where."
            )
        return {
            node: _as_traced(array, node.meta["val"])
            for node, array in zip(self._outputs, results, strict=True)
        }

    def _compile(self, signature: tuple[Any, ...]) -> tuple[Graph, Wrapped]:
        for was, now in zip(self._last, signature, strict=False):
            if was != now:
                _log.info("Recompiling a graph: %s changed to %s.", was, now)
                break
        self._last, (*described, precision) = signature, signature
        examples = [
            torch.empty(x[0], dtype=x[1], device="meta") for x in described if type(x) is tuple
        ]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = iter(tensors)
            inputs = (next(given) if type(x) is tuple else x for x in described)
            values = dict(zip(self._inputs, inputs, strict=True))
            for node in self._nodes:
                values[node] = call_node(node, values)
            return [values[node] for node in self._outputs]

        graph = outside_capture(lambda: Graph(capture(run, examples)))
        return graph, jit_graph(graph, examples, precision, self._mesh)


def jit_graph(
    graph: Graph, examples: Sequence[torch.Tensor], precision: str, mesh: Mesh
) -> Wrapped:
    def tower(arrays: list[jax.Array], seed: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        with matmul_precision(precision):
            return graph(arrays, {}, key_of(seed))

    shardings, whole = [_sharding(x, mesh) for x in examples], replicated(mesh)
    return jax.jit(tower, in_shardings=(shardings, whole), out_shardings=whole)


def _sharding(tensor: torch.Tensor, mesh: Mesh) -> NamedSharding:
    """Split where the devices get equal shares: they then share the work, and the upload."""
    return sharded(mesh) if tensor.dim() and len(tensor) % mesh.size == 0 else replicated(mesh)


def _upload(tensor: torch.Tensor, mesh: Mesh) -> jax.typing.ArrayLike:
    if is_on_device(tensor) and tensor.element_size() <= 4:
        return jax.device_put(array_of(tensor), _sharding(tensor, mesh))
    return to_numpy(tensor)


def _as_traced(array: jax.Array, like: torch.Tensor) -> torch.Tensor:
    """AOTAutograd rebuilds views of a result from the strides that it traced."""
    is_away, strides = like.device.type == "tpu", like.stride()
    tensor = from_array(array, like.dtype) if is_away else to_torch(array).to(like.dtype)
    order = sorted(range(like.dim()), key=lambda axis: -_hint(strides[axis]))
    if order == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=like.dtype, device=like.device).copy_(
        tensor
    )


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint
