"""Where a handle's values come from."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from tpurec.compat.fields import OpOverload

aten = torch.ops.aten

may_gather: ContextVar[bool] = ContextVar("may_gather", default=False)


@contextlib.contextmanager
def gathering(allowed: bool = True) -> Iterator[None]:
    """All processes run this block together, so it may read whole tables."""
    token = may_gather.set(allowed or may_gather.get())
    try:
        yield
    finally:
        may_gather.reset(token)


class Source(abc.ABC):
    """The data behind a handle and all its aliases."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """All values. They may be a copy, so a caller that changes them must `write` them."""

    @abc.abstractmethod
    def write(self, values: torch.Tensor) -> None: ...

    def shortcut(self, op: OpOverload, *args: Any, **kwargs: Any) -> "Source | torch.Tensor | None":
        """The result of `op` on this source, if it can be had without reading all values."""
        return None

    def constant(self) -> float | None:
        """The value of every element, if they are known to be equal."""
        return None


class Constant(Source):
    """A source of equal values, such as `full_like` makes. It takes no memory until written."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, value: float) -> None:
        super().__init__(shape, dtype)
        self._value = value
        self._written: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if self._written is None:
            return torch.full(self.shape, self._value, dtype=self.dtype, device="cpu")
        return self._written

    def write(self, values: torch.Tensor) -> None:
        self._written = values

    def constant(self) -> float | None:
        return self._value if self._written is None else None

    def shortcut(self, op: OpOverload, *args: Any, **kwargs: Any) -> Source | None:
        if op is aten.mean.dim and self._written is None:  # row-wise Adagrad's constructor
            like = op(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)
            return Constant(like.shape, like.dtype, self._value)
        return None


class View(Source):
    """A view of another source. Writing to it writes to the base."""

    def __init__(
        self, base: Source, view: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor
    ) -> None:
        super().__init__(like.shape, like.dtype)
        self._base, self._view = base, view

    def read(self) -> torch.Tensor:
        return self._view(self._base.read())

    def write(self, values: torch.Tensor) -> None:
        with gathering():
            whole = self._base.read()
        self._view(whole).copy_(values)
        self._base.write(whole)

    def constant(self) -> float | None:
        return self._base.constant() if self.dtype == self._base.dtype else None
