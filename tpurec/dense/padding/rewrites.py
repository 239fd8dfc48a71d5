"""Decompositions into the operators that allow padding. They apply only where a size varies.

Some only look at sizes. That makes tracing decide a comparison for which it would otherwise make
up a new symbol, whose value the host could not know.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpurec.compat import tracing
from tpurec.compat.pytree import tree_leaves
from tpurec.compat.symbols import expression
from tpurec.dense.padding.sizes import varies

aten = torch.ops.aten

REWRITES: tracing.Decompositions = {}

_MEAN = 1


def _has_varying_size(*tree: object) -> bool:
    sizes = (n for x in tree_leaves(tree) for n in (x.shape if isinstance(x, Tensor) else [x]))
    return any(varies(expression(size)) for size in sizes)


def _rewrites(*operators: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        def if_varying(*args: Any, **kwargs: Any) -> Any:
            return rewrite(*args, **kwargs) if _has_varying_size(args, kwargs) else NotImplemented

        REWRITES.update(dict.fromkeys(operators, if_varying))
        return rewrite

    return register


def for_varying_sizes(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The call to make in place of one of torch's, before torch works out its result's shape."""
    if function in (Tensor.squeeze, torch.squeeze) and _has_varying_size(args, kwargs):
        given = tree_leaves([args, kwargs])
        return _squeeze, sorted(given, key=lambda own: not isinstance(own, Tensor)), {}
    is_indexing = function in (Tensor.__getitem__, Tensor.__setitem__)
    return function, (args[0], _with_items(args[1]), *args[2:]) if is_indexing else args, kwargs


def _squeeze(x: Tensor, *dims: int) -> Tensor:
    """Torch's tracing would take a varying size for one that is not 1."""
    dropped = {dim % x.dim() for dim in dims or range(x.dim()) if x.shape[dim] == 1}
    return x[tuple(0 if dim in dropped else slice(None) for dim in range(x.dim()))]


def _with_items(index: Any) -> Any:
    """A slice's bound that is a tensor becomes its item, which may be symbolic."""
    if type(index) is not slice:
        return tuple(map(_with_items, index)) if type(index) is tuple else index
    bounds = index.start, index.stop, index.step
    return slice(*(n.item() if tracing.is_traced(n) else n for n in bounds))


def _bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    def within(bound: Any) -> Any:
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return size if (type(bound) is int and bound == sys.maxsize) or bound > size else bound

    start, end = 0 if start is None else within(start), size if end is None else within(end)
    return start, end if end >= start else start


@_rewrites(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    _bounds(x.shape[dim], start, end)
    return NotImplemented


@_rewrites(aten.select.int)
def _select(x: Tensor, dim: int, index: Any) -> Any:
    if not (index >= -x.shape[dim] if index < 0 else index < x.shape[dim]):
        raise IndexError(f"An index is out of range for dimension {dim}.")
    return NotImplemented


@_rewrites(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    tracing.check(sum(sizes) == x.shape[dim], lambda: "The parts' sizes must add up to the whole.")
    ends = [sum(sizes[:n]) for n in range(len(sizes) + 1)]
    return [aten.slice(x, dim, *ends[n : n + 2]) for n in range(len(sizes))]


@_rewrites(aten.slice_scatter.default)
def _put_slice(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    start, end = _bounds(x.shape[dim], start, end)
    if step == 1:
        parts = aten.slice(x, dim, 0, start), source.to(x.dtype), aten.slice(x, dim, end)
        return torch.cat(parts, dim)
    return aten.index_put(x, [*[None] * (dim % x.dim()), torch.arange(start, end, step)], source)


@_rewrites(aten.select_scatter.default)
def _put_selected(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return _put_slice(x, source.unsqueeze(dim), dim, index, index + 1)


@_rewrites(aten.constant_pad_nd.default)
def _pad(x: Tensor, widths: Sequence[Any], value: float = 0) -> Tensor:
    for at, width in enumerate(widths):
        dim, is_after = x.dim() - 1 - at // 2, at % 2
        if width < 0:
            x = aten.slice(x, dim, 0, width) if is_after else aten.slice(x, dim, -width)
        elif type(width) is not int or width:
            added = x.new_full([*x.shape[:dim], width, *x.shape[dim + 1 :]], value)
            x = torch.cat([x, added] if is_after else [added, x], dim)
    return x.clone()


@_rewrites(aten.flip.default)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@_rewrites(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    apart = x.reshape([n for _, size in pairs for n in (1, size)])
    spread = apart.expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])


@_rewrites(aten.eye.default, aten.eye.m)
def _eye(rows: Any, columns: Any = None, dtype: Any = None, **_: object) -> Tensor:
    is_diagonal = torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns)
    return is_diagonal.to(dtype or torch.get_default_dtype())


def _count(x: Tensor, dims: Any) -> Any:
    return math.prod(x.shape[dim] for dim in dims or range(x.dim()))


@_rewrites(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not _has_varying_size(count := _count(x, dims)):
        return NotImplemented
    wide = torch.promote_types(dtype or x.dtype, torch.float32)
    return (x.to(wide).sum(dims, keepdim) / count).to(dtype or x.dtype)


def _variance(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dims: Any = None,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    if not _has_varying_size(count := _count(x, dims)):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    freedom = torch.scalar_tensor(count - (1 if correction is None else correction)).clamp(min=0)
    deviations = wide - wide.mean(dims, keepdim=True)
    if root:
        spread = torch.linalg.vector_norm(deviations, 2, dims, keepdim) / freedom.sqrt()
    else:
        spread = deviations.square().sum(dims, keepdim) / freedom
    return (spread.to(x.dtype), x.mean(dims, keepdim)) if with_mean else spread.to(x.dtype)


_rewrites(aten.var.correction)(functools.partial(_variance, False, False))
_rewrites(aten.std.correction)(functools.partial(_variance, True, False))
_rewrites(aten.var_mean.correction)(functools.partial(_variance, False, True))
_rewrites(aten.std_mean.correction)(functools.partial(_variance, True, True))


def _loss(operator: Any, tensors: int, *args: Any) -> Any:
    """The reduction follows so many optional tensors."""
    operands, reduction = (*args, None, None)[:tensors], (*args[tensors:], _MEAN)[0]
    if not reduction:
        return NotImplemented
    each = operator(*operands, 0)
    return each.mean() if reduction == _MEAN else each.sum()


for _operator, _tensors in (
    (aten.binary_cross_entropy.default, 3),
    (aten.binary_cross_entropy_with_logits.default, 4),
):
    _rewrites(_operator)(functools.partial(_loss, _operator, _tensors))

for _norm, _rule in tracing.get_decompositions(
    [
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
    ]
).items():
    _rewrites(_norm)(_rule)


@_rewrites(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_eval(*args: Any) -> Any:
    """Torch's own goes through the form that writes the statistics."""
    return aten._native_batch_norm_legit_functional(*args[:5], False, *args[5:])[:3]
