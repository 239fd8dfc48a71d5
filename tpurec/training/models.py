"""The models that `tpurec train` offers: TorchRec's own, on our tables."""

from collections.abc import Sequence

import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad

from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.planners.plans import Plan
from tpurec.training.clicks import FEATURES, NUM_DENSE

WIDTH = 16
INIT_RANGE = 0.05
TABLE_LEARNING_RATE = 0.05
DENSE_LEARNING_RATE = 0.002


def build_model(
    name: str, table_sizes: Sequence[int], plan: Plan | None
) -> tuple[DLRMTrain, torch.optim.Optimizer]:
    configs = [
        EmbeddingBagConfig(
            name=f"t_{feature}",
            num_embeddings=size,
            embedding_dim=WIDTH,
            feature_names=[feature],
            weight_init_min=-INIT_RANGE,
            weight_init_max=INIT_RANGE,
        )
        for feature, size in zip(FEATURES, table_sizes, strict=True)
    ]
    tables = EmbeddingBagCollection(configs, plan=plan)
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": TABLE_LEARNING_RATE})
    layers = (tables, NUM_DENSE, [64, WIDTH], [128, 64, 1])
    model = DLRMTrain(DLRM(*layers) if name == "dlrm" else DLRM_DCN(*layers, 2, 32))
    return model, torch.optim.Adam(model.parameters(), lr=DENSE_LEARNING_RATE)
