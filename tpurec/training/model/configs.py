"""A model as plain JSON, which a run keeps. It is made before torch loads."""

import os

from tpurec.training.inputs.columns.encodings import Encoding


def make_config(name: str, width: int, encoding: Encoding) -> dict[str, object]:
    """`name` is a built-in model or `module:function`. It gives a logit for each label."""
    tasks = len(encoding.columns.labels)
    layers = {"dense_arch_layer_sizes": [64, width], "over_arch_layer_sizes": [128, 64, tasks]}
    arguments = {
        "dlrm": layers,
        "dcn": layers | {"dcn_num_layers": 2, "dcn_low_rank_dim": 32},
        "deepfm": {"hidden_layer_size": 64, "deep_fm_dimension": 128},
        "mmoe": {"num_tasks": tasks, "num_experts": 4}
        | {"expert_layer_sizes": [128, 64], "tower_layer_sizes": [32]},
    }
    return {
        "model": model_path(name),
        "arguments": arguments.get(name, {}),
        "num_dense": encoding.num_dense,
        "tables": table_entries(encoding, width),
        "encoding": encoding.to_json(),
    }


def model_path(name: str) -> str:
    return os.path.abspath(name) if ".py:" in name else name


def table_entries(encoding: Encoding, width: int) -> list[dict[str, object]]:
    """Each sparse feature gets a table."""
    poolings = [column.pooling for column in encoding.columns.sparse] or ["sum"]
    tables = zip(encoding.features, encoding.table_sizes, poolings, strict=True)
    return [
        {"name": table_name(feature), "num_embeddings": rows, "embedding_dim": width}
        | {"feature_names": [feature], "pooling": pooling}
        for feature, rows, pooling in tables
    ]


def table_name(feature: str) -> str:
    return f"t_{feature}"
