"""Run by two processes. The oracle is the stock model on the global batch."""

import os

import accelerate
import clicks
import jax
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from twins import assert_same_weights, fuse

import tpurec


def unfused(is_sharded=True):
    torch.manual_seed(0)
    return tpurec.shard(clicks.Clicks(), embeddings="all") if is_sharded else clicks.Clicks()


def own_batches():
    return [clicks.collate(clicks.SAMPLES[n + rank : n + 4 : 2]) for n in range(0, 16, 4)]


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(**batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()


def assert_trained(ours, stock):
    train(stock, clicks.adam(stock), clicks.loader())
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-5)


def check_accelerate(ours, stock):
    wrapped, optimizer = accelerate.Accelerator(cpu=True).prepare(ours, clicks.adam(ours))
    assert isinstance(wrapped, DistributedDataParallel)
    with pytest.raises(NotImplementedError, match="trainer runs 2 processes"):
        tpurec.compile(ours, optimizer)
    train(wrapped, optimizer, own_batches())
    assert_trained(ours, stock)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = clicks.build("eager")

    def configure_optimizers(self):
        return clicks.adam(self.model)

    def train_dataloader(self):
        return iter(own_batches())

    def on_train_start(self):
        with pytest.raises(NotImplementedError, match="trainer runs 2 processes"):
            tpurec.compile(self.model, self.optimizers())

    def training_step(self, batch, _):
        return self.model(**batch)[0]


jax.config.update("jax_disable_most_optimizations", True)
rank = int(os.environ["RANK"])
os.environ |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
if os.environ["SHARES_TABLES"] == "1":
    tpurec.init()
    check_accelerate(clicks.build("eager"), clicks.build("stock"))
    module, options = Module(), {"max_epochs": 1, "gradient_clip_val": 0.1, "barebones": True}
    pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(module)
    assert_trained(module.model, clicks.build("stock"))
else:
    dist.init_process_group("gloo")
    check_accelerate(unfused(), unfused(is_sharded=False))
    wrapped = DistributedDataParallel(unfused())
    fuse(torch.optim.SGD, wrapped.module.ads, lr=0.1)  # as in Lightning's configure_optimizers
    with pytest.raises(NotImplementedError, match=r"drift apart\. Call tpurec\.init"):
        wrapped(**own_batches()[0])
    model, alone = clicks.build("eager"), dist.new_subgroups(1)[0]
    train(DistributedDataParallel(model, process_group=alone), clicks.adam(model), clicks.loader())
    assert_trained(model, clicks.build("stock"))
