"""A tensor whose operations act on a `Source`, never on a copy that is then lost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch

from tpurec.compat.fields import OpOverload, schema, without_torch_function
from tpurec.compat.parameters import become
from tpurec.compat.pytree import tree_leaves, tree_map_only
from tpurec.compat.subclasses import (
    NO_TORCH_FUNCTION,
    UNSCALE,
    before_assigning_data,
    is_foreach,
    is_under_mode,
    make_wrapper,
    on_real_tensors,
    one_by_one,
)
from tpurec.compat.trainers import HUGGING_FACE, calling_package
from tpurec.embeddings.runtime import processes
from tpurec.tensors import arithmetic
from tpurec.tensors.sources import Constant, Source, View, gathering
from tpurec.tensors.staging import CPU

aten = torch.ops.aten

_CONSTANTS = {aten.zeros_like.default: 0.0, aten.ones_like.default: 1.0}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point"}
_METADATA |= {"is_complex", "device", "is_cpu", "layout", "is_sparse", "requires_grad"}


class TableTensor(torch.Tensor):
    """A handle: a tensor that stands for a table, its gradient or its optimizer state.

    It pickles and copies as a plain tensor. Its device says where results go, while the table
    itself stays on the devices of its plan.
    """

    source: Source

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, source: Source, like: torch.Tensor | None = None, device: torch.device = CPU
    ) -> "TableTensor":
        cls = _PlainHandle if cls is TableTensor else cls
        strides = None if like is None else like.stride()
        with torch.inference_mode(False):  # views of it must share its version counter
            handle = make_wrapper(cls, source.shape, strides, dtype=source.dtype, device=device)
        handle.source = source
        return handle

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_foreach(op):  # one by one, these can take a source's shortcut
            return one_by_one(op, *args, **kwargs)
        if any(x.device.type == "tpu" for x in _tensors((args, kwargs))):
            return _through_host(op, args, kwargs)
        first, *rest = args
        if op is UNSCALE:
            return _unscale(op, first, *rest)
        if (result := _on_devices(op, args, kwargs)) is not None:
            return result
        if any(type(x) is _Result for x in _tensors((args, kwargs))):
            with gathering(any(isinstance(x, TableTensor) for x in _written(op, args, kwargs))):
                args, kwargs = tree_map_only(torch.Tensor, _value_of, (args, kwargs))
            return op(*args, **kwargs)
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
            with torch.no_grad():
                self.data.copy_(values)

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
        raise TypeError("A tpurec table has no memory on the host. Use .clone() for a plain copy.")

    def __dlpack__(self, *args: object, **kwargs: object) -> int:
        return TableTensor.data_ptr(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.source.read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.source.read().to(self.device, copy=True)

    def __repr__(self) -> str:  # type: ignore[override]
        is_shown = self.numel() <= 1000 and processes.count() == 1
        shown = f"{self.source.read()}" if is_shown else f"shape={tuple(self.shape)}"
        return f"TableTensor({shown}, dtype={self.dtype})"


class _AcceptsAnyTensor(type(torch.Tensor)):  # type: ignore[misc]
    """The metaclass of a class of which every tensor counts as an instance."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor)


class _PlainHandle(TableTensor, metaclass=_AcceptsAnyTensor):
    """The class of every handle that is not a parameter.

    `assert_close` compares two tensors only if one is an instance of the other's class.

    Hugging Face's libraries save a state dict through its tensors' addresses. They only read there,
    so they alone get the address of a copy, which lasts as long as the handle.
    """

    @functools.cached_property
    def _host_copy(self) -> torch.Tensor:
        with torch.inference_mode(False):  # a later save may write to it outside that mode
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")

    def untyped_storage(self) -> torch.UntypedStorage:
        """They and TorchTitan compare its address and size, to find tensors that share memory."""
        if calling_package() in HUGGING_FACE | {"torchtitan"}:
            return self._host_copy.untyped_storage()
        return super().untyped_storage()

    def data_ptr(self) -> int:
        if calling_package() in HUGGING_FACE:
            return self._host_copy.copy_(self.source.read()).data_ptr()
        return super().data_ptr()


