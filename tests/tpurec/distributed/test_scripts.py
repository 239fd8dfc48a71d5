"""The idioms of TorchRec's training scripts. As a program, this is a process of torchrun's."""

import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from cluster import run_isolated
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel as TheirModelParallel
from torchrec.distributed import TrainPipelineSparseDist as TheirPipeline
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.state_dict_transform import state_dict_gather
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import (
    DefaultTaskInfo,
    MetricsConfig,
    RecMetricDef,
    RecMetricEnum,
)
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from twins import assert_close, dlrm, dlrm_batch, joined_bags, tables_of

import tpurec
from tpurec.embeddings.runtime import processes

CPU = torch.device("cpu")
TABLES = "model.sparse_arch.embedding_bag_collection"


@pytest.mark.slow
def test_scripts_under_torchrun_match_torchrec_s_own_classes():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    assert run_isolated(*torchrun, __file__, env=env).count("all passed") == 2


def build(wrapper, weights):
    """Both classes get the same sharder, and the same plan, which is TorchRec's."""
    model = dlrm(width=8)
    options = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 1e-3}
    sharder = EmbeddingBagCollectionSharder(fused_params=options)
    places = {
        "t_a": table_wise(rank=1, compute_kernel="fused"),
        "t_b": column_wise(ranks=[1, 0], compute_kernel="fused"),
        "t_c": table_wise(rank=0, compute_kernel="dense"),
    }
    by_table = construct_module_sharding_plan(tables_of(model), places, sharder, 2, 2, "cpu")
    model = wrapper(model, device=CPU, plan=ShardingPlan({TABLES: by_table}), sharders=[sharder])
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            for shard in tensor.local_shards() if hasattr(tensor, "local_shards") else ():
                first, width = shard.metadata.shard_offsets[1], shard.tensor.shape[1]
                shard.tensor.copy_(weights[key][:, first : first + width])
            if not hasattr(tensor, "local_shards"):
                tensor.copy_(weights[key])
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def gathered(model):
    stock = dlrm().to("meta" if dist.get_rank() else "cpu")
    state_dict_gather(model.state_dict(), stock.state_dict())
    return None if dist.get_rank() else stock.state_dict()


def train(wrapper, pipeline_class, weights, batches):
    model, optimizer, scheduler = build(wrapper, weights)
    logits = []
    for batch in batches[:3]:  # an eager loop
        optimizer.zero_grad()
        loss, (_, own, _) = model(batch)
        loss.backward()
        optimizer.step(), scheduler.step()
        logits.append(own)
    pipeline, iterator = pipeline_class(model, optimizer, CPU), iter(batches[3:])
    for mode in (True, False, True):
        model.train(mode)
        part = itertools.islice(iterator, 3)
        with torch.set_grad_enabled(mode), pytest.raises(StopIteration):
            while True:
                logits.append(pipeline.progress(part)[1])
                mode and scheduler.step()
    return model, pipeline, logits


def check_metrics(model, pipeline, batches):
    """Process 0 has two batches and process 1 has one."""
    definitions = {
        kind: RecMetricDef([DefaultTaskInfo]) for kind in (RecMetricEnum.NE, RecMetricEnum.AUC)
    }
    config = MetricsConfig(rec_tasks=[DefaultTaskInfo], rec_metrics=definitions)
    rank, auroc = dist.get_rank(), torchmetrics.AUROC(task="binary")
    metrics = generate_metric_module(RecMetricModule, config, 4, 2, rank, {}, CPU)
    model.eval()
    iterator = iter(batches[rank::2])
    for _ in range(2):
        _, logits, labels = pipeline.progress(iterator)
        auroc.update(logits.sigmoid(), labels)
        metrics.update(
            {"prediction": logits.sigmoid(), "label": labels, "weight": torch.ones(len(labels))}
        )
    dense, features, labels = zip(*(vars(batch).values() for batch in batches), strict=True)
    labels = torch.cat(labels)
    loss, (_, logits, _) = tpurec.unshard(model.module)(
        Batch(torch.cat(dense), joined_bags(features), labels)
    )
    expected = torchmetrics.functional.auroc(logits.sigmoid(), labels, "binary")
    assert_close(auroc.compute(), expected)
    found, rate = metrics.compute(), labels.float().mean()
    if not rank:
        entropy = nn.functional.binary_cross_entropy(rate, rate)
        assert_close(found["ne-DefaultTask|lifetime_ne"].float().squeeze(), loss / entropy)
        assert_close(found["auc-DefaultTask|window_auc"].float().squeeze(), expected)


def check_accumulation_and_copies(model, batches):
    twin = copy.deepcopy(model)
    with twin.no_sync():
        twin(batches[0])[0].backward()
    bias = twin.module.model.over_arch.model[-1].bias
    for is_averaged in (False, True):
        both = [torch.empty(1), torch.empty(1)]
        dist.all_gather(both, bias.grad)
        assert torch.equal(*both) == is_averaged
        twin(batches[1])[0].backward()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    weights, held_out = dlrm().state_dict(), [dlrm_batch(4) for _ in range(3)]
    torch.manual_seed(1 + dist.get_rank())
    batches = [dlrm_batch(4) for _ in range(12)]
    theirs, _, expected = train(TheirModelParallel, TheirPipeline, weights, batches)
    ours, pipeline, logits = train(
        tpurec.DistributedModelParallel, tpurec.TrainPipelineSparseDist, weights, batches
    )
    assert [p.sharding for p in ours.plan.tables] == ["table_wise", "column_wise", "table_wise"]
    assert_close(logits, expected, atol=1e-5)
    assert_close(gathered(ours), gathered(theirs), atol=1e-5)
    check_metrics(ours, pipeline, held_out)
    check_accumulation_and_copies(ours.train(), batches)

    torch.save(ours.state_dict(), io.BytesIO())
    if not dist.get_rank():
        with (
            mock.patch("tpurec.cluster.channel.MEETING_SECONDS", 0),
            pytest.raises(RuntimeError, match=r"tpurec\.save"),
        ):
            torch.save(ours.state_dict(), io.BytesIO())
    dist.barrier()
    dist.destroy_process_group()
    ours.zero_grad()
    ours(batches[0])[0].backward()  # the program's own group may also be one of NCCL alone
    dense = [p.grad for name, p in ours.named_parameters() if "embedding" not in name]
    assert_close(*processes.gather("compare", dense))
    print("all passed")


if __name__ == "__main__":
    main()
