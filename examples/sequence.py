"""A transformer over click histories of any length. One XLA program serves them all."""

import torch
from torch import nn
from torchrec import EmbeddingConfig, KeyedJaggedTensor

import tpurec

ITEMS, WIDTH, LONGEST, BATCH_SIZE = 100, 32, 8, 128


def next_batch():
    """Histories list the newest item first, and users go on to the item after that one."""
    lengths = torch.randint(1, LONGEST + 1, (BATCH_SIZE,))
    history = KeyedJaggedTensor(["seen"], torch.randint(ITEMS, [lengths.sum()]), lengths=lengths)
    return history, (history.values()[history.offsets()[:-1]] + 1) % ITEMS


class NextItem(nn.Module):
    def __init__(self):
        super().__init__()
        config = EmbeddingConfig(ITEMS, WIDTH, name="item", feature_names=["seen"])
        self.items = tpurec.EmbeddingCollection([config])
        self.positions = nn.Parameter(torch.zeros(LONGEST, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, ITEMS)

    def forward(self, history, clicked):
        seen = self.items(history)["seen"]
        is_padding = torch.arange(LONGEST) >= seen.lengths()[:, None]
        rows = seen.to_padded_dense(LONGEST) + self.positions
        logits = self.head(self.encoder(rows, src_key_padding_mask=is_padding)[:, 0])
        return nn.functional.cross_entropy(logits, clicked), logits.argmax(1) == clicked


torch.manual_seed(0)
model = NextItem()
step = tpurec.compile(model, torch.optim.Adam(model.parameters(), lr=0.01))
for _ in range(60):
    loss, hits = step(*next_batch())
print(f"share of next items predicted: {hits.float().mean():.2f}")
