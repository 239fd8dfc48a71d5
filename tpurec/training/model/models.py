"""The model that a config describes, its loss, and the tensors that it takes.

It is one of TorchRec's own models, MMoE or the user's, around our tables.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.optim import RowWiseAdagrad

from tpurec.compat.optimizers import apply_optimizer_in_backward
from tpurec.models import MMoE
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.planners.spec.plans import Plan
from tpurec.training.inputs.rows import Rows
from tpurec.training.model.own_code import own_function
from tpurec.training.settings import DENSE_LEARNING_RATE, TABLE_LEARNING_RATE

INIT_RANGE = 0.05

Tensors = tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor, torch.Tensor]
"""The arguments of `click_loss`: dense features, sparse features, labels and weights."""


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
    if kind := {"dlrm": DLRM, "dcn": DLRM_DCN, "mmoe": MMoE}.get(name):
        return kind(tables, num_dense, **arguments)
    if name == "deepfm":
        model = SimpleDeepFMNN(num_dense, tables, **arguments)
        model.over_arch.model[-1] = nn.Identity()  # in place of a sigmoid, to give logits
        if others := config["encoding"]["columns"].get("other_labels"):
            last = model.over_arch.model[0]
            model.over_arch.model[0] = nn.Linear(last.in_features, 1 + len(others))
        return model
    try:
        with own_function(name) as function:
            model = function(tables, num_dense)
        if not isinstance(model, nn.Module) or not any(part is tables for part in model.modules()):
            raise TypeError(f"it returned a {type(model).__name__} that does not hold the tables")
    except Exception as error:
        raise ValueError(
            f"{name} gave no model: {type(error).__name__}: {error}. It must take an "
            "EmbeddingBagCollection and the number of dense features, and return a module."
        ) from error
    return model


def build_trainable(
    config: dict[str, Any], plan: Plan | None
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The model, with row-wise Adagrad fused into its tables, and Adam for the rest."""
    tables = EmbeddingBagCollection(table_configs(config), plan=plan)
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": TABLE_LEARNING_RATE})
    model = build_network(config, tables)
    return model, torch.optim.Adam(model.parameters(), lr=DENSE_LEARNING_RATE)


def click_loss(
    model: nn.Module,
    dense: torch.Tensor,
    sparse: KeyedJaggedTensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted log loss, as a mean over the labels, and the logits in the labels' shape."""
    logits = _logits(model, dense, sparse, labels.shape[1] if labels.dim() > 1 else 1)
    logits, weights = (logits, weights[:, None]) if labels.dim() > 1 else (logits[:, 0], weights)
    return binary_cross_entropy_with_logits(logits, labels, weights), logits.detach()


def logits_of(tasks: int) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """In place of `click_loss`, where there are no labels. Its logits are [rows, tasks]."""

    def predict(
        model: nn.Module, dense: torch.Tensor, sparse: KeyedJaggedTensor, *_: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = _logits(model, dense, sparse, tasks)
        return logits.mean(), logits.detach()

    return predict


def _logits(
    model: nn.Module, dense: torch.Tensor, sparse: KeyedJaggedTensor, tasks: int
) -> torch.Tensor:
    logits = model(dense, sparse)
    if isinstance(logits, torch.Tensor) and tasks == 1 and logits.numel() == len(dense):
        return logits.reshape(-1, 1)
    if (found := getattr(logits, "shape", type(logits).__name__)) != (len(dense), tasks):
        each = "each row" if tasks == 1 else f"each row and each of {tasks} labels"
        raise ValueError(f"The model must return a logit for {each}, but returned {found}.")
    return logits


def as_tensors(rows: Rows, features: list[str]) -> Tensors:
    values, lengths = map(torch.from_numpy, (np.concatenate(rows.values()), rows.lengths()))
    sparse = KeyedJaggedTensor(features, values, lengths=lengths, stride=len(rows))
    dense = torch.from_numpy(rows.dense.copy())
    return dense, sparse, torch.tensor(rows.labels), torch.tensor(rows.weights)
