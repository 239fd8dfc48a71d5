"""Optimizers, clipping and accumulation inside the compiled step, against an eager loop."""

import pytest
import torch
import torchrec
from torch import nn
from torchrec import PoolingType, optim
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from towers import assert_trained_alike, sequences
from twins import assert_close, bags, eager_step, fuse, loss_of, random_bags, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


class Model(nn.Module):
    """Tables of two widths and poolings, one looked up twice, and a sequence table."""

    def __init__(self, with_sequence=True):
        super().__init__()
        configs = [table(features="fg"), table("u", width=2, pooling=PoolingType.MEAN)]
        self.tables, self.linear = torchrec.EmbeddingBagCollection(configs), nn.Linear(10, 2)
        self.fused = torchrec.EmbeddingBagCollection([table("v", width=2)])
        self.items = sequences("f", "g") if with_sequence else None

    def forward(self, features):
        x = self.linear(self.tables(features).values()) + self.fused(features).values()
        if self.items is not None:
            x = x + self.items(features)["g"].to_padded_dense(2)[:, :, 0]
        return (x - 1).square().sum()


def pair(with_sequence=True):
    stock = Model(with_sequence)
    return stock, sharded_copy(stock)


def keyed(model, make):
    return optim.KeyedOptimizerWrapper(dict(model.named_parameters()), make)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.parametrize(
    ("kind", "for_tables", "for_dense"),
    [
        (torch.optim.RMSprop, {"alpha": 0.9}, {"centered": True, "weight_decay": 0.1}),
        (torch.optim.RMSprop, {"momentum": 0.5}, {"centered": True, "momentum": 0.9}),
        (torch.optim.AdamW, {"weight_decay": 0}, {"amsgrad": True, "betas": (0.5, 0.5)}),
    ],
    ids=["rmsprop", "rmsprop with momentum", "adamw"],
)
@pytest.mark.slow
def test_groups_and_a_schedule_compile_once(kind, for_tables, for_dense, log):
    def make(model):
        groups = [
            {"params": [*model.tables.parameters(), *model.fused.parameters()], **for_tables},
            {"params": [model.linear.weight], "lr": 0.03, **for_dense},
            {"params": [model.linear.bias], **for_tables},
        ]
        optimizer = kind(groups, lr=0.01, eps=1e-4)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    stock, ours = pair(with_sequence=False)
    (theirs, their_schedule), (optimizer, schedule) = make(stock), make(ours)
    step = tpurec.compile(ours, optimizer)
    for _ in range(4):
        features = random_bags("fg")
        assert_close(step(features), eager_step(stock, theirs, features))
        schedule.step()
        their_schedule.step()
    assert_trained_alike(ours, stock)
    assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"], atol=1e-5)
    assert len(log) == 1


@pytest.mark.parametrize("kind", [torch.Tensor.clone, lambda x: nn.Parameter(x, False)])
def test_a_learning_rate_that_changes_in_place_is_followed(kind):
    stock, ours = pair(with_sequence=False)
    rate = kind(torch.tensor(0.01))
    theirs, optimizer = (torch.optim.SGD(own.parameters(), rate) for own in (stock, ours))
    step = tpurec.compile(ours, optimizer)
    for _ in range(3):
        features = random_bags("fg")
        assert_close(step(features), eager_step(stock, theirs, features))
        rate.mul_(0.5)
    assert_trained_alike(ours, stock)


@pytest.mark.parametrize(
    ("clipping", "options"),
    [("norm", {"norm_type": "inf"}), ("value", {"track_grad_norm": True})],
    ids=["largest element", "value"],
)
def test_torchrecs_wrappers_clip_tables_too_but_not_fused_ones(clipping, options):
    def make(model):
        fuse(torch.optim.SGD, model.fused, lr=0.01)
        clipper = optim.GradientClippingOptimizer(
            keyed(model, sgd), optim.GradientClipping(clipping), 0.7, **options
        )
        stages = [optim.WarmupStage(optim.WarmupPolicy.LINEAR, 3, 0.2)]
        return clipper, optim.CombinedOptimizer([optim.WarmupOptimizer(clipper, stages)])

    stock, ours = pair()
    (their_clipper, theirs), (clipper, optimizer) = make(stock), make(ours)
    step = tpurec.compile(ours, optimizer)
    for _ in range(3):
        features = random_bags("fg")
        assert_close(step(features), eager_step(stock, theirs, features))
        assert_close(clipper.last_total_grad_norm, their_clipper.last_total_grad_norm)
        assert clipper.last_total_grad_norm > 0.7
    assert_trained_alike(ours, stock)


