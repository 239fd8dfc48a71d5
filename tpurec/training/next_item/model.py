"""The next-item model that a config describes, and the tensors that it takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec.optim import RowWiseAdagrad

from tpurec.compat.optimizers import apply_optimizer_in_backward
from tpurec.models import HSTU, SASRec, SequentialModel
from tpurec.modules.sharding.shard import shard
from tpurec.planners.spec.plans import Plan
from tpurec.training.next_item.configs import TABLE, takes_times
from tpurec.training.settings import DENSE_LEARNING_RATE, TABLE_LEARNING_RATE

Inputs = tuple[Tensor, Tensor, Tensor | None]
"""The model's items, positions and times."""


def build_network(config: dict[str, Any], device: str | None = None) -> SequentialModel:
    (table,) = config["tables"]
    kind = {"sasrec": SASRec, "hstu": HSTU}[config["model"]]
    sizes = table["num_embeddings"], table["embedding_dim"]
    return kind(*sizes, **config["arguments"], device=device)


def build_trainable(
    config: dict[str, Any], plan: Plan | None
) -> tuple[SequentialModel, torch.optim.Optimizer]:
    """The model, with row-wise Adagrad fused into its table, and Adam for the rest."""
    model = shard(build_network(config, "meta"), plan, embeddings=[TABLE])
    model.reset_items()
    apply_optimizer_in_backward(RowWiseAdagrad, [model.items.weight], {"lr": TABLE_LEARNING_RATE})
    return model, torch.optim.Adam(model.parameters(), DENSE_LEARNING_RATE, (0.9, 0.98))


def as_inputs(rows: np.ndarray, config: dict[str, Any]) -> Inputs:
    items, positions, times = (as_tensor(rows[name]) for name in ("item", "position", "time"))
    return items, positions, times if takes_times(config) else None


def as_tensor(field: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(field, order="C"))


def next_item_loss(
    model: SequentialModel,
    inputs: Inputs,
    targets: Tensor,
    negatives: Tensor | None = None,
    log_q: Tensor | None = None,
) -> tuple[Tensor]:
    return (model.loss(model(*inputs), targets, negatives, log_q),)
