"""A model with a fused collection and an `nn.Embedding`, and its data, for the trainers' tests."""

import copy

import torch
import torchrec
from torch import nn
from twins import assert_same_weights, bags, fuse, table

import tpurec

UNKEPT = "without their optimizer state"


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.ads = torchrec.EmbeddingBagCollection([table()])
        self.users, self.head = nn.Embedding(6, 4), nn.Linear(4, 1)

    def forward(self, labels, user, ad):
        logits = self.head(self.ads(ad).values() * self.users(user)).squeeze(1)
        return (nn.functional.binary_cross_entropy_with_logits(logits, labels),)


def build(mode, seed=0):
    """`mode` is "stock", "eager" or "compiled"."""
    torch.manual_seed(seed)
    model = Clicks()
    if mode != "stock":
        tpurec.shard(model, embeddings="all")
    fuse(torch.optim.Adagrad, model.ads, lr=0.1, eps=1e-3, lr_decay=0.1)
    return model


def adam(model):
    return torch.optim.Adam([model.users.weight, *model.head.parameters()], lr=0.05, eps=1e-3)


SAMPLES = [(float(n % 3 == 0), n * n % 6, [n % 8, n * 3 % 7][: 1 + n % 2]) for n in range(16)]


def collate(samples):
    labels, users, ads = zip(*samples, strict=True)
    return {"labels": torch.tensor(labels), "user": torch.tensor(users), "ad": bags(f=ads)}


def loader():
    """It has four batches."""
    return torch.utils.data.DataLoader(SAMPLES, batch_size=4, collate_fn=collate)


def assert_resumes(train, mode):
    """`train(mode, resume=)` saves on its way. A resumed run starts from other weights."""
    stock, ours = train("stock"), train(mode)
    assert_same_weights(ours, stock, atol=1e-5)
    assert not torch.allclose(stock.users.weight, build("stock").users.weight)
    expected = copy.deepcopy(ours.state_dict())
    torch.testing.assert_close(train(mode, resume=True).state_dict(), expected, rtol=0, atol=0)
