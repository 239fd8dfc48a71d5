"""A job's training, done again in stock TorchRec, or broken off."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec import EmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

from tpurec.checkpoints.saving import finish_pending
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.rows import Rows
from tpurec.training.inputs.shuffling import ShuffledBatches
from tpurec.training.job import run_job
from tpurec.training.model.models import as_tensors, build_network, table_configs


def train_in_torchrec(run, path, train_rows, batch_size, factors):
    """The logits and the rows after `train_rows`. Step k has `factors[k]` times the usual rates."""
    config, data = json.loads(Path(run, "run.json").read_text())["config"], open_dataset([path])
    encoding = Encoding.from_json(config["encoding"])
    torch.manual_seed(0)
    model = build_network(config, EmbeddingBagCollection(table_configs(config)))
    tables = [p for name, p in model.named_parameters() if "embedding_bags" in name]
    dense = [p for name, p in model.named_parameters() if "embedding_bags" not in name]
    optimizers = {RowWiseAdagrad(tables): 0.05, torch.optim.Adam(dense): 0.002}
    batches = ShuffledBatches(data[:train_rows], encoding, batch_size, seed=0)
    for factor, rows in zip(factors, batches.read(range(len(factors))), strict=True):
        *inputs, labels, weights = as_tensors(rows, encoding.features)
        model.zero_grad()
        logits = model(*inputs).reshape(labels.shape)
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        (losses.reshape(len(rows), -1) * weights[:, None]).mean().backward()
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = factor * rate
            optimizer.step()
    rows = Rows.join(list(encoding.read(data[train_rows:])))
    return model(*as_tensors(rows, encoding.features)[:2]).detach().reshape(rows.labels.shape), rows


def run_until_interrupted(settings, step):
    """As if Ctrl-C came after so many steps, and any save under way had then finished."""

    def track(items, total, title):
        for done, item in enumerate(items):
            if done == step:
                raise KeyboardInterrupt
            yield item

    with pytest.raises(KeyboardInterrupt):
        run_job(settings, track)
    finish_pending()
