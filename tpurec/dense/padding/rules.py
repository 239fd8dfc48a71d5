"""How each family of operators runs on padded arrays. Most rules wrap the usual lowering."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.fx import Node

from tpurec.dense.lowerings import jagged
from tpurec.dense.lowerings.calling import call_lowering
from tpurec.dense.lowerings.jagged import fbgemm
from tpurec.dense.lowerings.registry import cast_like, checking_only, require, require_in_range
from tpurec.dense.padding import labels as labelling
from tpurec.dense.padding.arrays import Axis, Layout, Padded, has_padding, is_dealt, resized, room
from tpurec.dense.padding.labels import Label, argument, kind_of, labels_of, picked_dims
from tpurec.dense.padding.sizes import node_shape, operands_of, results_of, shape_of, varies

aten = torch.ops.aten


class Call(NamedTuple):
    """A node with its arguments, which hold a `Padded` for a tensor and an expression for a size.

    `axes` are for its first result, where no operand decides them.
    """

    node: Node
    args: Any
    kwargs: Any
    layout: Layout
    axes: tuple[Axis, ...]

    @property
    def operands(self) -> list[Padded]:
        found: list[Padded] = []
        _with_tensors((self.args, self.kwargs), found.append)
        return found

    def lower(self, operands: Iterable[Padded], **given: object) -> Any:
        """The lowering's result for these operands, and with some arguments given by name."""
        arrays = (x.array for x in operands)
        args, kwargs = _with_tensors((self.args, self.kwargs), lambda _: next(arrays))
        pairs = zip(labelling.argument_names(self.node), args, strict=False)
        args = [given[name] if name in given else self.layout.value(own) for name, own in pairs]
        kwargs = {name: self.layout.value(own) for name, own in kwargs.items()}
        return call_lowering(self.node, args, kwargs)


Rule = Callable[[Call], Any]


def _with_tensors(tree: Any, function: Callable[[Padded], Any]) -> Any:
    return torch.fx.node.map_aggregate(tree, lambda x: function(x) if isinstance(x, Padded) else x)


def rule_for(node: Node) -> Rule | None:
    """None if padding could reach the operator's result."""
    kind = kind_of(node)
    if node.target in labelling.RESHAPES:
        return _reshape
    if kind in _OWN_RULES:
        rule, suits = _OWN_RULES[kind]
        return rule if suits(node) else None
    if labels_of(node) is None:
        return None
    if labelling.is_elementwise(node):
        return _elementwise
    return _pick if kind in labelling.PICKING else _BY_LABELS.get(kind, _compute)


def _aligned(
    layout: Layout, operands: Sequence[Padded], labels: Sequence[Sequence[Label]]
) -> tuple[list[Padded], dict[Label, Axis]]:
    """The operands with one layout for each label, which is a table's or else the first one's."""
    pairs = (zip(own, x.axes, strict=True) for x, own in zip(operands, labels, strict=True))
    common: dict[Label, Axis] = {n: a for own in pairs for n, a in own if is_dealt(a)}
    aligned = []
    for x, own in zip(operands, labels, strict=True):
        axes = [
            layout.compact_form(axis) if label is None else common.setdefault(label, axis)
            for axis, label in zip(x.axes, own, strict=True)
        ]
        aligned.append(layout.arranged_as(x, axes))
    return aligned, common


def _labels(call: Call) -> labelling.Labels:
    labels = labels_of(call.node)
    assert labels is not None
    return labels


def _result_axes(call: Call, common: dict[Label, Axis]) -> tuple[Axis, ...]:
    return tuple(common.get(dim, axis) for dim, axis in enumerate(call.axes))


def _results(call: Call, result: Any, axes: Sequence[Axis], mask: bool = True) -> Any:
    """Further results have the first one's layout, in the axes that they share with it."""
    first = node_shape(call.node)

    def padded(array: jax.Array, like: torch.Tensor) -> Padded:
        own = tuple(
            axes[dim] if first[dim : dim + 1] == (size,) else call.layout.axis(size)
            for dim, size in enumerate(shape_of(like))
        )
        for dim, axis in enumerate(own):
            array = resized(array, dim, room(axis))
        return call.layout.masked(Padded(array, own)) if mask else Padded(array, own)

    likes = results_of(call.node)
    return list(map(padded, result, likes)) if isinstance(result, list) else padded(result, *likes)


