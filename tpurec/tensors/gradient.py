"""A table's gradient, as the rows that are not zero."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpurec.compat.fields import OpOverload
from tpurec.compat.subclasses import UNSCALE
from tpurec.embeddings.batches import sort_by_row
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.sources import Source

aten = torch.ops.aten

_REDUCTIONS = {
    aten.linalg_vector_norm.default,
    aten.sum.default,
    aten.max.default,
    aten.min.default,
}


class RowGradient(Source):
    """A table's gradient: float32 `values` for the distinct rows `ids`, and zero elsewhere.

    Writing all values makes it dense.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, ids: Tensor, values: Tensor
    ) -> None:
        super().__init__(shape, dtype)
        self.ids, self.values = ids, values

    @classmethod
    def summed(
        cls,
        like: Tensor | Source,
        ids: np.ndarray,
        values: np.ndarray,
        terms: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "RowGradient":
        """The gradient of table `like`, from `values` for `ids` that may repeat.

        `terms` give each id its row of `values`, and a weight. Without them, ids are added in
        their order, so that all processes get the same bits.
        """
        order, offsets = sort_by_row(ids, stable=terms is None)
        sources, weights = (order, None) if terms is None else (own[order] for own in terms)
        sums = torch.nn.functional.embedding_bag(
            torch.from_numpy(sources),
            torch.from_numpy(values),
            torch.from_numpy(offsets[:-1]),
            mode="sum",
            per_sample_weights=None if weights is None else torch.from_numpy(weights),
        )
        return cls(like.shape, like.dtype, torch.from_numpy(ids[order[offsets[:-1]]]), sums)

    @classmethod
    def of(cls, gradient: Tensor) -> "RowGradient":
        """Any tensor that a table's `.grad` can hold."""
        source = gradient.source if isinstance(gradient, TableTensor) else None
        if isinstance(source, RowGradient):
            return source
        if source is not None and source.constant() == 0:
            nothing = torch.arange(0), torch.zeros(0, gradient.shape[1])
            return cls(gradient.shape, gradient.dtype, *nothing)
        dense = source.read() if source is not None else gradient.detach().cpu().to_dense()
        ids = dense.any(dim=1).nonzero().ravel()
        return cls(gradient.shape, gradient.dtype, ids, dense[ids].float())

    def plus(self, other: "RowGradient", alpha: float = 1) -> "RowGradient":
        ids = torch.cat([self.ids, other.ids])
        values = torch.cat([self.values, other.values if alpha == 1 else other.values * alpha])
        return RowGradient.summed(self, ids.numpy(force=True), values.numpy(force=True))

    def read(self) -> Tensor:
        dense = torch.zeros(self.shape, dtype=self.dtype, device="cpu")
        return dense.index_copy_(0, self.ids, self.values.to(self.dtype))

    def write(self, values: Tensor) -> None:
        self.ids, self.values = torch.arange(len(values)), values.float()

    def shortcut(self, op: OpOverload, *args: Any, **kwargs: Any) -> Source | Tensor | None:
        if op in (aten.add.Tensor, aten.add_.Tensor) and isinstance(args[0], RowGradient):
            total = self.plus(args[0], kwargs.get("alpha", 1))
            if op is aten.add.Tensor:
                return total
            self.ids, self.values = total.ids, total.values
            return self
        if op is aten.zero_.default:
            self.ids, self.values = self.ids[:0], self.values[:0]
            return self
        if op is UNSCALE:
            op([self.values], *args)
            return self
        if any(isinstance(x, Source | Tensor) and x.shape for x in (*args, *kwargs.values())):
            return None
        if op in _REDUCTIONS and (len(args) < 2 or args[1] is None):
            # One row of zeros stands for all that are absent.
            absent = self.values.new_zeros(int(len(self.ids) < self.shape[0]), self.shape[1])
            reduced = op(torch.cat([self.values, absent]), *args, **kwargs)
            return reduced.to(kwargs.get("dtype") or self.dtype)
        if op is aten.clone.default or (torch.Tag.pointwise in op.tags and "out" not in kwargs):
            return self._map(op, *args, **kwargs)
        return None

    def _map(self, op: OpOverload, *args: Any, **kwargs: Any) -> Source | None:
        """An elementwise `op` with numbers keeps the gradient sparse if it keeps zero zero."""
        of_zero = op(self.values.new_zeros(1), *args, **kwargs)
        if not isinstance(of_zero, Tensor) or of_zero.dtype != torch.float32 or of_zero != 0:
            return None
        values = op(self.values, *args, **kwargs)
        if values is self.values:
            return self
        return RowGradient(self.shape, self.dtype, self.ids, values)
