"""The multi-gate mixture of experts of Ma and others, KDD 2018."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mlp import MLP


class MMoE(nn.Module):
    """A model of several tasks, each of which mixes shared experts by a gate of its own.

    Experts and gates read the dense features and the pooled embeddings. The result has a logit for
    each row and task.

    Example:
        >>> import torch, torchrec, tpurec
        >>> from tpurec.models import MMoE
        >>> config = torchrec.EmbeddingBagConfig(10, 4, name="ads", feature_names=["ad"])
        >>> model = MMoE(tpurec.EmbeddingBagCollection([config]), 3, num_tasks=2)
        >>> ads = torchrec.KeyedJaggedTensor(["ad"], torch.tensor([7]), lengths=torch.tensor([1]))
        >>> model(torch.ones(1, 3), ads).shape
        torch.Size([1, 2])
    """

    def __init__(
        self,
        embedding_bag_collection: Any,
        dense_in_features: int,
        num_tasks: int,
        num_experts: int = 4,
        expert_layer_sizes: Sequence[int] = (128, 64),
        tower_layer_sizes: Sequence[int] = (32,),
    ) -> None:
        super().__init__()
        if min(num_tasks, num_experts, len(expert_layer_sizes), len(tower_layer_sizes)) < 1:
            raise ValueError("MMoE needs a task, an expert, and a layer in experts and in towers.")
        self.embedding_bag_collection = embedding_bag_collection
        width = dense_in_features + sum(
            config.embedding_dim * max(1, len(config.feature_names))
            for config in embedding_bag_collection.embedding_bag_configs()
        )
        self.experts = nn.ModuleList(
            MLP(width, list(expert_layer_sizes)) for _ in range(num_experts)
        )
        self.gates = nn.ModuleList(
            nn.Linear(width, num_experts, bias=False) for _ in range(num_tasks)
        )
        self.towers = nn.ModuleList(
            nn.Sequential(
                MLP(expert_layer_sizes[-1], list(tower_layer_sizes)),
                nn.Linear(tower_layer_sizes[-1], 1),
            )
            for _ in range(num_tasks)
        )

    def forward(
        self, dense_features: torch.Tensor, sparse_features: KeyedJaggedTensor
    ) -> torch.Tensor:
        pooled = self.embedding_bag_collection(sparse_features).values()
        inputs = torch.cat([dense_features, pooled], dim=1)
        experts = torch.stack([expert(inputs) for expert in self.experts], dim=1)
        mixes = ((gate(inputs).softmax(1)[:, :, None] * experts).sum(1) for gate in self.gates)
        return torch.cat([tower(mix) for tower, mix in zip(self.towers, mixes, strict=True)], 1)
