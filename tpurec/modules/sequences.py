"""Lookups that return a row for each id."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torchrec
from torch import Tensor

from tpurec.embeddings.batches import OutOfRange
from tpurec.modules.collection import Collection, Result
from tpurec.planners.spec.plans import Plan


class EmbeddingCollection(Collection, torchrec.EmbeddingCollection):
    """TorchRec's `EmbeddingCollection`, with its tables sharded over JAX's devices.

    `plan` and `out_of_range` are those of `EmbeddingBagCollection`. A skipped id keeps its place
    in the sequence, as a row of zeros.

    Example:
        >>> import torch, torchrec, tpurec
        >>> config = torchrec.EmbeddingConfig(100, 8, name="item", feature_names=["seen"])
        >>> tables = tpurec.EmbeddingCollection([config])
        >>> ids, lengths = torch.tensor([3, 7, 9]), torch.tensor([2, 1])
        >>> seen = tables(torchrec.KeyedJaggedTensor(["seen"], ids, lengths=lengths))["seen"]
        >>> seen.values().shape, seen.lengths().tolist()
        (torch.Size([3, 8]), [2, 1])
    """

    stock_class = torchrec.EmbeddingCollection
    tables_attribute = "embeddings"
    configs_method = "embedding_configs"
    pooled = False

    embedding_names_by_table: Callable[[], list[list[str]]]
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
        self._construct(tables, device, plan, out_of_range, need_indices=need_indices)

    def is_weighted(self) -> bool:
        return False

    def output_keys(self) -> list[str]:
        return [key for keys in self.embedding_names_by_table() for key in keys]

    def wrap_result(
        self, values: Tensor, features: torchrec.KeyedJaggedTensor, counts: Sequence[int]
    ) -> Result:
        by_name = features.to_dict()
        inputs = [by_name[feature.name] for feature in self.query.features]
        return self.wrap_sequences(
            # Autograd forbids in-place changes to the parts of a split.
            [rows.clone() for rows in values.split(list(counts))],
            (ids.values().to(values.device) for ids in inputs),
            (ids.lengths().to(values.device) for ids in inputs),
        )

    def wrap_sequences(
        self, rows: Sequence[Tensor], ids: Iterable[Tensor], lengths: Iterable[Tensor]
    ) -> Result:
        """What `forward` returns, given the rows, ids and lengths of each feature."""
        weights = ids if self.need_indices() else [None] * len(rows)  # where TorchRec puts them
        parts = zip(self.output_keys(), rows, weights, lengths, strict=True)
        return {key: torchrec.JaggedTensor(*fields) for key, *fields in parts}
