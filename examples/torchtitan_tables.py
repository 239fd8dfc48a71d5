"""A next-item model with a sharded table, which TorchTitan 0.3.0 trains, saves and resumes on CPU.

    torchrun --nproc-per-node 1 --master-addr 127.0.0.1 examples/torchtitan_tables.py FOLDER STEPS

Run it again with more steps, and it resumes. Each change to TorchTitan is marked "Patch".
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchtitan.tools import utils

# Patch 1: without an accelerator TorchTitan takes CUDA, and asks it for statistics of its memory.
# Its other modules copy these two names when they are imported.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **vars(torch.cpu)
    | {
        "get_device_name": lambda _: "CPU",
        "get_device_properties": lambda _: SimpleNamespace(total_memory=1),
        "memory_stats": lambda _: {},
        "reset_peak_memory_stats": lambda: None,
        "empty_cache": lambda: None,
        "current_device": lambda: 0,
    }
)

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import (
    LRSchedulersContainer,
    OptimizersContainer,
    default_adamw,
)
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.protocols.model import BaseModel
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.tools.logging import init_logger
from torchtitan.trainer import Trainer

import tpurec

ITEMS, WIDTH = 100, 16


class NextItem(BaseModel):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseModel.Config):
        def update_from_config(self, *, config):
            """No size depends on the job."""

        def get_nparams_and_flops(self, model, seq_len):
            return sum(p.numel() for p in model.parameters()), 6 * WIDTH * ITEMS

    def __init__(self, config):
        super().__init__()
        self.items, self.head = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, ITEMS)

    def verify_module_protocol(self):
        """Patch 2: the layers are torch's own, since tpurec converts no subclass of them."""

    def init_weights(self, **_):
        torch.manual_seed(0)  # sharding has drawn numbers too
        self.items.reset_parameters()
        self.head.reset_parameters()

    def forward(self, history):
        return self.head(self.items(history))


def parallelize(model, **_):
    """In place of FSDP. The model is still on the meta device."""
    tpurec.shard(model)
    apply_optimizer_in_backward(torch.optim.Adagrad, model.items.parameters(), {"lr": 0.1})
    return model


class DenseOptimizers(OptimizersContainer):
    """Patch 3: TorchTitan would give the fused table a second optimizer."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        pass

    def __init__(self, config, *, model_parts):
        super().__init__(config, model_parts=[model.head for model in model_parts])


class Histories(BaseDataLoader):
    """Each item is followed by the one seven further on."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, seq_len, local_batch_size, **_):
        self.shape, self.batches = (local_batch_size, seq_len), 0

    def __iter__(self):
        while True:
            self.batches += 1
            generator = torch.Generator().manual_seed(self.batches)
            history = torch.randint(ITEMS, self.shape, generator=generator)
            yield {"input": history}, (history + 7) % ITEMS

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        """The inputs are ids already."""


def train(folder, steps):
    trainer = Trainer.Config(
        model_spec=ModelSpec("next_item", "tiny", NextItem.Config(), parallelize, None, None, None),
        dump_folder=folder,
        tokenizer=NoTokenizer.Config(),
        dataloader=Histories.Config(),
        loss=CrossEntropyLoss.Config(),
        optimizer=DenseOptimizers.Config(param_groups=default_adamw(lr=0.03).param_groups),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=5, decay_ratio=0.0),
        training=TrainingConfig(steps=steps, seq_len=16, disable_cuda_graphs=True),
        checkpoint=CheckpointManager.Config(enable=True, interval=10, last_save_model_only=False),
    ).build()
    (model,) = trainer.model_parts
    fused = tpurec.keep_fused_state(model, tpurec.fused_optimizer(model))
    trainer.checkpointer.states["fused"] = fused
    trainer.train()
    trainer.close()
    return model


if __name__ == "__main__":
    init_logger()
    train(sys.argv[1], int(sys.argv[2]))
    torch.distributed.destroy_process_group()
