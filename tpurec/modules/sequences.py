"""Lookups that return a row for each id."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchrec

from tpurec.embeddings.batches import OutOfRange
from tpurec.modules.collection import Collection
from tpurec.planners.spec.plans import Plan


class EmbeddingCollection(Collection, torchrec.EmbeddingCollection):
    """TorchRec's `EmbeddingCollection`, with its tables sharded over JAX's devices.

    `plan` and `out_of_range` are those of `EmbeddingBagCollection`. A skipped id keeps its place
    in the sequence, as a row of zeros.
    """

    stock_class = torchrec.EmbeddingCollection
    tables_attribute = "embeddings"
    configs_attribute = "_embedding_configs"
    pooled = False

    _embedding_names_by_table: list[list[str]]
    need_indices: Callable[[], bool]

    def __init__(
        self,
        tables: list[torchrec.EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        plan: Plan | None = None,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        def build_stock(device: torch.device) -> None:
            torchrec.EmbeddingCollection.__init__(self, tables, device, need_indices)

        self._construct(build_stock, tables, device, plan, out_of_range)

    def output_keys(self) -> list[str]:
        return [key for keys in self._embedding_names_by_table for key in keys]

    def wrap_result(self, values: torch.Tensor, features: Any, counts: Sequence[int]) -> Any:
        by_feature = features.to_dict()
        return {
            key: torchrec.JaggedTensor(
                values=rows.clone(),  # autograd forbids in-place changes to the parts of a split
                lengths=by_feature[read.name].lengths().to(values.device),
                weights=by_feature[read.name].values().to(values.device)
                if self._need_indices
                else None,
            )
            for key, read, rows in zip(
                self.output_keys(), self.query.features, values.split(list(counts)), strict=True
            )
        }
