"""Lookups with far more ids than their table has rows, such as those of sampled negatives.

Each row is then read once, and spread to its ids in the tower. What the model computes from each
row alone, such as its length, is computed before that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpurec.dense.markers import is_random
from tpurec.dense.padding.labels import is_elementwise, kind_of, reduced_dims
from tpurec.dense.padding.sizes import is_number, node_shape, operands_of

aten = torch.ops.aten

MIN_IDS, MIN_REPEATS = 2**16, 4

IS_SPREAD = "spreads distinct rows"
"""In the `meta` of an `embedding` node, if each row of its weight is taken."""


def distinct(num_rows: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.unique` with its inverse, but with no sort. Bad ids are left for the lookup."""
    if ids.numel() and not (0 <= ids.min() <= ids.max() < num_rows):
        return ids.unique(return_inverse=True)
    is_taken = torch.bincount(ids.reshape(-1), minlength=num_rows) > 0
    return is_taken.nonzero()[:, 0], (is_taken.cumsum(0, dtype=torch.int32) - 1)[ids]


def compute_before_spreading(graph: Graph) -> None:
    for node in list(graph.nodes):
        operands = operands_of(node) if node.op == "call_function" else []
        if not operands or not all(IS_SPREAD in own.meta for own in operands):
            continue
        ids: Any = operands[0].args[1]
        if any(own.args[1] is not ids for own in operands):
            continue
        if (arguments := _for_rows(node, len(node_shape(ids)))) is not None:
            with graph.inserting_before(node):
                rows = graph.call_function(node.target, *arguments)
            args, kwargs = torch.fx.map_arg(arguments, lambda own: own.meta["val"])
            with node.meta["val"].fake_mode:
                rows.meta.update(node.meta, val=node.target(*args, **kwargs))
            node.target, node.args, node.kwargs = aten.embedding.default, (rows, ids), {}
            node.meta[IS_SPREAD] = True


def _for_rows(node: Node, depth: int) -> Any:
    """Its arguments, if it acts on each row alone and gives a row. The ids have `depth` axes."""
    like = node.meta.get("val")
    # The gradient sums over a row's repeats, which in a narrower type would stall.
    if not isinstance(like, Tensor) or like.dtype != torch.float32 or like.dim() != depth + 1:
        return None
    if is_random(node) or any(map(is_number, node.all_input_nodes)):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda own: own.args[0])
    if is_elementwise(node):
        return args, kwargs
    if kind_of(node) in (aten.sum, aten.mean, aten.linalg_vector_norm) and reduced_dims(
        node, depth + 1
    ) == [depth]:
        return tuple([1] if isinstance(own, list) else own for own in args), kwargs
    return None
