"""Pooled lookups."""

import torch
import torchrec

from tpurec.compat.torchrec_settings import keys_and_widths
from tpurec.embeddings.batches import OutOfRange
from tpurec.modules.collection import Collection, Result
from tpurec.planners.spec.plans import Plan


class EmbeddingBagCollection(Collection, torchrec.EmbeddingBagCollection):
    """TorchRec's `EmbeddingBagCollection`, with its tables sharded over JAX's devices.

    Args:
        plan: from `tpurec.plan`. Without one, the tables are planned at their first use.
        out_of_range: what an id outside its table does. "raise" refuses the batch, "wrap" takes
            the id modulo the table's size, and "skip" leaves it out and counts it in
            `skipped_ids`.

    Example:
        >>> import torch, torchrec, tpurec
        >>> config = torchrec.EmbeddingBagConfig(100, 8, name="ads", feature_names=["ad"])
        >>> tables = tpurec.EmbeddingBagCollection([config])
        >>> ids, lengths = torch.tensor([3, 7, 9]), torch.tensor([2, 1])
        >>> pooled = tables(torchrec.KeyedJaggedTensor(["ad"], ids, lengths=lengths))
        >>> pooled["ad"].shape
        torch.Size([2, 8])
    """

    stock_class = torchrec.EmbeddingBagCollection
    tables_attribute = "embedding_bags"
    configs_method = "embedding_bag_configs"
    pooled = True

    def __init__(
        self,
        tables: list[torchrec.EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        plan: Plan | None = None,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        self._construct(tables, device, plan, out_of_range, is_weighted=is_weighted)

    def output_keys(self) -> list[str]:
        return keys_and_widths(self)[0]

    def wrap_result(self, values: torch.Tensor, features: object, counts: object) -> Result:
        return torchrec.KeyedTensor(*keys_and_widths(self), values)
