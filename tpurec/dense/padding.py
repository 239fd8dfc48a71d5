"""Gives fixed sizes to a graph that was captured for any number of ids.

A jagged value has a symbolic first dimension. It may be padded if every operator that touches it
is one of those below, none of which lets a padded row reach a real one or a gradient.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from sympy import Expr, Symbol
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import Argument

from tpurec.compat.fields import schema
from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.dense.capture import capture
from tpurec.dense.graph import live_nodes
from tpurec.dense.markers import external, stop_gradient

aten, fbgemm = torch.ops.aten, torch.ops.fbgemm

Sizes = Mapping[Symbol, int]

_RESHAPES = {aten.view, aten._unsafe_view}
_COUNTING = {
    aten.arange,
    fbgemm.dense_to_jagged,
    fbgemm.dense_to_jagged_forward,
    fbgemm.offsets_range,
}
_MAKERS = _COUNTING | {aten.expand, aten.full, external.overloadpacket}
"""These make a jagged value of a given length, whose first rows do not depend on that length."""

_MOVES = _RESHAPES | {
    *(aten.unsqueeze, aten.squeeze, aten.permute, aten.slice, aten.select, aten.cat, aten.alias),
    *(aten.split_with_sizes, aten.clone, aten._to_copy, aten.full_like),
    stop_gradient.overloadpacket,
}
"""These compute nothing from a jagged operand. Each keeps the rows if it keeps their number."""

_JAGGED_OPERANDS = {
    aten.mm: {0},
    aten.addmm: {1},
    aten.bmm: {0, 1},
    aten.embedding: {1},
    aten.index_select: {2},
    aten.index: {1},
    aten.index_put: {1, 2},
    aten.native_layer_norm: {0},
    aten.native_dropout: {0},
    fbgemm.jagged_to_padded_dense: {0},
    fbgemm.jagged_to_padded_dense_forward: {0},
    fbgemm.jagged_1d_to_dense: {0},
    fbgemm.jagged_2d_to_dense: {0},
    fbgemm.segment_sum_csr: {2},
}
"""Operators to which rows of zeros are harmless, if just these arguments are jagged."""

_ALONG_DIM = {
    *(aten._softmax, aten._log_softmax, aten.cumsum, aten.sum, aten.mean, aten.var, aten.amax),
    *(aten.amin, aten.argmax, aten.any, aten.linalg_vector_norm, aten.gather),
}
_LOSS = aten.binary_cross_entropy_with_logits


def length_of(value: object) -> Expr:
    """The expression of a tensor's first size, if it is symbolic, and else None."""
    size: Any = value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else 0
    return size.node.expr if _is_symbolic(size) else None


def count_name(symbol: Symbol) -> str:
    """The external value that holds the true size of what is padded."""
    return f"count of {symbol}"


def find_obstacle(module: GraphModule) -> Node | None:
    """The first operator through which padding might reach a result."""
    nodes = (node for node in live_nodes(module.graph) if node.op == "call_function")
    return next((node for node in nodes if not _keeps_padding_apart(node)), None)


