"""What scripts pass to the covers is honoured or refused."""

import copy

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder as Sharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    eager_step,
    fuse,
    loss_of,
    table,
    weight_of,
)

import tpurec
from tpurec import DistributedModelParallel, EmbeddingShardingPlanner, TrainPipelineSparseDist

pytestmark = pytest.mark.usefixtures("quick_xla")

SGD = [Sharder({"learning_rate": 0.1})]


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.tables = torchrec.EmbeddingBagCollection([table()], device=device)
        self.head, self.scale = nn.Linear(4, 1, device=device), 1.0
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, features):
        scores = self.head(self.tables(features).values()).squeeze(1) * self.gain * self.scale
        return (scores - 1).square(), scores


def compressing(forward, backward):
    config = QCommsConfig(forward_precision=forward, backward_precision=backward)
    return Sharder({"lr": 1}, get_qcomm_codecs_registry(config))


@pytest.mark.parametrize(
    ("kind", "named", "options"),
    [
        (torch.optim.SGD, EmbOptimType.EXACT_SGD, {}),
        (torchrec.optim.RowWiseAdagrad, EmbOptimType.EXACT_ROWWISE_ADAGRAD, {}),
        (
            torchrec.optim.RowWiseAdagrad,
            EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            {"learning_rate": 0.2, "weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2},
        ),
    ],
)
def test_fused_params_train_as_fbgemm_does(kind, named, options):
    configs = [table(features="fg")]  # on CPU, FBGEMM decays only a table that features share
    stock = FusedEmbeddingBagCollection(configs, kind, dict(options), device=torch.device("cpu"))
    sharder = Sharder({"optimizer": named, "cache_load_factor": 0.5} | options)
    ours = DistributedModelParallel(torchrec.EmbeddingBagCollection(configs), sharders=[sharder])
    ours.load_state_dict(stock.state_dict())
    for model in (stock, ours, stock, ours):
        (1e-3 * loss_of(model, bags(f=[[1, 2], [2]], g=[[], [3]]))).backward()
    assert_close(weight_of(ours.module), weight_of(stock).data, atol=1e-5)


def test_a_table_s_own_optimizer_wins_and_takes_the_other_options():
    model = Model()
    fuse(torch.optim.Adagrad, model.tables, lr=0.5)
    sharder = Sharder({"optimizer": EmbOptimType.ADAM, "learning_rate": 9, "eps": 0.25})
    (group,) = DistributedModelParallel(model, sharders=[sharder]).fused_optimizer.param_groups
    assert (group["lr"], group["eps"], "betas" in group) == (0.5, 0.25, False)


def test_a_meta_model_gets_values_and_keeps_its_names():
    model = DistributedModelParallel(Model(torch.device("meta")).eval(), sharders=SGD)
    assert not model.training
    assert (
        dict(model.named_parameters()).keys()
        == model.state_dict().keys()
        == Model().state_dict().keys()
    )
    assert all(parameter.abs().sum() > 0 for parameter in model.parameters())


def test_the_planner_honours_its_arguments():
    class ByColumns(Sharder):
        def sharding_types(self, compute_device_type):
            return ["column_wise", "table_wise"]

    planner = EmbeddingShardingPlanner(
        Topology(1, "cuda", hbm_cap=2**30),
        batch_size=64,
        storage_reservation=HeuristicalStorageReservation(0.25, dense_tensor_estimate=100),
        constraints={"t": ParameterConstraints(["column_wise", "row_wise"])},
    )
    plan = planner.collective_plan(Model(), [ByColumns({"optimizer": EmbOptimType.ADAM})], None)
    placement = plan.plan["tables"]["t"]
    assert (placement.sharding, placement.table.optimizer) == ("column_wise", "adam")
    assert (plan.batch_size, plan.topology.hbm_bytes) == (64, 2**30)
    assert plan.memory.reserved == 2**28 + 100
    halved = [compressing(CommType.BF16, CommType.BF16)]
    assert DistributedModelParallel(Model(), sharders=halved).plan.exchange_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "cannot be honoured"),
        ({"sharders": [Sharder({"optimizer": EmbOptimType.LARS_SGD})]}, "no formula for LarsSGD"),
        ({"sharders": [Sharder({"counter_based_regularization": 1})]}, "would not apply"),
        ({"sharders": [Sharder({"output_dtype": "FP16"})]}, "only FP32"),
        ({"sharders": [compressing(CommType.FP16, CommType.BF16)]}, "BF16 and FP16"),
        ({"data_parallel_wrapper": object()}, "data_parallel_wrapper"),
        ({"model_tracker_configs": object()}, "trackers"),
    ],
)
def test_what_would_be_ignored_is_refused(arguments, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        DistributedModelParallel(Model(), **arguments)


def test_the_planner_refuses_parts_and_sizes_that_are_not_its_own():
    with pytest.raises(NotImplementedError, match="proposer"):
        EmbeddingShardingPlanner(proposer=object())
    with pytest.raises(ValueError, match="world_size=8"):
        EmbeddingShardingPlanner(Topology(8, "cuda")).plan(Model())


def test_a_pipeline_loses_no_batch_to_an_evaluation_in_mid_epoch(tmp_path):
    stock = Model()
    with pytest.warns(UserWarning, match="no fused optimizer"):
        model = DistributedModelParallel(copy.deepcopy(stock))
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.05) for one in (stock, model)]
    pipeline = TrainPipelineSparseDist(model, optimizers[1], torch.device("cpu"))
    batches = [bags(f=[[n], [n + 1, 7]]) for n in range(3)]
    training = iter(batches)
    for batch in batches:
        model.train()
        _, expected = eager_step(lambda x: (stock(x)[0].sum(), stock(x)[1]), optimizers[0], batch)
        assert_close(pipeline.progress(training), expected)
        model.module.eval()
        assert_close(pipeline.progress(iter(batches)), stock(batches[0])[1])
    with pytest.raises(StopIteration):
        pipeline.progress(training)
    stock.scale = model.module.scale = 2.0
    assert_close(pipeline.progress(iter(batches)), stock(batches[0])[1])

    tpurec.save(tmp_path / "saved", model, optimizers[1])
    restored = tpurec.shard(Model())
    tpurec.load(tmp_path / "saved", restored)
    assert_same_weights(restored, stock)


def test_the_wrappers_other_methods_work_or_say_what_to_do():
    modules = {"tables": torchrec.EmbeddingBagCollection([table()])}
    model = nn.ModuleDict(modules | {name: nn.Embedding(3, 2, sparse=True) for name in "ab"})
    with pytest.warns(UserWarning, match="no fused optimizer"):
        wrapped = tpurec.DistributedModelParallel(model, embeddings=["a"])
    assert wrapped.sparse_grad_parameter_names(["x"], "model") == ["x", "model.b.weight"]
    assert dict(wrapped.bare_named_parameters()).keys() == model.state_dict().keys()
    assert wrapped.get_delta_tracker() is None
    for method in (wrapped.reshard, wrapped.write, wrapped.init_torchrec_delta_tracker):
        with pytest.raises(NotImplementedError, match="tpurec has no"):
            method(None)