def test_accumulated_batches_make_one_clipped_update_in_fused_tables_too():
    stock, ours = pair()
    fuse(torch.optim.Adagrad, stock.fused, ours.fused, lr=0.1)
    theirs = sgd(stock.parameters())
    step = tpurec.compile(ours, sgd(ours.parameters()), accumulate=3, max_grad_norm=2.0)
    for _ in range(2):
        batches = [random_bags("fg") for _ in range(3)]
        losses = [stock(features) for features in batches]
        assert_close([step(features) for features in batches[:2]], losses[:2])
        assert_trained_alike(ours, stock)
        ours.linear.bias.requires_grad_(False)
        with pytest.raises(RuntimeError, match="Batch 3 of 3"):
            step(batches[2])
        ours.linear.bias.requires_grad_(True)
        assert_close(step(batches[2]), losses[2])
        theirs.zero_grad()
        (sum(losses) / 3).backward()
        assert nn.utils.clip_grad_norm_(stock.parameters(), 2.0) > 2
        theirs.step()
    assert_trained_alike(ours, stock)


@pytest.mark.parametrize(("devices", "kernels"), [(3, "auto"), (2, "xla")])
def test_the_norm_of_weighted_tables_however_few_rows_the_devices_share(
    devices, kernels, monkeypatch
):
    def loss(both, features):
        return loss_of(both[0], features) + loss_of(both[1], features)

    monkeypatch.setenv("TPUREC_KERNELS", kernels)
    plain, weighted = (torchrec.EmbeddingBagCollection([table(features="fg")], True) for _ in "ab")
    positions = PositionWeightedModuleCollection({"f": 3, "g": 3})
    stock = nn.ModuleList([plain, FeatureProcessedEmbeddingBagCollection(weighted, positions)])
    with tpurec.use_devices(devices):
        ours = sharded_copy(stock)
        theirs = sgd(stock.parameters())
        step = tpurec.compile(ours, sgd(ours.parameters()), loss_fn=loss, max_grad_norm=1.0)
        for features in (
            random_bags("fg", weighted=True),
            bags(torch.rand(15), f=[[5, 5]] * 5, g=[[5]] * 5),
            bags(torch.rand(0), f=[[]] * 5, g=[[]] * 5),
        ):
            step(features)
            theirs.zero_grad()
            loss(stock, features).backward()
            assert_close(step.grad_norm, nn.utils.clip_grad_norm_(stock.parameters(), 1.0))
            theirs.step()
    assert_trained_alike(ours, stock)


def clipped_by(norm_type, tables):
    kind = optim.GradientClipping.NORM
    clipper = optim.GradientClippingOptimizer(keyed(tables, sgd), kind, 1.0, norm_type=norm_type)
    return tpurec.compile(tables, clipper, loss_fn=lambda m, f, x: (m(f).values() * x).sum())


def test_the_largest_element_is_nan_if_any_devices_is():
    step = clipped_by("inf", sharded_copy(torchrec.EmbeddingBagCollection([table()])))
    for sample in (0, 7):
        scales = torch.ones(8, 1).index_fill(0, torch.tensor(sample), torch.nan)
        step(bags(f=[[row] for row in range(8)]), scales)
        assert step.grad_norm.isnan()


def test_a_norm_of_order_zero_is_refused_for_tables():
    step = clipped_by(0, sharded_copy(torchrec.EmbeddingBagCollection([table()])))
    with pytest.raises(NotImplementedError, match="norm_type of 0"):
        step(bags(f=[[1]]), torch.ones(1))


def test_each_device_sums_only_its_share_of_the_rows_for_the_norm():
    ids, width = torch.randint(1000, (64, 100)), 256
    with tpurec.use_devices(4):
        ours = sharded_copy(torchrec.EmbeddingBagCollection([table(rows=1000, width=width)]))
        step = tpurec.compile(ours, sgd(ours.parameters()), loss_fn=loss_of, max_grad_norm=1.0)
        memory = step.lower(bags(f=ids.tolist())).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ids.numel() * width * 4 * 3 / 4


@pytest.mark.lowered
def test_a_step_that_clips_its_tables_lowers_for_tpu():
    with tpurec.use_devices(tpurec.describe_tpu("v5p-16", lower_only=True)):
        ours = sharded_copy(Model())
        step = tpurec.compile(ours, sgd(ours.parameters()), max_grad_norm=1.0)
        text = step.lower(random_bags("fg", size=16)).as_text(debug_info=True)
    assert "clipping/shard_map" in text
    assert "buffer_python_cpu_callback" not in text


def test_run_accumulates_as_a_loop_does():
    stock, ours = pair()
    theirs, batches = sgd(stock.parameters()), [random_bags("fg") for _ in range(4)]
    results = list(tpurec.compile(ours, sgd(ours.parameters()), accumulate=2).run(batches))
    for first in (0, 2):
        losses = [stock(features) for features in batches[first : first + 2]]
        assert_close(results[first : first + 2], losses)
        theirs.zero_grad()
        (sum(losses) / 2).backward()
        theirs.step()
    assert_trained_alike(ours, stock)


@pytest.mark.parametrize("options", [{"accumulate": 0}, {"max_grad_norm": 1.0}], ids=str)
def test_options_that_could_do_nothing_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tpurec.compile(nn.Linear(1, 1), **options)
