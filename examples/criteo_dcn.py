"""DLRM-DCNv2 on Criteo's click log: python examples/criteo_dcn.py criteo.tsv"""

import sys

import pandas as pd
import torch
from torchmetrics.functional.classification import binary_auroc
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import tpurec

FEATURES, ROWS, BATCH_SIZE = [f"cat_{n}" for n in range(26)], 100_000, 256

log = pd.read_csv(sys.argv[1], sep="\t", header=None)
labels = torch.tensor(log[0].to_numpy())
dense = torch.tensor(log.loc[:, 1:13].fillna(0).clip(lower=0).to_numpy("float32")).log1p()
ids = torch.tensor(log.loc[:, 14:].fillna("0").map(lambda text: int(text, 16) % ROWS).to_numpy())


def batch_of(rows):
    values = ids[rows].T.ravel()
    features = KeyedJaggedTensor(FEATURES, values, lengths=torch.ones_like(values))
    return Batch(dense[rows], features, labels[rows])


torch.manual_seed(0)
tables = tpurec.EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 16, name) for name in FEATURES])
apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.02})
model = DLRMTrain(DLRM_DCN(tables, 13, [64, 16], [128, 64, 1], 2, dcn_low_rank_dim=32))
step = tpurec.compile(model, torch.optim.Adam(model.parameters(), lr=0.002))

num_training = len(log) * 4 // 5 // BATCH_SIZE * BATCH_SIZE
for loss, _ in step.run(map(batch_of, torch.randperm(num_training).split(BATCH_SIZE))):
    print(f"\rloss {loss:.3f}", end="", file=sys.stderr)

model.eval()
_, (_, logits, clicks) = step(batch_of(slice(num_training, None)))
print(f"\nAUC on the last fifth: {binary_auroc(logits, clicks):.3f}")
