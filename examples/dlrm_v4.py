"""Finds a slice for MLPerf's DLRMv4, an HSTU ranker, and lowers its step for that slice.

Nothing is allocated. An argument names a table list to take in place of `TABLES`.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import tpurec

POSITIONS, WIDTH, HEADS, LAYERS, BATCH_SIZE = 4096, 512, 4, 3, 1024
TABLES = {  # rows, and ids a sample
    "item": (9_390_624, POSITIONS),
    "artist": (1_293_395, POSITIONS),
    "album": (3_367_692, POSITIONS),
    "user": (1_000_001, 1),
} | {f"cross_{n}": (rows * 10**6, 1) for n, rows in enumerate([100, 40, 24, 40, 32, 2, 40])}


class HSTULayer(nn.Module):
    """Causal attention with SiLU in place of a softmax, and a gate in place of a second MLP."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.uvqk = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.attention_norm, self.output = nn.LayerNorm(width), nn.Linear(3 * width, width)

    def forward(self, x):
        u, *heads = functional.silu(self.uvqk(self.norm(x))).chunk(4, -1)
        v, q, k = (own.unflatten(-1, (HEADS, -1)).transpose(1, 2) for own in heads)
        places = torch.arange(x.shape[1])
        scores = functional.silu(q @ k.mT) / x.shape[1] * (places[:, None] >= places)
        attended = (scores @ v).transpose(1, 2).flatten(2)
        return x + self.output(torch.cat([u, attended, u * self.attention_norm(attended)], -1))


class Ranker(nn.Module):
    """Scores the last item of each history."""

    def __init__(self, tables, width=WIDTH):
        super().__init__()
        self.tables = nn.ModuleDict(
            {name: nn.Embedding(n, width) for name, (n, _) in tables.items()}
        )
        self.layers = nn.Sequential(*(HSTULayer(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, ids, labels):
        x = sum(table(ids[name]) for name, table in self.tables.items())
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.head(self.layers(x.bfloat16())[:, -1])
        return functional.binary_cross_entropy_with_logits(logits.float().squeeze(1), labels)


def draw(tables, samples):
    ids = {
        name: torch.randint(n, (samples, k), dtype=torch.int32) for name, (n, k) in tables.items()
    }
    return ids, torch.rand(samples).round()


def build(tables=TABLES):
    """For `tpurec size examples/dlrm_v4.py:build --batch-size 8192`."""
    with torch.device("meta"):
        model = Ranker(tables)
    apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.01})
    return model, draw(tables, 4)


if __name__ == "__main__":
    tables = TABLES
    if sys.argv[1:]:
        listed = json.loads(Path(sys.argv[1]).read_text())["tables"]
        tables = {t["name"]: (t["num_embeddings"], *t["pooling_factors"]) for t in listed}
    model, example = build(tables)
    for topology in ("v5p-16", "v5p-32", "v5p-64", "v5p-128"):
        try:
            plan = tpurec.plan(model, topology, batch_size=BATCH_SIZE, example_batch=example)
        except ValueError as refusal:
            print(refusal)
            continue
        if all(placement.engine != "host" for placement in plan.tables):
            break
    print(plan)

    with tpurec.use_devices(tpurec.describe_tpu(topology, lower_only=True)):
        tpurec.shard(model, plan)
    dense = nn.ModuleList([model.layers, model.head]).to_empty(device="cpu")
    step = tpurec.compile(model, torch.optim.Adam(dense.parameters()))
    program = step.lower(*draw(tables, BATCH_SIZE)).as_text()
    print(f"Lowered for {topology}: {program.count(chr(10)):,} lines of StableHLO.")
