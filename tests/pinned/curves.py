"""Seeded training runs. As a program, it prints one's losses, in any number of processes."""

import json
import sys

import torch
import torchrec
from torch import nn
from torchrec.optim import RowWiseAdagrad
from twins import fuse, joined_bags, plan_as, random_bags, table

import tpurec

STEPS, BATCH = 12, 8
FEATURES = ("ad", "site", "geo", "seen")


class Ranker(nn.Module):
    """Sum, mean and sequence lookups of several widths."""

    def __init__(self):
        super().__init__()
        mean = torchrec.PoolingType.MEAN
        self.bags = torchrec.EmbeddingBagCollection(
            [table("ads", 37, 8, ["ad", "site"]), table("geo", 37, 4, ["geo"], pooling=mean)]
        )
        items = table("videos", 37, 4, ["seen"], torchrec.EmbeddingConfig)
        self.history = torchrec.EmbeddingCollection([items])
        self.head = nn.Sequential(nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, features, labels):
        seen = self.history(features)["seen"].to_padded_dense(3).sum(1)
        logits = self.head(torch.cat([self.bags(features).values(), seen], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def losses(mode, rank=None):
    """`mode` is "torchrec", "eager" or "compiled". With a `rank`, it trains on that half."""
    torch.manual_seed(0)
    model = Ranker()
    halves = [
        [(random_bags(FEATURES, BATCH, 37), torch.rand(BATCH).round()) for _ in range(2)]
        for _ in range(3)
    ]
    if mode != "torchrec":
        tpurec.shard(model, plan_as(model, ["row_wise", "table_wise", "column_wise"]))
    fuse(RowWiseAdagrad, model.bags, lr=0.1)
    fuse(torch.optim.SGD, model.history, lr=0.5)
    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.02)
    step = tpurec.compile(model, optimizer) if mode == "compiled" else None
    curve = []
    for number in range(STEPS):
        features, labels = zip(*halves[number % 3], strict=True)
        whole = joined_bags(features), torch.cat(labels)
        batch = whole if rank is None else (features[rank], labels[rank])
        if step:
            loss = step(*batch)
        else:
            optimizer.zero_grad()
            (loss := model(*batch)).backward()
            optimizer.step()
        curve.append(loss.item())
    return curve


if __name__ == "__main__":
    tpurec.init()
    print(json.dumps(losses(sys.argv[1], torch.distributed.get_rank())))
