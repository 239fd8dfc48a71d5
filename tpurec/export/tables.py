"""A model's tables, ours or TorchRec's: their descriptions, their rows, and those rows in int8."""

from collections.abc import Iterator
from typing import TypeAlias

import torch
import torchrec
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tpurec.embeddings.store import row_blocks
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.sources import gathering

TorchRecCollection: TypeAlias = torchrec.EmbeddingBagCollection | torchrec.EmbeddingCollection

SCALE_BYTES = 4
"""An int8 row ends in its scale and its offset, each a float16."""

_LARGEST_FLOAT16 = 65504.0


def check_quantize(quantize: str | None) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize is {quantize!r}; give "int8", or leave it out.')


def collections_of(model: nn.Module) -> dict[str, TorchRecCollection]:
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if isinstance(module, TorchRecCollection)}


def _is_pooled(collection: TorchRecCollection) -> bool:
    return isinstance(collection, torchrec.EmbeddingBagCollection)


def configs_of(collection: TorchRecCollection) -> list[BaseEmbeddingConfig]:
    is_pooled = _is_pooled(collection)
    return collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()


def weight_of(collection: TorchRecCollection, table: str) -> torch.Tensor:
    modules = collection.embedding_bags if _is_pooled(collection) else collection.embeddings
    return modules[table].weight


def table_weights(model: nn.Module, in_int8: bool) -> set[torch.Tensor]:
    found = collections_of(model).values()
    if in_int8 and not found:
        raise ValueError("The model has no embedding collection, and only tables are quantised.")
    return {weight_of(one, config.name) for one in found for config in configs_of(one)}


def describe(collection: TorchRecCollection) -> dict[str, object]:
    """The constructor's arguments, under TorchRec's names."""
    tables = []
    for config in configs_of(collection):
        dtype = weight_of(collection, config.name).dtype
        tables.append(
            {
                "name": config.name,
                "num_embeddings": int(config.num_embeddings),
                "embedding_dim": int(config.embedding_dim),
                "feature_names": list(config.feature_names),
                "data_type": {torch.float16: "FP16", torch.bfloat16: "BF16"}.get(dtype, "FP32"),
            }
            | ({"pooling": config.pooling.name} if _is_pooled(collection) else {})
        )
    if _is_pooled(collection):
        options = {"class": "EmbeddingBagCollection", "is_weighted": collection.is_weighted()}
    else:
        options = {"class": "EmbeddingCollection", "need_indices": collection.need_indices()}
    return options | {"tables": tables}


def blocks_of(table: torch.Tensor) -> Iterator[torch.Tensor]:
    """Plain tensors, in order. For a sharded table, all processes iterate together."""
    for rows in row_blocks(*table.shape):
        block = table.detach()[rows]
        with gathering():  # a short table is one block
            values = block.source.read() if isinstance(block, TableTensor) else block.cpu()
        yield values


def to_int8(rows: torch.Tensor, name: str) -> torch.Tensor:
    """The layout of TorchRec's quantised collections, by FBGEMM's own operator."""
    if not all(abs(float(end)) <= _LARGEST_FLOAT16 for end in rows.aminmax()):
        raise ValueError(
            f"{name} has a value that is not finite or is beyond ±{_LARGEST_FLOAT16:,.0f}, which "
            "an int8 row cannot hold. Export it without quantising."
        )
    if (width := rows.shape[1]) % 2:  # which the operator does not take
        even = to_int8(torch.cat([rows, rows[:, :1]], 1), name)
        return torch.cat([even[:, :width], even[:, -SCALE_BYTES:]], 1)
    return torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows.float().contiguous(), 8)


def split_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and each row's scale and offset."""
    scales = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return rows[:, :-SCALE_BYTES], scales.view(torch.float16).float()


def from_int8(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes.float() * scales[..., :1] + scales[..., 1:]