def _elementwise(call: Call) -> Any:
    labels, layout = _labels(call).operands, call.layout
    operands, common = _aligned(layout, call.operands, labels)
    axes = _result_axes(call, common)

    def spread(x: Padded, own: Sequence[Label]) -> Padded:
        """The gradient of what is broadcast is a sum, which the padding must stay out of."""
        dims = [dim for dim in range(len(axes)) if dim not in own]
        if not jnp.issubdtype(x.array.dtype, jnp.inexact):
            return x
        is_real = layout.is_real(axes, dims)
        fixed = jax.lax.stop_gradient(x.array)
        return x if is_real is None else replace(x, array=jnp.where(is_real, x.array, fixed))

    operands = list(map(spread, operands, labels))
    if len(operands) > 1 and kind_of(call.node) in (aten.copy, aten.bernoulli):
        shape = list(map(room, axes))
        operands[0] = replace(operands[0], array=jnp.broadcast_to(operands[0].array, shape))
    with checking_only(layout.is_real(axes)):
        return _results(call, call.lower(operands), axes, mask=False)


def _fill_for(dtype: Any, fill: float) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact) or math.isfinite(fill):
        return fill
    if dtype == jnp.bool:
        return not fill < 0
    return jnp.iinfo(dtype).min if fill < 0 else jnp.iinfo(dtype).max


def _compute(call: Call) -> Any:
    labels, layout, node = _labels(call), call.layout, call.node
    operands, common = _aligned(layout, call.operands, labels.operands)
    if kind_of(node) in labelling.EXTREMES:
        for dim in labelling.reduced_dims(node, len(operands[0].axes)):
            require(layout.length(operands[0].axes[dim]) > 0, "a maximum or minimum is of nothing.")
    filled = [layout.masked(x, _fill_for(x.array.dtype, labels.fill)) for x in operands]
    axes = _result_axes(call, common)
    # `N` is the number of samples, which a group norm is told.
    return _results(call, call.lower(filled, N=len(filled[0].array) if axes else 0), axes)


def _mean(call: Call) -> Padded:
    """The lowering has divided by the room."""
    mean, axes = _compute(call), call.args[0].axes
    own = [
        axes[dim] for dim in labelling.reduced_dims(call.node, len(axes)) if has_padding(axes[dim])
    ]
    factor = math.prod(room(axis) / call.layout.length(axis) for axis in own)
    return replace(mean, array=mean.array * factor)


def _make(call: Call) -> Padded:
    return Padded(call.lower([], size=list(map(room, call.axes))), call.axes)


def _count_up(call: Call) -> Padded:
    start, _, step = map(call.layout.value, (*call.args, 1)[:3])
    values = start + step * call.layout.positions(call.axes[0])
    return Padded(cast_like(values, call.node.meta["val"]), call.axes)


def _expand(call: Call) -> Padded:
    (x,), common = _aligned(call.layout, call.operands, _labels(call).operands)
    axes = _result_axes(call, common)
    spread = Padded(jnp.broadcast_to(x.array, list(map(room, axes))), axes)
    is_widened = any(has_padding(axis) and dim not in common for dim, axis in enumerate(axes))
    return call.layout.masked(spread) if is_widened else replace(spread, is_zeroed=x.is_zeroed)


def _permute(call: Call) -> Padded:
    x, dims = call.args
    return replace(x, array=x.array.transpose(dims), axes=tuple(x.axes[dim] for dim in dims))


def _reshape(call: Call) -> Padded:
    return call.layout.reshaped(call.args[0], node_shape(call.node), call.axes)


def _slice(call: Call) -> Padded:
    layout, x, dim = call.layout, call.args[0], argument(call.node, "dim") % len(call.axes)
    given = dict(zip(labelling.argument_names(call.node), call.args, strict=False))
    start, step = layout.value(given.get("start") or 0), layout.value(given.get("step", 1))
    old, axis = x.axes[dim], call.axes[dim]
    if all(extent.is_full for extent in (*old, *axis)) and isinstance(start + step, int):
        array = jax.lax.slice_in_dim(x.array, *_fixed_range(start, step, old, axis), axis=dim)
        return replace(x.with_axis(dim, axis, array), is_zeroed=x.is_zeroed)
    if isinstance(start + step, int) and (start, step) == (0, 1):
        return layout.masked(layout.arranged(x, dim, axis))
    start = jnp.where(start < 0, jnp.maximum(start + layout.length(old), 0), start)
    places = layout.places(old, start + step * layout.positions(axis))
    return layout.masked(x.with_axis(dim, axis, jnp.take(x.array, places, dim, mode="clip")))


