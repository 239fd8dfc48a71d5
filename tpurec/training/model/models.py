"""The models that `tpurec train` offers: TorchRec's own, or the user's, on our tables."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad

from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.planners.spec.plans import Plan
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.names import CRITEO_SPARSE, NUM_DENSE
from tpurec.training.settings import DENSE_LEARNING_RATE, TABLE_LEARNING_RATE, WIDTH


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


INIT_RANGE = 0.05


def table_configs(config: dict[str, Any]) -> list[EmbeddingBagConfig]:
    return [
        EmbeddingBagConfig(
            **table | {"pooling": PoolingType(table["pooling"].upper())},
            weight_init_min=-INIT_RANGE,
            weight_init_max=INIT_RANGE,
        )
        for table in config["tables"]
    ]


def build_network(config: dict[str, Any], tables: nn.Module) -> nn.Module:
    """The model around `tables`, which may be TorchRec's collection or ours."""
    name, num_dense, arguments = config["model"], config["num_dense"], config["arguments"]
    if name in ("dlrm", "dcn"):
        return (DLRM if name == "dlrm" else DLRM_DCN)(tables, num_dense, **arguments)
    if name == "deepfm":
        model = SimpleDeepFMNN(num_dense, tables, **arguments)
        model.over_arch.model[-1] = nn.Identity()  # in place of a sigmoid, to give logits
        return model
    try:
        model = _find_function(name)(tables, num_dense)
        if not isinstance(model, nn.Module) or not any(own is tables for own in model.modules()):
            raise TypeError(f"it returned a {type(model).__name__} that does not hold the tables")
    except Exception as error:
        raise ValueError(
            f"{name} gave no model: {type(error).__name__}: {error}. It must take an "
            "EmbeddingBagCollection and the number of dense features, and return a module."
        ) from error
    return model


def _find_function(name: str) -> Callable[..., Any]:
    module, function = name.rsplit(":", 1)
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve(strict=True).parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    return getattr(importlib.import_module(module), function)


def build_trainable(
    config: dict[str, Any], plan: Plan | None
) -> tuple[nn.Module, torch.optim.Optimizer]:
    tables = EmbeddingBagCollection(table_configs(config), plan=plan)
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": TABLE_LEARNING_RATE})
    model = build_network(config, tables)
    return model, torch.optim.Adam(model.parameters(), lr=DENSE_LEARNING_RATE)


def build_model(
    name: str, table_sizes: Sequence[int], plan: Plan | None
) -> tuple[DLRMTrain, torch.optim.Optimizer]:
    """A model for Criteo's layout that takes TorchRec's `Batch`."""
    tables = [(*table, "sum") for table in zip(CRITEO_SPARSE, table_sizes, strict=True)]
    model, optimizer = build_trainable(describe_model(name, WIDTH, NUM_DENSE, tables), plan)
    return DLRMTrain(model), optimizer


def click_loss(
    model: nn.Module,
    dense: torch.Tensor,
    sparse: KeyedJaggedTensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted log loss, and the logits."""
    logits = model(dense, sparse)
    if not isinstance(logits, torch.Tensor) or logits.numel() != len(labels):
        found = getattr(logits, "shape", type(logits).__name__)
        raise ValueError(f"The model must return a logit for each row, but returned {found}.")
    logits = logits.reshape(-1)
    return binary_cross_entropy_with_logits(logits, labels, weights), logits.detach()
