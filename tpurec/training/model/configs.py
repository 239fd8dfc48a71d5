"""A model as plain JSON, which a run keeps. It is made before torch loads."""

import os

from tpurec.training.inputs.columns.encodings import Encoding


def make_config(name: str, width: int, encoding: Encoding) -> dict[str, object]:
    """`name` is a built-in model or `module:function`. Each sparse feature gets a table."""
    layers = {"dense_arch_layer_sizes": [64, width], "over_arch_layer_sizes": [128, 64, 1]}
    arguments = {
        "dlrm": layers,
        "dcn": layers | {"dcn_num_layers": 2, "dcn_low_rank_dim": 32},
        "deepfm": {"hidden_layer_size": 64, "deep_fm_dimension": 128},
    }
    poolings = [column.pooling for column in encoding.columns.sparse] or ["sum"]
    tables = zip(encoding.features, encoding.table_sizes, poolings, strict=True)
    return {
        "model": os.path.abspath(name) if ".py:" in name else name,
        "arguments": arguments.get(name, {}),
        "num_dense": encoding.num_dense,
        "tables": [
            {"name": f"t_{feature}", "num_embeddings": rows, "embedding_dim": width}
            | {"feature_names": [feature], "pooling": pooling}
            for feature, rows, pooling in tables
        ],
        "encoding": encoding.to_json(),
    }
