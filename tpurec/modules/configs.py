"""TorchRec's table configs as the planner's tables."""

from typing import Any

from torchrec import DataType, EmbeddingConfig

from tpurec.planners.tables import Table

_DTYPES = {DataType.FP32: "float32", DataType.FP16: "float16", DataType.BF16: "bfloat16"}


def table_of(config: Any) -> Table:
    if config.data_type not in _DTYPES:
        raise TypeError(
            f"Table {config.name!r} has data_type {config.data_type.name}; train in FP32, FP16 or "
            "BF16, and quantise tpurec.unshard(model) afterwards."
        )
    if config.use_virtual_table:
        raise NotImplementedError(
            f"Table {config.name!r} has use_virtual_table=True, which tpurec does not offer. "
            "Hash its ids into num_embeddings rows."
        )
    return Table(
        config.name,
        int(config.num_embeddings),
        int(config.embedding_dim),
        pooling_factors=(1.0,) * max(1, len(config.feature_names)),
        dtype=_DTYPES[config.data_type],
        pooled=not isinstance(config, EmbeddingConfig),
    )