def with_sizes(module: GraphModule, sizes: Sizes, padded: bool) -> GraphModule:
    """`module` for these sizes. If `padded`, it masks the rows past each `count_name`."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    return capture(lambda *inputs: _Sizer(module, sizes, padded, inputs[0]).run(*inputs), examples)


def _is_symbolic(size: object) -> bool:
    return isinstance(size, torch.types.py_sym_types) and bool(size.node.expr.free_symbols)


def _values(tree: Argument) -> list[Any]:
    return tree_leaves(torch.fx.map_arg(tree, lambda node: node.meta.get("val")))


def _tensors(tree: Argument) -> list[torch.Tensor]:
    return [value for value in _values(tree) if isinstance(value, torch.Tensor)]


def _kind(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or _kind(node) is _LOSS


def _argument(node: Any, name: str) -> Any:
    for position, argument in enumerate(schema(node.target).arguments):
        if argument.name == name:
            given = node.args[position] if position < len(node.args) else argument.default_value
            return node.kwargs.get(name, given)
    return None


def _spans_rows(node: Node) -> bool:
    dims = _argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims
    return not dims or any(dim % _tensors(node.args[0])[0].dim() == 0 for dim in dims)


def _keeps_padding_apart(node: Node) -> bool:
    if isinstance(node.meta.get("val"), torch.types.py_sym_types):
        return True  # judged where it is used
    kind, tensors = _kind(node), _tensors((node, node.args, node.kwargs))
    lengths = {length_of(tensor) for tensor in tensors} - {None}
    takes_size = any(map(_is_symbolic, _values((node.args, node.kwargs))))
    if any(_is_symbolic(size) for tensor in tensors for size in tensor.shape[1:]):
        return False
    if not lengths:
        return not takes_size
    if not all(length.as_coeff_Mul()[1].is_Symbol for length in lengths):
        return False
    if len(lengths) > 1 and kind not in _RESHAPES:
        return False
    is_jagged = length_of(_tensors(node)[0]) is not None
    numbers = _values([arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, Node)])
    if any(
        _is_symbolic(n) and (kind not in _COUNTING or {n.node.expr} != lengths) for n in numbers
    ):
        return False  # a padded length would be used as a value
    if kind is aten.arange and isinstance(_argument(node, "start"), Node):
        return False
    if kind is operator.getitem or kind in _MAKERS:
        return is_jagged or kind is operator.getitem
    if kind in _MOVES:
        return is_jagged and any(map(length_of, _tensors(node.args[0])))
    if takes_size:
        return False
    if kind in _ALONG_DIM:
        return length_of(_tensors(node.args[0])[0]) is not None and (
            kind in (aten.sum, aten.mean) or not _spans_rows(node)
        )
    if kind is aten.index_put and not _argument(node, "accumulate"):
        return False
    if kind is aten.native_layer_norm and not _argument(node, "eps"):
        return False
    jagged = {at for at, arg in enumerate(node.args) if any(map(length_of, _tensors(arg)))}
    return _is_pointwise(node) or jagged == _JAGGED_OPERANDS.get(kind)


class _Sizer(Interpreter):
    """An interpreter that runs a graph with a number in place of each symbolic size."""

    def __init__(
        self, module: GraphModule, sizes: Sizes, padded: bool, anchor: torch.Tensor
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._sizes, self._padded, self._anchor = sizes, padded, anchor
        self._live = set(live_nodes(module.graph))

    def run_node(self, node: Node) -> object:
        like: Any = node.meta.get("val")
        if node.op != "call_function":
            return super().run_node(node)
        if node not in self._live:
            return None
        if isinstance(like, torch.types.py_sym_types):
            return self._number(like)
        args: Any
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        kind = _kind(node)
        if node.target is external:
            return external(args[0], args[1], list(map(self._number, like.shape)), like.dtype)
        if kind in _RESHAPES and node.target is not aten.view.dtype:
            return args[0].reshape(args[1])  # masking may have changed the strides
        lengths = [n for n in map(length_of, _tensors((node.args, node.kwargs))) if n is not None]
        if not self._padded or not lengths or kind in (*_MOVES, *_MAKERS, operator.getitem):
            return super().run_node(node)
        return self._run_masked(node, lengths[0], args, kwargs)

    def _number(self, size: Any) -> Any:
        if not isinstance(size, torch.types.py_sym_types):
            return size
        return size.node.pytype(size.node.expr.xreplace(self._sizes))

    def _run_masked(self, node: Any, length: Expr, args: Any, kwargs: Any) -> object:
        """Select, and never multiply: a padded row may hold NaN, going forward or backward."""
        rows_each, symbol = length.as_coeff_Mul()
        count = int(rows_each) * external(self._anchor, count_name(symbol), [], torch.int32)
        is_padding = torch.arange(int(rows_each) * self._sizes[symbol]) >= count

        def masked(x: torch.Tensor, filler: int) -> torch.Tensor:
            return x.masked_fill(is_padding.view(-1, *[1] * (x.dim() - 1)), filler)

        def mean(
            x: torch.Tensor, dim: Any = None, keepdim: bool = False, **options: Any
        ) -> torch.Tensor:
            total = x.sum(dim, keepdim, **options)
            return total / (count * (math.prod(x.shape[1:]) // max(1, total.numel())))

        if _is_pointwise(node):
            # Operands that broadcast are masked too, since their gradients sum over the rows.
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            shape = torch.broadcast_shapes(*(x.shape for x in tensors))
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: masked(x.expand(shape), 1), (args, kwargs)
            )
            if _kind(node) is not _LOSS:
                return node.target(*args, **kwargs).to(node.meta["val"].dtype)
            each = masked(node.target(*args[:4], reduction=0), 0)
            return (torch.clone, mean, torch.sum)[_argument(node, "reduction")](each)
        args = torch.fx.map_arg(
            node.args,
            lambda arg: masked(self.env[arg], 0) if length_of(arg.meta["val"]) else self.env[arg],
        )
        is_mean = _kind(node) is aten.mean and _spans_rows(node)
        return (mean if is_mean else node.target)(*args, **kwargs)
