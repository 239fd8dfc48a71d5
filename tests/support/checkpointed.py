"""A small model with tables and dense weights, for the tests of checkpoints and export."""

import contextlib
import resource

import torch
import torchrec
from torch import nn
from twins import random_bags, table


class Ranker(nn.Module):
    def __init__(self, configs=None, device=None, collection=torchrec.EmbeddingBagCollection):
        super().__init__()
        configs = configs or [table("t", 8), table("u", 11, features="g")]
        self.tables = collection(configs, device=device)
        self.head = nn.Linear(sum(one.embedding_dim for one in configs), 1, device=device)

    def forward(self, features):
        return (self.head(self.tables(features).values().float()) - 1).square().mean()


def batches(count):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return [random_bags("fg", size=4) for _ in range(count)]


def assert_equal_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@contextlib.contextmanager
def files_limited_to(size):
    """Writes fail as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