def _fixed_range(start: int, step: int, old: Axis, new: Axis) -> tuple[int, int, int]:
    kept = range(room(old))[start::step][: room(new)]
    return (kept[0], kept[-1] + 1, step) if kept else (0, 0, 1)


def _select(call: Call) -> Padded:
    x, dim, index = call.args
    dim, index = dim % len(x.axes), call.layout.value(index)
    position = jnp.where(index < 0, index + call.layout.length(x.axes[dim]), index)
    place = call.layout.places(x.axes[dim], position)
    array = jax.lax.dynamic_index_in_dim(x.array, place, dim, keepdims=False)
    return Padded(array, (*x.axes[:dim], *x.axes[dim + 1 :]), x.is_zeroed)


def _concatenate(call: Call) -> Padded:
    layout, rank = call.layout, len(call.axes)
    dim = argument(call.node, "dim") % rank
    parts = [x for x in call.operands if len(x.axes) == rank]
    labels = [[None if n == dim else n for n in range(rank)]] * len(parts)
    parts, common = _aligned(layout, parts, labels)
    axes, arrays = _result_axes(call, common), [x.array for x in parts]
    arrays = cast_like(arrays, [call.node.meta["val"]] * len(parts))
    if not any(has_padding(x.axes[dim]) for x in parts[:-1]):
        return Padded(resized(jnp.concatenate(arrays, dim), dim, room(axes[dim])), axes)
    # Each part covers the padding of the one before it.
    whole = resized(arrays[0], dim, room(axes[dim]) + max(own.shape[dim] for own in arrays[1:]))
    start = 0
    for before, array in zip(parts, arrays[1:], strict=False):
        start += layout.length(before.axes[dim])
        whole = jax.lax.dynamic_update_slice_in_dim(whole, array, start, dim)
    return Padded(resized(whole, dim, room(axes[dim])), axes)


def _as_places(call: Call, axis: Axis, index: Padded) -> Padded:
    """Checked indices into a tensor's axis, as places in its array."""
    length, layout = call.layout.length(axis), call.layout
    may_be_negative = kind_of(call.node) in (aten.index, aten.index_put)
    with checking_only(layout.is_real(index.axes)):
        require_in_range(index.array, -length if may_be_negative else 0, length)
    positions = jnp.where(index.array < 0, index.array + length, index.array)
    return Padded(layout.places(axis, positions), index.axes)


def _pick(call: Call) -> Padded:
    (own, *labels), (source, *indices) = _labels(call).operands, call.operands
    indices, common = _aligned(call.layout, indices, labels)
    axes = [
        axis if label is None else common.setdefault(label, axis)
        for axis, label in zip(source.axes, own, strict=True)
    ]
    source = call.layout.arranged_as(source, axes)
    places = [_as_places(call, axes[dim], x) for dim, x in zip(picked_dims(call.node), indices)]  # noqa: B905
    given = {}
    if kind_of(call.node) is aten.embedding and call.args[2:]:
        row = call.layout.value(call.args[2])
        given["padding_idx"] = jnp.where(row < 0, -1, call.layout.places(axes[0], jnp.int32(row)))
    return _results(call, call.lower([source, *places], **given), _result_axes(call, common))


def _write(call: Call, target: Padded, indices: Sequence[Padded], *values: Padded) -> Padded:
    """The padding of the indices points to a spare place, which is then cut off."""
    layout, dims = call.layout, picked_dims(call.node)
    places = [_as_places(call, target.axes[n], x) for n, x in zip(dims, indices, strict=True)]
    first, spare = places[0].array, room(target.axes[dims[0]])
    for is_real in (layout.is_real(index.axes) for index in indices):
        first = first if is_real is None else jnp.where(is_real, first, spare)
    wider = replace(target, array=resized(layout.masked(target).array, dims[0], spare + 1))
    places[0] = replace(places[0], array=first)
    written = call.lower([wider, *places, *map(layout.masked, values)])
    return layout.masked(Padded(resized(written, dims[0], spare), target.axes))


def _put(call: Call) -> Padded:
    target, *indices, values = call.operands
    shapes = list(map(node_shape, operands_of(call.node)))
    own, labels = labelling.index_labels(picked_dims(call.node), len(shapes[0]), shapes[1:-1])
    indices, common = _aligned(call.layout, indices, labels)
    common |= {n: axis for n, axis in zip(own, target.axes, strict=True) if n is not None}
    dims = enumerate(shapes[-1], len(common) - len(shapes[-1]))
    values = call.layout.arranged_as(values, [() if n == 1 else common[at] for at, n in dims])
    return _write(call, target, indices, values)


