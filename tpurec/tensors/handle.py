"""A tensor whose operations act on a `Source`, never on a copy that is then lost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.embeddings.runtime import processes
from tpurec.tensors.sources import Constant, Source, View, gathering
from tpurec.tensors.staging import CPU

aten = torch.ops.aten

_CONSTANTS = {aten.zeros_like.default: 0.0, aten.ones_like.default: 1.0}

# One by one, these can take a source's shortcut.
_FOREACH: dict[Any, Callable[..., torch.Tensor]] = {
    aten._foreach_norm.Scalar: lambda t, *a, **k: torch.linalg.vector_norm(t, *a, **k),
    aten._foreach_mul_.Tensor: torch.Tensor.mul_,
    aten._foreach_mul_.Scalar: torch.Tensor.mul_,
    aten._foreach_div_.Scalar: torch.Tensor.div_,
    aten._foreach_clamp_min_.Scalar: torch.Tensor.clamp_min_,
    aten._foreach_clamp_max_.Scalar: torch.Tensor.clamp_max_,
    aten._foreach_zero_.default: torch.Tensor.zero_,
}


class TableTensor(torch.Tensor):
    """A table, its gradient or its optimizer state. It pickles and copies as a plain tensor.

    Its device says where results go. The table itself stays on the devices of its plan.
    """

    source: Source

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, source: Source, like: torch.Tensor | None = None, device: torch.device = CPU
    ) -> "TableTensor":
        cls = _PlainHandle if cls is TableTensor else cls
        strides = None if like is None else like.stride()
        with torch.inference_mode(False):  # views of it must share its version counter
            handle = torch.Tensor._make_wrapper_subclass(
                cls, source.shape, strides, dtype=source.dtype, device=device
            )
        handle.source = source
        return handle

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(x.device.type == "tpu" for x in _tensors((args, kwargs))):
            return _through_host(op, args, kwargs)
        first, *rest = args
        if op in _FOREACH:
            results = [_FOREACH[op](tensor, *rest, **kwargs) for tensor in first]
            return results if op._schema.returns else None
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(op, first, *rest)
        if isinstance(first, TableTensor):
            result = _without_reading(op, first, rest, kwargs)
            if result is not None:
                return result
        if torch.Tag.inplace_view in op.tags and isinstance(first, TableTensor):
            raise TypeError(f"{op} would reshape a sharded table. Apply it to a .clone().")
        # Under inference_mode, composites such as `reshape` and `to` arrive whole.
        decomposed = op.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        if op.is_view:
            return _view(op, first, rest, kwargs)
        return _on_whole_values(op, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return TableTensor(self.source, self, self.device)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.shape != self.shape or values.dtype != self.dtype:
            raise ValueError(
                f"A sharded table keeps its shape {tuple(self.shape)} and {self.dtype}, but got "
                f"{tuple(values.shape)} and {values.dtype}. Convert the values, or change the "
                "table's config."
            )
        if getattr(values, "source", None) is not self.source:
            self.data.copy_(values.detach())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A read-only copy, since writing to it could not reach the table."""
        values = self.source.read().numpy()
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.source.read().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.source.read(), spec) if spec else repr(self)

    def data_ptr(self) -> int:
        raise TypeError("A sharded table has no memory on the host. Use .clone() for a plain copy.")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.source.read().to(self.device, copy=True)

    def __repr__(self) -> str:  # type: ignore[override]
        is_shown = self.numel() <= 1000 and processes.count() == 1
        shown = f"{self.source.read()}" if is_shown else f"shape={tuple(self.shape)}"
        return f"TableTensor({shown}, dtype={self.dtype})"


class _AcceptsAnyTensor(type(torch.Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor)


class _PlainHandle(TableTensor, metaclass=_AcceptsAnyTensor):
    """`assert_close` compares two tensors only if one is an instance of the other's class."""


def _without_reading(op: Any, first: TableTensor, rest: list[Any], kwargs: Any) -> Any:
    if op in (aten.detach.default, aten.alias.default):
        return TableTensor(first.source, first)
    if op is aten.detach_.default:
        return first
    if op in _CONSTANTS or op is aten.full_like.default:
        if torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return None
        value = rest[0] if rest else _CONSTANTS[op]
        return TableTensor(Constant(first.shape, kwargs.get("dtype") or first.dtype, value))
    operands = [value.source if isinstance(value, TableTensor) else value for value in rest]
    result = first.source.shortcut(op, *operands, **kwargs)
    if result is first.source and op._schema.is_mutable:
        return first
    return TableTensor(result) if isinstance(result, Source) else result


def _unscale(op: Any, gradients: list[torch.Tensor], *rest: Any) -> None:
    for gradient in gradients:
        if not isinstance(gradient, TableTensor):
            op([gradient], *rest)
        elif gradient.source.shortcut(op, *rest) is None:
            _on_whole_values(op, ([gradient], *rest), {})


def _view(op: Any, base: TableTensor, rest: list[Any], kwargs: Any) -> Any:
    shape_only = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")

    def wrap(view: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor) -> TableTensor:
        return TableTensor(View(base.source, view, like), like)

    like = op(shape_only, *rest, **kwargs)
    if isinstance(like, torch.Tensor):
        return wrap(lambda values: op(values, *rest, **kwargs), like)
    return [
        wrap(lambda values, index=index: op(values, *rest, **kwargs)[index], part)  # type: ignore[misc]
        for index, part in enumerate(like)
    ]


def _on_whole_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Read every handle, run `op`, and write back those that it changes."""
    handles = {id(h): h for h in tree_leaves((args, kwargs)) if isinstance(h, TableTensor)}
    written = [x for x in _written(op, args, kwargs) if isinstance(x, TableTensor)]
    with gathering(bool(written)):
        values = {key: handle.source.read() for key, handle in handles.items()}
    plain_args, plain_kwargs = tree_map_only(TableTensor, lambda h: values[id(h)], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)

    changed = {}
    for handle in written:
        handle.source.write(values[id(handle)])
        changed[id(values[id(handle)])] = handle
    return tree_map_only(torch.Tensor, lambda tensor: changed.get(id(tensor), tensor), result)


def _through_host(op: Any, args: Any, kwargs: Any) -> Any:
    """Sources speak in CPU tensors, so operands go there, and results come back to "tpu"."""
    decomposed = op.decompose(*args, **kwargs)
    if decomposed is not NotImplemented:
        return decomposed
    tensors = _tensors((args, kwargs))
    device = kwargs.get("device") or next(x.device for x in tensors if x.device.type == "tpu")
    twins = {id(x): _on(CPU, x) for x in tensors}
    on_host = tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
    if device.type == "tpu" and "device" in kwargs:
        on_host[1]["device"] = CPU
    result = TableTensor.__torch_dispatch__(op, (), *on_host)

    changed = {id(twins[id(x)]): x for x in _written(op, args, kwargs)}
    for x in changed.values():
        if not isinstance(x, TableTensor):
            x.copy_(twins[id(x)])
    return tree_map_only(
        torch.Tensor, lambda x: changed[id(x)] if id(x) in changed else _on(device, x), result
    )


def _on(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    return TableTensor(x.source, x, device) if isinstance(x, TableTensor) else x.to(device)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    return _tensors(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )
