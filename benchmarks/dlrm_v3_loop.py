"""DLRM-v3's own sharding, training loop, saver and loader, with a compiled step in that loop.

It is a part of sequence_models.py. The oracle is the unchanged loop on unsharded TorchRec.
"""

import copy
import functools
import inspect
import re
import tempfile
import types
from collections.abc import Callable
from typing import Any

import torch
from public_scripts import with_our_imports
from torch import distributed as dist
from torchrec.distributed.planner import ParameterConstraints
from turns import print_header, print_row

import tpurec

BATCH_SIZE, STEPS, SAVED_AT = 8, 30, 20

LOOP_EDITS = {
    r"(def train_loop.*?start_batch_idx\n)": r"\1    step = compile_step(model, optimizer)\n",
    r"(def train_loop.*?\n) +optimizer\.zero_grad\(\)\n": r"\1",
    r"(def train_loop.*?)model\.forward\((.*?)\)\n.*?optimizer\.step\(\)\n": r"\1step(\2)[1]\n",
    r"all_optimizers = \[\]": 'all_optimizers = [("fused", model.fused_optimizer)]',
}
SAVER_EDITS = {
    r"if isinstance\(v, ShardedTensor\)": "if is_sparse_key(k, v)",
    r"if not isinstance\(v, ShardedTensor\)": "if not is_sparse_key(k, v)",
}


def compile_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    def loss_fn(model: torch.nn.Module, *features: Any) -> Any:
        results = model(*features)
        return sum(results[2].values()), results

    return tpurec.compile(model, optimizer, loss_fn=loss_fn)


def edited(original: types.ModuleType, edits: dict[str, str]) -> Any:
    source = with_our_imports(inspect.getsource(original).replace("@gin.configurable", "#"))[0]
    for old, new in edits.items():
        source, count = re.subn(old, new, source, count=1, flags=re.DOTALL)
        assert count, old
    module: Any = types.ModuleType("edited")
    module.compile_step = compile_step
    exec(source, vars(module))
    return module


def configure(utils: Any, saver: Any, path: str) -> None:
    """What its gin file for MovieLens sets, and row-wise tables."""
    common = {"eps": 1e-8, "weight_decay": 0, "momentum": 0, "learning_rate": 1e-3}
    for kind, name in {"dense": "Adam", "sparse": "RowWiseAdagrad"}.items():
        factory = getattr(utils, attribute := f"{kind}_optimizer_factory_and_class")
        setattr(utils, attribute, functools.partial(factory, name, (0.9, 0.98), **common))
    utils.save_dmp_checkpoint = functools.partial(saver.save_dmp_checkpoint, path=path)
    row_wise = ParameterConstraints(sharding_types=["row_wise"])
    constraints = dict.fromkeys(("movie_id", "user_id"), row_wise)
    planner = utils.EmbeddingShardingPlanner
    utils.EmbeddingShardingPlanner = functools.partial(planner, constraints=constraints)


def compare(build: Callable[[], torch.nn.Module], dataset: Any) -> None:
    from generative_recommenders.dlrm_v3 import checkpoint
    from generative_recommenders.dlrm_v3.train import utils

    folder, cpu = tempfile.TemporaryDirectory(), torch.device("cpu")
    configure(ours := edited(utils, LOOP_EDITS), edited(checkpoint, SAVER_EDITS), folder.name)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    users = utils.HammerToTorchDataset(dataset)

    def train(module: Any, model: Any, optimizer: Any, start: int = 0) -> torch.Tensor:
        order = torch.utils.data.Subset(users, range(start * BATCH_SIZE, STEPS * BATCH_SIZE))
        sampler = utils.ChunkDistributedSampler(order, shuffle=False, drop_last=True)
        loader = torch.utils.data.DataLoader(
            order, BATCH_SIZE, sampler=sampler, collate_fn=utils.collate_fn
        )
        logger, losses = metrics(), []
        logger.compute_and_log = lambda mode, additional_logs: losses.append(
            additional_logs["losses"]["rating"].item()
        )
        options = {"metric_log_frequency": 10**9, "checkpoint_frequency": SAVED_AT}
        module.train_loop(
            0, model, loader, optimizer, logger, cpu, 1, start_batch_idx=start, **options
        )
        return torch.tensor(losses)

    def metrics() -> Any:
        return utils.MetricsLogger(dataset.hstu_config.multitask_configs, BATCH_SIZE, 1000, cpu, 0)

    torch.manual_seed(0)
    stock = build()
    losses = train(ours, *ours.make_optimizer_and_shard(copy.deepcopy(stock), cpu, 1))
    model, optimizer = ours.make_optimizer_and_shard(build(), cpu, 1)
    checkpoint.load_dmp_checkpoint(model, optimizer, metrics(), cpu, f"{folder.name}/{SAVED_AT}")
    resumed = train(ours, model, optimizer, SAVED_AT + 1)

    tables = list(stock._embedding_collection.parameters())
    utils.apply_optimizer_in_backward(
        *ours.sparse_optimizer_factory_and_class()[:1], tables, {"lr": 1e-3, "eps": 1e-8}
    )
    dense = dict(utils.in_backward_optimizer_filter(stock.named_parameters()))
    optimizer = utils.KeyedOptimizerWrapper(dense, ours.dense_optimizer_factory_and_class()[2])
    optimizer.init_state()  # which counts as a step, as it does in `make_optimizer_and_shard`
    expected = train(utils, stock, optimizer)
    print_header("Losses", "Largest relative difference")
    print_row("Against unsharded TorchRec", f"{(losses / expected - 1).abs().max():.0e}")
    print_row("After loading", f"{(resumed / losses[-len(resumed) :] - 1).abs().max():.0e}")