def _scatter(call: Call) -> Padded:
    (target, index, *source), (dim,) = call.operands, picked_dims(call.node)
    shapes = list(map(node_shape, operands_of(call.node)))
    others = [n for n, size in enumerate(shapes[1]) if n != dim and size == shapes[0][n]]
    layouts = [
        axis if n in (dim, *others) else call.layout.compact_form(axis)
        for n, axis in enumerate(target.axes)
    ]
    target = call.layout.arranged_as(target, layouts)
    axes = [
        layouts[n] if n in others else call.layout.compact_form(own)
        for n, own in enumerate(index.axes)
    ]
    index, *source = (call.layout.arranged_as(x, axes[: len(x.axes)]) for x in (index, *source))
    return _write(call, target, [index], *source)


def _can_scatter(node: Node) -> bool:
    """Along the other axes the index must cover the target, or both be of fixed sizes."""
    target, index = map(node_shape, operands_of(node)[:2])
    pairs = (pair for n, pair in enumerate(zip(target, index)) if n not in picked_dims(node))  # noqa: B905
    return bool(target and index) and all(a == b or not (varies(a) or varies(b)) for a, b in pairs)


def _can_put(node: Node) -> bool:
    return all(
        own.meta["val"].dtype not in (torch.bool, torch.uint8) for own in operands_of(node)[1:-1]
    )


def _compact(call: Call) -> list[Padded]:
    labels = [[None] * len(x.axes) for x in call.operands]
    return _aligned(call.layout, call.operands, labels)[0]


def _to_padded(call: Call) -> Padded:
    values, *offsets = _compact(call)
    padding = call.layout.value(call.kwargs.get("padding_value", (*call.args, 0)[3]))
    jagged.require_enough_rows(offsets[-1].array, call.layout.length(values.axes[0]))
    lengths = [room(axis) for axis in call.axes[1 : len(offsets) + 1]]
    array = jagged.to_padded(values.array, [own.array for own in offsets], lengths, padding)
    return _results(call, array, call.axes)


def _to_jagged(call: Call) -> Any:
    dense, *offsets = _compact(call)
    jagged.require_enough_rows(offsets[-1].array, call.layout.length(call.axes[0]))
    levels, total = [own.array for own in offsets], room(call.axes[0])
    array = jagged.from_padded(call.layout.masked(dense).array, levels, total)
    for dim, axis in enumerate(call.axes):
        array = resized(array, dim, room(axis))
    values = Padded(array, call.axes, is_zeroed=True)
    return [values, offsets] if kind_of(call.node) is fbgemm.dense_to_jagged else values


def _along_bags(call: Call) -> Padded:
    operands = map(call.layout.masked, _compact(call))
    # `range_size` is the length that `offsets_range` is to give.
    return _results(call, call.lower(operands, range_size=room(call.axes[0])), call.axes)


def _has_fixed_offsets(node: Node) -> bool:
    offsets = operands_of(node)[:1] if kind_of(node) in _OFFSETS_FIRST else operands_of(node)[1:]
    return not any(varies(size) for own in offsets for size in node_shape(own))


def _always(node: Node) -> bool:
    return True


_OFFSETS_FIRST = (fbgemm.offsets_range, fbgemm.segment_sum_csr)

_BY_LABELS: dict[object, Rule] = {aten.expand: _expand, aten.permute: _permute, aten.mean: _mean}
_BY_LABELS |= dict.fromkeys(labelling.FACTORIES, _make)

_OWN_RULES: dict[object, tuple[Rule, Callable[[Node], bool]]] = {
    operator.getitem: (lambda call: call.args[0][call.args[1]], _always),
    aten.arange: (_count_up, _always),
    aten.slice: (_slice, _always),
    aten.select: (_select, _always),
    aten.cat: (_concatenate, _always),
    aten.index_put: (_put, _can_put),
    **dict.fromkeys(
        (aten.scatter, aten.scatter_add, aten.scatter_reduce), (_scatter, _can_scatter)
    ),
    **dict.fromkeys(jagged.TO_PADDED, (_to_padded, _has_fixed_offsets)),
    **dict.fromkeys(jagged.TO_JAGGED, (_to_jagged, _has_fixed_offsets)),
    **dict.fromkeys(_OFFSETS_FIRST, (_along_bags, _has_fixed_offsets)),
}
