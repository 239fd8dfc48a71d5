"""A TorchRec training loop with one import changed, and then the same loop as one XLA program."""

import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import tpurec
from tpurec import EmbeddingBagCollection  # was: from torchrec import EmbeddingBagCollection

FEATURES, ROWS, BATCH_SIZE = ["user", "ad"], 1000, 256


def next_batch():
    """Even ads get clicked."""
    ids = torch.randint(ROWS, (2, BATCH_SIZE))
    lengths = torch.ones(ids.numel(), dtype=torch.int32)
    features = KeyedJaggedTensor(FEATURES, ids.ravel(), lengths=lengths)
    return Batch(torch.randn(BATCH_SIZE, 4), features, ids[1] % 2 == 0)


torch.manual_seed(0)
tables = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 16, name=name) for name in FEATURES])
apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
model = DLRMTrain(DLRM(tables, 4, [16], [32, 1]))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(20):
    optimizer.zero_grad()
    loss, _ = model(next_batch())
    loss.backward()
    optimizer.step()
print(tables.plan)
print(f"loss after 20 eager steps: {loss.item():.3f}")

step = tpurec.compile(model, optimizer)
for _ in range(80):
    loss, _ = step(next_batch())
print(f"loss after 80 compiled steps: {loss.item():.3f}")