class _Result(torch.Tensor, metaclass=_AcceptsAnyTensor):
    """A deferred result. At any use but more arithmetic, this very object turns plain."""

    source: arithmetic.Deferred

    @functools.cached_property
    def plain(self) -> torch.Tensor:
        with on_real_tensors():
            return self.source.read().to(self.device)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            tensors = _tensors((args, kwargs))
            if "out" not in kwargs and _needs_no_values(function, tensors):
                return function(*args, **kwargs)
            if not (results := {id(x): x for x in tensors if type(x) is _Result}):
                return function(*args, **kwargs)  # it is in a container that we cannot open
        for result in results.values():
            with on_real_tensors():
                plain = result.plain.detach()
                vars(plain).update(vars(result))  # it takes the old tensor, which C++ may hold
                become(result, plain)
                del result.source, result.plain
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return TableTensor.__torch_dispatch__(op, types, args, kwargs)


def _result(source: arithmetic.Deferred, device: torch.device = CPU) -> _Result:
    with torch.inference_mode(False):
        result = make_wrapper(_Result, source.shape, None, dtype=source.dtype, device=device)
    result.source = source
    return result


def _needs_no_values(function: Any, tensors: list[torch.Tensor]) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    if name.strip("_").removeprefix("foreach_") not in (*arithmetic.FUNCTIONS, "copy"):
        return name in _METADATA
    return not (_is_tracked(tensors) or is_under_mode() or any("plain" in vars(x) for x in tensors))


def _value_of(x: torch.Tensor) -> torch.Tensor:
    return x.source.read() if type(x) is _Result else x


def _check_data(target: torch.Tensor, values: torch.Tensor) -> bool:
    """In `target.data = values`, torch would give the target the null address of a handle."""
    if type(values) is _Result:
        with on_real_tensors():
            values.data = values.plain  # torch has borrowed it, so it cannot turn plain yet
    elif isinstance(values, TableTensor) and not isinstance(target, TableTensor):
        raise TypeError(
            "A plain tensor cannot share the memory of a sharded table. Assign a .clone() of it."
        )
    return _Result in (type(target), type(values)) and target.device == values.device


before_assigning_data(_check_data)


def _is_tracked(values: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _has_source(x: Any) -> bool:
    return isinstance(x, TableTensor) or type(x) is _Result


def _on_devices(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    sources = [x.source if _has_source(x) else x for x in args]
    result = arithmetic.compute(op, sources, kwargs, may_defer=not _is_tracked(args))
    if result is sources[0]:
        return args[0]
    return _result(result) if isinstance(result, arithmetic.Deferred) else None


def _without_reading(op: OpOverload, first: TableTensor, rest: list[Any], kwargs: Any) -> object:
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
    if result is first.source and schema(op).is_mutable:
        return first
    return TableTensor(result) if isinstance(result, Source) else result


def _unscale(op: OpOverload, gradients: list[torch.Tensor], *rest: object) -> None:
    for gradient in gradients:
        if not isinstance(gradient, TableTensor):
            op([gradient], *rest)
        elif gradient.source.shortcut(op, *rest) is None:
            _on_whole_values(op, ([gradient], *rest), {})


def _view(op: OpOverload, base: TableTensor, rest: list[object], kwargs: Any) -> object:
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


def _on_whole_values(op: OpOverload, args: Sequence[object], kwargs: dict[str, Any]) -> object:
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


def _through_host(op: OpOverload, args: Sequence[object], kwargs: dict[str, Any]) -> object:
    """Sources speak in CPU tensors, so operands go there, and results come back to "tpu"."""
    decomposed = op.decompose(*args, **kwargs)
    if decomposed is not NotImplemented:
        return decomposed
    tensors = _tensors((args, kwargs))
    device = kwargs.get("device") or next(x.device for x in tensors if x.device.type == "tpu")
    on_cpu = {id(x): _on(CPU, x) for x in tensors}
    on_host = tree_map_only(torch.Tensor, lambda x: on_cpu[id(x)], (args, kwargs))
    if device.type == "tpu" and "device" in kwargs:
        on_host[1]["device"] = CPU
    result = TableTensor.__torch_dispatch__(op, (), *on_host)

    changed = {id(on_cpu[id(x)]): x for x in _written(op, args, kwargs)}
    for x in changed.values():
        if not _has_source(x):
            x.copy_(on_cpu[id(x)])
    return tree_map_only(
        torch.Tensor, lambda x: changed[id(x)] if id(x) in changed else _on(device, x), result
    )


def _on(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    if type(x) is _Result:
        return _result(x.source, device)
    return TableTensor(x.source, x, device) if isinstance(x, TableTensor) else x.to(device)


def _tensors(values: object) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _written(op: OpOverload, args: Sequence[object], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among the arguments that `op` changes."""
    return _tensors(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(schema(op).arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )
