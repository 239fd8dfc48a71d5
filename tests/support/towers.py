"""Small models of the kinds that people train, on TorchRec's own collections.

Each maker returns a model whose output starts with its loss, and a function that draws a batch.
"""

import torch
import torchrec
from torch import nn
from torch.nn import functional as F
from torchrec import EmbeddingConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.test_utils.model_input import ModelInput
from torchrec.models.deepfm import SimpleDeepFMNN, SimpleDeepFMNNWrapper
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection, DLRMTrain, DLRMWrapper
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer
from torchrec.modules import crossnet
from torchrec.modules.activation import SwishLayerNorm
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.mlp import MLP
from torchrec.modules.regroup import KTRegroupAsDict
from twins import DLRM_FEATURES, assert_close, dlrm_batch, random_bags, table

BATCH, ROWS, WIDTH, LONGEST = 6, 12, 8, 5


def pooled(*features):
    return torchrec.EmbeddingBagCollection([table(f"t_{f}", ROWS, WIDTH, [f]) for f in features])


def sequences(*features, **options):
    configs = [table("t_items", ROWS, WIDTH, features, EmbeddingConfig)]
    return torchrec.EmbeddingCollection(configs, **options)


def assert_trained_alike(ours, stock):
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-5)


def follow(step, stock, optimizer, draw, steps=3):
    """Each step's results match those of `stock`, trained eagerly on the same batches."""
    for _ in range(steps):
        arguments = draw()
        optimizer.zero_grad()
        expected = stock(*arguments)
        expected[0].backward()
        optimizer.step()
        assert_close(step(*arguments), expected, atol=1e-5)


def dlrm():
    model = DLRMTrain(DLRM(pooled(*DLRM_FEATURES), 5, [WIDTH], [4, 1]))
    return model, lambda: (dlrm_batch(BATCH),)


class TorchRecModels(nn.Module):
    """All of them on one collection, since each collection costs a compilation of its kernels."""

    def __init__(self):
        super().__init__()
        common = (pooled(*DLRM_FEATURES), 5, [WIDTH], [4, 1])
        models = [
            DLRM(*common),
            DLRM_DCN(*common, 2, 4),
            DLRM_Projection(*common, [16], [8]),
            DLRM_Transformer(*common, 2, 1),
            SimpleDeepFMNN(5, common[0], 8, 4),
        ]
        self.models = nn.ModuleList(map(DLRMTrain, models))
        wrappers = [DLRMWrapper(*common), SimpleDeepFMNNWrapper(5, common[0], 8, 4)]
        self.wrappers = nn.ModuleList(wrappers)
        for module in self.modules():  # so that two runs can be compared
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0

    def forward(self, batch):
        results = [model(batch) for model in self.models]
        model_input = ModelInput(
            batch.dense_features, batch.sparse_features, None, batch.labels.float()
        )
        results += [model(model_input) for model in self.wrappers]
        return sum(loss for loss, _ in results), results


class Crosses(nn.Module):
    """The cross nets, embedding towers, and both ways of regrouping."""

    def __init__(self):
        super().__init__()
        self.tables = pooled("a", "b")
        self.regroup = KTRegroupAsDict([["b"], ["a", "b"]], ["one", "two"])
        self.towers = EmbeddingTowerCollection([EmbeddingTower(self.tables, _Values())])
        self.nets = nn.Sequential(
            crossnet.CrossNet(WIDTH, 1),
            crossnet.VectorCrossNet(WIDTH, 1),
            crossnet.LowRankCrossNet(WIDTH, 1, 2),
            crossnet.LowRankMixtureCrossNet(WIDTH, 1, 2, 2),
            MLP(WIDTH, [WIDTH], activation=SwishLayerNorm(WIDTH)),
        )

    def forward(self, features):
        rows = self.tables(features)
        b, a = KeyedTensor.regroup([rows], [["b"], ["a"]])
        groups = self.regroup([rows])
        x = self.nets((a + 2 * b + groups["one"] + self.towers(features)) / 10)
        return (x - groups["two"][:, :WIDTH] - 1).square().mean(), x


class _Values(nn.Module):
    def forward(self, rows):
        return rows["a"]


class MultiTask(nn.Module):
    """Gated experts, with batch norm, a tied and a frozen layer, and nested inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.tables, self.norm = pooled("a", "b"), nn.BatchNorm1d(2 * WIDTH)
        self.experts = nn.ModuleList(nn.Linear(2 * WIDTH, 4) for _ in range(3))
        self.gates = nn.ModuleDict({task: nn.Linear(2 * WIDTH, 3) for task in ("click", "watch")})
        self.heads = nn.ModuleDict({task: nn.Linear(4, 1) for task in self.gates})
        self.experts[1].weight = self.experts[0].weight
        self.experts[2].requires_grad_(False)

    def forward(self, batch):
        x = self.norm(self.tables(batch["ids"][0]).values())
        experts = torch.stack([F.gelu(expert(x)) for expert in self.experts], 1)
        scores = {
            task: self.heads[task](torch.einsum("be,bed->bd", gate(x).softmax(1), experts))[:, 0]
            for task, gate in self.gates.items()
        }
        clicked, seconds = batch["labels"]
        loss = F.binary_cross_entropy(scores["click"].sigmoid(), clicked.float())
        return loss + F.smooth_l1_loss(scores["watch"][clicked], seconds[clicked]), scores


def multi_task():
    def draw():
        clicked = torch.randperm(BATCH) < torch.randint(1, BATCH, ())
        return ({"ids": [random_bags("ab", BATCH, ROWS)], "labels": (clicked, torch.rand(BATCH))},)

    return MultiTask(), draw


class TwoTower(nn.Module):
    """Retrieval with in-batch negatives. It hashes its items' ids, and builds their features."""

    def __init__(self):
        super().__init__()
        self.users, self.items = pooled("history"), pooled("item")
        self.query, self.candidate = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 4)
        self.log_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, features, items):
        ones = torch.ones_like(items, dtype=torch.int32)
        own = KeyedJaggedTensor.from_lengths_sync(["item"], items % ROWS, ones)
        queries = F.normalize(self.query(self.users(features).values()), dim=1)
        candidates = F.normalize(self.candidate(self.items(own)["item"]), dim=1)
        logits = queries @ candidates.T * self.log_scale.exp()
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device)), logits


def two_tower():
    def draw():
        return (random_bags(["history"], BATCH, ROWS), torch.randint(2**40, (BATCH,)))

    return TwoTower(), draw


class Transformer(nn.Module):
    """Causal attention over a history, which reads the ids and their lengths too."""

    def __init__(self):
        super().__init__()
        self.items, self.kinds = sequences("history"), nn.Embedding(3, WIDTH)
        self.positions = nn.Parameter(torch.randn(LONGEST, WIDTH) / 10)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, features, labels):
        ids, rows = features["history"], self.items(features)["history"]
        tokens = rows.values() + self.kinds(ids.values() % 3)
        x = torch.ops.fbgemm.jagged_to_padded_dense(tokens, [rows.offsets()], [LONGEST])
        places = torch.arange(LONGEST, device=x.device)
        x = self.encoder(x + self.positions, places > places[:, None], is_causal=True)
        is_real = (places < ids.lengths()[:, None])[..., None]
        logits = self.head((x * is_real).sum(1) / is_real.sum(1).clamp(min=1))[:, 0]
        return F.binary_cross_entropy_with_logits(logits, labels), logits


def transformer():
    def draw():
        return random_bags(["history"], BATCH, ROWS, LONGEST + 1), torch.rand(BATCH).round()

    return Transformer(), draw


class TextTower(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "max_position_embeddings": LONGEST}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = BertConfig(
            vocab_size=20, num_hidden_layers=1, num_attention_heads=2, **sizes, **rates
        )
        self.users, self.text = pooled("user"), BertModel(config)

    def forward(self, features, tokens):
        logits = self.users(features).values() @ self.text(**tokens).pooler_output.T
        return F.cross_entropy(logits, torch.arange(len(logits))), logits


def text_tower():
    def draw():
        mask = (torch.arange(LONGEST) <= torch.randint(LONGEST, (BATCH, 1))).long()
        tokens = {"input_ids": torch.randint(20, mask.shape) * mask, "attention_mask": mask}
        return random_bags(["user"], BATCH, ROWS), tokens

    return TextTower(), draw


TOWERS = {
    "torchrec models": lambda: (TorchRecModels(), lambda: (dlrm_batch(BATCH),)),
    "cross nets": lambda: (Crosses(), lambda: (random_bags("ab", BATCH, ROWS),)),
    "multi-task": multi_task,
    "two-tower": two_tower,
    "transformer": transformer,
    "bert": text_tower,
}
