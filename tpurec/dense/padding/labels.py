"""How the axes of an operator's operands correspond to those of its result, as in an einsum."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tpurec.compat.fields import schema
from tpurec.compat.symbols import Size
from tpurec.dense.lowerings.jagged import fbgemm
from tpurec.dense.markers import stop_gradient
from tpurec.dense.padding.sizes import is_varying_number, node_shape, operands_of, varies

aten = torch.ops.aten

SUMMED = -1
"""The label of an axis that is reduced in no particular order. The first is -1, then -2."""

Label = int | None
"""An axis of the result, or one that is `SUMMED`. None is for one whose order matters."""


class Labels(NamedTuple):
    """A label for each axis of each tensor operand.

    Args:
        fill: what padding must hold to leave the result alone.
        across: the result's axes along which elements depend on one another.
    """

    operands: Sequence[Sequence[Label]]
    fill: float = 0
    across: Sequence[int] = ()


_ELEMENTWISE = {
    *(aten.alias, aten._to_copy, aten.lift_fresh_copy, aten.copy, aten.full_like, aten.fill),
    *(aten.zero, aten.complex, aten.polar, aten.native_dropout, aten.rand_like, aten.randn_like),
    *(aten.uniform, aten.normal_functional, aten.exponential, aten.randint_like, aten.random),
    *(aten.bernoulli, stop_gradient.overloadpacket),
}
LOSSES = {aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits}

FACTORIES = {aten.full, aten.empty, aten.rand, aten.randn, aten.randint, aten.scalar_tensor}
FACTORIES |= {aten.empty_strided, aten.empty_permuted}
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dims}

_PRODUCTS: dict[object, list[tuple[Label, ...]]] = {
    aten.mm: [(0, SUMMED), (SUMMED, 1)],
    aten.bmm: [(0, 1, SUMMED), (0, SUMMED, 2)],
    aten.mv: [(0, SUMMED), (SUMMED,)],
    aten.dot: [(SUMMED,), (SUMMED,)],
}
_PRODUCTS |= {aten.addmm: _PRODUCTS[aten.mm], aten.addmv: _PRODUCTS[aten.mv]}

_REDUCTIONS = {aten.sum: 0, aten.mean: 0, aten.any: 0, aten.prod: 1, aten.linalg_vector_norm: 0}
EXTREMES = dict.fromkeys((aten.amax, aten.max, aten.argmax), -math.inf)
EXTREMES |= dict.fromkeys((aten.amin, aten.min, aten.argmin), math.inf)
_VARIANCES = {aten.var, aten.std, aten.var_mean, aten.std_mean}
_SOFTMAXES = {aten._softmax, aten._log_softmax, aten._safe_softmax}
_IN_ORDER = {aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.sort, aten.topk}
_IN_ORDER |= {fbgemm.asynchronous_inclusive_cumsum, fbgemm.asynchronous_exclusive_cumsum}
_IN_ORDER |= {fbgemm.asynchronous_complete_cumsum}


def kind_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def argument(node: Any, name: str, otherwise: object = None) -> Any:
    for position, own in enumerate(schema(node.target).arguments):
        if own.name == name:
            given = node.args[position] if position < len(node.args) else own.default_value
            return node.kwargs.get(name, given)
    return otherwise


def argument_names(node: Any) -> list[str]:
    return [own.name for own in schema(node.target).arguments]


def is_elementwise(node: Node) -> bool:
    if kind_of(node) in LOSSES:
        return not argument(node, "reduction")
    return kind_of(node) in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def labels_of(node: Node) -> Labels | None:
    """None if the operator, with these arguments, cannot be told in labels."""
    kind = kind_of(node)
    if kind in FACTORIES:
        return Labels([])
    listed = (
        own for arg in node.args if isinstance(arg, list) for own in arg if isinstance(own, Node)
    )
    if kind is not aten.expand and any(map(is_varying_number, listed)):
        return None
    rule: Any = _broadcasting if is_elementwise(node) else _RULES.get(kind)
    return None if rule is None else rule(node, *map(node_shape, operands_of(node)))


def broadcast(shape: Sequence[Size], result: Sequence[Size], first: int = 0) -> list[Label]:
    """The labels of an operand that is broadcast to `result`, whose axes count from `first`."""
    start = len(result) - len(shape)
    return [
        None if size == 1 and result[at] != 1 else first + at
        for at, size in enumerate(shape, start)
    ]


def _broadcasting(node: Node, *shapes: Any) -> Labels:
    return Labels([broadcast(shape, node_shape(node)) for shape in shapes])


def _permute(node: Node, shape: Any) -> Labels:
    order = [dim % len(shape) for dim in argument(node, "dims")]
    return Labels([list(map(order.index, range(len(shape))))])


def _product(node: Node, *shapes: Any) -> Labels:
    biases = (broadcast(shape, node_shape(node)) for shape in shapes[:-2])
    return Labels([*biases, *_PRODUCTS[kind_of(node)]])


def reduced_dims(node: Node, rank: int) -> list[int]:
    dims = argument(node, "dim")
    if dims == [] and node.target is aten.any.dims:
        return []
    return [
        dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))
    ]


def _reduction(node: Node, shape: Any) -> Labels | None:
    kind, dims = kind_of(node), reduced_dims(node, len(shape))
    gives_places = kind in (aten.argmax, aten.argmin) or node.target in (aten.max.dim, aten.min.dim)
    has_no_filler = kind in _VARIANCES or argument(node, "ord", 1) < 0
    unpadded = dims if has_no_filler else dims[1:] if gives_places else ()
    if any(varies(size) for dim, size in enumerate(shape) if dim in unpadded):
        return None
    kept = [n for n in range(len(shape)) if n not in dims or argument(node, "keepdim")]
    labels = [
        kept.index(n) if n not in dims else None if gives_places or has_no_filler else SUMMED - n
        for n in range(len(shape))
    ]
    return Labels([labels], (_REDUCTIONS | EXTREMES).get(kind, 0))


def _softmax(node: Node, shape: Any) -> Labels:
    return Labels([range(len(shape))], -math.inf, reduced_dims(node, len(shape)))


def _in_order(node: Node, shape: Any) -> Labels | None:
    """In a ranking the padding comes last. NaN ranks above all numbers."""
    if isinstance(k := argument(node, "k"), Node) and is_varying_number(k):
        return None
    dim = argument(node, "dim", -1) % max(len(shape), 1)
    falls = argument(node, "descending") or argument(node, "largest")
    fill = 0 if kind_of(node) not in (aten.sort, aten.topk) else -math.inf if falls else math.nan
    return Labels([[None if n == dim else n for n in range(len(shape))]], fill)


def _by_sample(count: Callable[[Node, int], int]) -> Callable[..., Labels | None]:
    """The first operand's first `count` axes are the result's. No other may vary."""

    def rule(node: Node, shape: Any, *others: Any) -> Labels | None:
        kept = count(node, len(shape))
        if any(varies(size) for own in (shape[kept:], *others) for size in own):
            return None
        if argument(node, "eps") == 0:  # a row of padding would give NaN to the weight's gradient
            return None
        first = [n if n < kept else None for n in range(len(shape))]
        return Labels([first, *([None] * len(own) for own in others)])

    return rule


def _convolution(node: Node, shape: Any, *others: Any) -> Labels | None:
    """Zeros in the padding are what it pads with itself."""
    if any(varies(size) for own in (shape[1:2], *others) for size in own):
        return None
    return Labels([[0, *[None] * (len(shape) - 1)], *([None] * len(own) for own in others)])


def _search(node: Node, ordered: Any, shape: Any, *others: Any) -> Labels | None:
    if len(ordered) > 1 or others:
        return None
    return None if varies(ordered[0]) else Labels([[None], range(len(shape))])


def _select(node: Node, source: Any, index: Any) -> Labels:
    """`index_select`."""
    dim = argument(node, "dim") % max(len(source), 1)
    return Labels([[None if n == dim else n for n in range(len(source))], [dim][: len(index)]])


def _gather(node: Node, source: Any, index: Any) -> Labels:
    dim = argument(node, "dim") % max(len(source), 1)
    return Labels([[None if n == dim else n for n in range(len(source))], range(len(index))])


def _embedding(node: Node, weight: Any, ids: Any) -> Labels | None:
    if argument(node, "scale_grad_by_freq"):
        return None
    return Labels([[None, len(ids)], range(len(ids))])


def index_labels(
    picked: Sequence[int], rank: int, indices: Sequence[Sequence[Size]]
) -> tuple[list[Label], list[list[Label]]]:
    """The labels of a tensor of this rank, and of the indices into its `picked` axes."""
    depth = max(map(len, indices))
    sizes = [[own[n] for own in indices if len(own) >= -n] for n in range(-depth, 0)]
    shape = [next((size for size in own if size != 1), 1) for own in sizes]
    first = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    others = iter([n for n in range(rank - len(picked) + depth) if not first <= n < first + depth])
    source = [None if n in picked else next(others) for n in range(rank)]
    return source, [broadcast(own, shape, first) for own in indices]


def picked_dims(node: Any) -> list[int]:
    """The axes of its first operand that an operator has indices into."""
    if kind_of(node) in (aten.index, aten.index_put):
        return [dim for dim, index in enumerate(node.args[1]) if index is not None]
    return [argument(node, "dim", 0) % max(len(node_shape(node.args[0])), 1)]


def _index(node: Node, shape: Any, *indices: Any) -> Labels:
    source, own = index_labels(picked_dims(node), len(shape), indices)
    return Labels([source, *own])


PICKING: dict[object, Callable[..., Labels | None]] = {aten.index: _index, aten.gather: _gather}
PICKING |= {aten.index_select: _select, aten.embedding: _embedding}

_RULES: dict[object, Callable[..., Labels | None]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys((*_REDUCTIONS, *EXTREMES, *_VARIANCES), _reduction),
    **dict.fromkeys(_SOFTMAXES, _softmax),
    **dict.fromkeys(_IN_ORDER, _in_order),
    **PICKING,
    aten.expand: _broadcasting,
    aten.permute: _permute,
    aten.convolution: _convolution,
    aten.searchsorted: _search,
    aten.bucketize: _by_sample(lambda _, rank: rank),
    aten.view_as_real: _by_sample(lambda _, rank: rank),
    aten.view_as_complex: _by_sample(lambda _, rank: rank - 1),
    aten.native_layer_norm: _by_sample(lambda node, rank: rank - len(node.args[1])),  # type: ignore[arg-type]
    aten.native_group_norm: _by_sample(lambda _, rank: 1),
}
