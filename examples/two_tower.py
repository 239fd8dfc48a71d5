"""Two-tower retrieval on MovieLens: python examples/two_tower.py ratings.csv"""

import sys

import pandas as pd
import torch
from torch import nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

import tpurec

WIDTH, BATCH_SIZE, EPOCHS = 32, 512, 6

likes = pd.read_csv(sys.argv[1]).query("rating >= 4").sample(frac=1, random_state=0)
pairs = torch.stack([torch.tensor(likes[key].factorize()[0]) for key in ("userId", "movieId")], 1)
training, test = pairs.tensor_split([len(pairs) * 9 // 10 // BATCH_SIZE * BATCH_SIZE])
num_users, num_movies = (pairs.amax(0) + 1).tolist()
popularity = training[:, 1].bincount(minlength=num_movies) / len(training)


def one_hot(ids):
    return KeyedJaggedTensor(["id"], ids, lengths=torch.ones_like(ids))


class Tower(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = tpurec.EmbeddingBagCollection([EmbeddingBagConfig(rows, WIDTH, name="id")])
        self.top = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        return nn.functional.normalize(self.top(self.table(ids).values()))


def in_batch_loss(towers, users, movies, chances):
    """The batch's other movies are the negatives, corrected for how often each is drawn."""
    scores = 8 * towers["user"](users) @ towers["movie"](movies).T - chances.log()
    return nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def recall(scores):
    """The share of held-out likes that are among a user's best 100 unseen movies."""
    scores = scores.index_put(tuple(training.T), torch.tensor(-torch.inf))
    return (scores.topk(100).indices[test[:, 0]] == test[:, 1:]).any(1).float().mean()


torch.manual_seed(0)
towers = nn.ModuleDict({"user": Tower(num_users), "movie": Tower(num_movies)})
step = tpurec.compile(towers, torch.optim.Adagrad(towers.parameters(), 0.03), loss_fn=in_batch_loss)
for _ in range(EPOCHS):
    for batch in training[torch.randperm(len(training))].split(BATCH_SIZE):
        users, movies = batch.T
        step(one_hot(users), one_hot(movies), popularity[movies])

with torch.no_grad():
    users = towers["user"](one_hot(torch.arange(num_users)))
    movies = towers["movie"](one_hot(torch.arange(num_movies)))
print(f"recall at 100 of the towers: {recall(users @ movies.T):.3f}")
print(f"recall at 100 of popularity: {recall(popularity.repeat(num_users, 1)):.3f}")
