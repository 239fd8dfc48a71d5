"""Pooled lookups."""

from collections.abc import Sequence
from typing import Any

import torch
import torchrec

from tpurec.embeddings.batches import OutOfRange
from tpurec.modules.collection import Collection
from tpurec.planners.spec.plans import Plan


class EmbeddingBagCollection(Collection, torchrec.EmbeddingBagCollection):
    """TorchRec's `EmbeddingBagCollection`, with its tables sharded over JAX's devices.

    Args:
        plan: from `tpurec.plan`. Without one, the tables are planned at their first use.
        out_of_range: what an id outside its table does. "raise" refuses the batch, "wrap" takes
            the id modulo the table's size, and "skip" leaves it out and counts it in
            `skipped_ids`.
    """

    stock_class = torchrec.EmbeddingBagCollection
    tables_attribute = "embedding_bags"
    configs_attribute = "_embedding_bag_configs"
    pooled = True

    _is_weighted: bool
    _embedding_names: list[str]

    def __init__(
        self,
        tables: list[torchrec.EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        plan: Plan | None = None,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        def build_stock(device: torch.device) -> None:
            torchrec.EmbeddingBagCollection.__init__(self, tables, is_weighted, device)

        self._construct(build_stock, tables, device, plan, out_of_range)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def output_keys(self) -> list[str]:
        return self._embedding_names

    def wrap_result(self, values: torch.Tensor, features: Any, counts: Sequence[int]) -> Any:
        return torchrec.KeyedTensor(self.output_keys(), self._lengths_per_embedding, values)
