"""A run's config: all that is needed to build its model and to feed it, as plain data."""

import os
from collections.abc import Sequence
from typing import Any

from tpurec.training.inputs.encodings import Encoding


def make_config(name: str, width: int, encoding: Encoding) -> dict[str, Any]:
    poolings = [column.pooling for column in encoding.columns.sparse] or ["sum"]
    tables = list(zip(encoding.features, encoding.table_sizes, poolings, strict=True))
    model = describe_model(name, width, encoding.num_dense, tables)
    return model | {"encoding": encoding.to_json()}


def describe_model(
    name: str, width: int, num_dense: int, tables: Sequence[tuple[str, int, str]]
) -> dict[str, Any]:
    """`tables` has the feature, the rows and the pooling of each."""
    layers = {"dense_arch_layer_sizes": [64, width], "over_arch_layer_sizes": [128, 64, 1]}
    arguments = {
        "dlrm": layers,
        "dcn": layers | {"dcn_num_layers": 2, "dcn_low_rank_dim": 32},
        "deepfm": {"hidden_layer_size": 64, "deep_fm_dimension": 128},
    }
    return {
        "model": os.path.abspath(name) if ".py:" in name else name,
        "arguments": arguments.get(name, {}),
        "num_dense": num_dense,
        "tables": [
            {"name": f"t_{feature}", "num_embeddings": rows, "embedding_dim": width}
            | {"feature_names": [feature], "pooling": pooling}
            for feature, rows, pooling in tables
        ],
    }
