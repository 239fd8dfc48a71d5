"""Torch's own `nn.Embedding` and `nn.EmbeddingBag`, once their weights are sharded tables."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpurec.compat.tracing import is_functionalizing
from tpurec.embeddings.batches import IdBatch, OutOfRange
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.store import TableStore
from tpurec.modules.lookup import indices
from tpurec.modules.lookup.autograd import look_up
from tpurec.modules.table_modules import GuardedTable, dtype_name
from tpurec.optim.fused import FusedTableOptimizer, fused_binding
from tpurec.optim.held import drop_held_gradients
from tpurec.optim.ordinary import watch_optimizer_steps
from tpurec.planners.spec.tables import Table
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter, become_table
from tpurec.tensors.sources import gathering
from tpurec.tensors.staging import CPU
from tpurec.tensors.torchtpu import check_chips_are_free


class TableGroup:
    """The tables of some of a model's modules, which share a store as a collection's do."""

    def __init__(self, modules: Mapping[Table, Any]) -> None:
        """Converts the modules, in place."""
        check_chips_are_free()
        self.store, self.pooled = TableStore(list(modules)), next(iter(modules)).pooled
        self.goes_by_paths = all(table.path == table.name for table in modules)
        self.out_of_range: OutOfRange = "raise"
        self.skipped_ids = Counter[str]()
        self._weights = {table.name: module.weight for table, module in modules.items()}
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), gathering():
            for table, module in modules.items():
                values = module.weight.detach()
                device = values.device if is_on_device(values) else CPU
                become_table(module.weight, self.store, table.name, device)
                module.__class__, module.table_group = CONVERTED_CLASSES[type(module)], self
                module.reset_parameters() if values.is_meta else module.weight.copy_(values)

    def table_parameters(self) -> dict[str, TableParameter]:
        watch_optimizer_steps()
        return self._weights

    @property
    def device(self) -> torch.device:
        return next(iter(self._weights.values())).device


def describe(path: str, module: Any) -> Table:
    """A module's table goes by the module's path."""
    name, (rows, width) = path or "weight", module.weight.shape
    pooled = isinstance(module, nn.EmbeddingBag)
    return Table(name, rows, width, dtype=dtype_name(module.weight.dtype, name), pooled=pooled)


class Converted(GuardedTable):
    """What both modules share. A compiled step sees through torch's own `forward`."""

    free_options = ("padding_idx", "mode")
    table_group: TableGroup

    @property
    def skipped_ids(self) -> int:
        """How many ids `out_of_range="skip"` has left out."""
        return self.table_group.skipped_ids[self.weight.table]

    @property
    def fused_optimizer(self) -> FusedTableOptimizer:
        """The optimizer attached in backward, for schedulers, wrappers and state dicts."""
        binding = fused_binding(self.weight)
        return FusedTableOptimizer({} if binding is None else {"weight": binding})

    def _is_captured(self, ids: object) -> bool:
        if not isinstance(ids, Tensor) or torch.jit.is_tracing():
            raise TypeError(
                "A sharded embedding takes a tensor of ids, and cannot be traced. For torch.fx or "
                "torch.jit, trace tpurec.unshard(model)."
            )
        return is_functionalizing()

    def _look_up(
        self, batch: IdBatch, ids: Tensor, weights: Tensor | None = None, mean: bool = False
    ) -> Tensor:
        weight, group = self.weight, self.table_group
        if not isinstance(weight, TableParameter) or weight.store is not group.store:
            raise TypeError(
                "A sharded embedding's weight was swapped for another, as functional_call does. "
                "Copy the values in with load_state_dict, or use tpurec.unshard(model)."
            )
        watch_optimizer_steps()
        feature = indices.feature_of(weight, mean)
        query = indices.query_for((feature,), group.pooled, group.out_of_range)
        with processes.before_exchange():
            skipped = indices.count_skipped(query, batch)
        rows = look_up(group.store, {weight.table: weight}, query, batch, ids, weights)
        group.skipped_ids.update(skipped)
        return rows.to(weight.dtype)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        drop_held_gradients(self)
        super()._load_from_state_dict(*args, **kwargs)

    def __prepare_scriptable__(self) -> None:
        raise TypeError("TorchScript cannot hold sharded tables. Script tpurec.unshard(model).")


class Embedding(Converted, nn.Embedding):
    """An `nn.Embedding` that `shard` has converted."""

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if self._is_captured(input):
            return super().forward(input)
        with processes.before_exchange():
            batch = indices.read_sequences(input)
        rows = self._look_up(batch, input).view(*input.shape, self.embedding_dim)
        if self.padding_idx is None:
            return rows.clone()  # autograd forbids in-place changes to a view of a lookup's result
        is_padding = (input == self.padding_idx % self.num_embeddings).to(rows.device)
        return torch.where(is_padding[..., None], rows.detach(), rows)


class EmbeddingBag(Converted, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` that `shard` has converted."""

    @torch.compiler.disable
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if self._is_captured(input):
            return super().forward(input, offsets, per_sample_weights)
        if self.mode not in ("sum", "mean"):
            raise NotImplementedError(f"A sharded table pools by sum or mean, not {self.mode!r}.")
        padding = self.padding_idx and self.padding_idx % self.num_embeddings
        with processes.before_exchange():
            indices.check_bag_shapes(input, offsets, per_sample_weights, self.mode)
            batch, picked = indices.read_bags(
                input, offsets, per_sample_weights, self.include_last_offset, padding
            )
        weights = None if per_sample_weights is None else per_sample_weights.reshape(-1)[picked]
        return self._look_up(batch, input, weights, self.mode == "mean")


CONVERTED_CLASSES: dict[type, type] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
