"""Plans that count the tower. XLA's own figures and eager PyTorch are the oracles."""

import copy
import runpy
from dataclasses import replace
from pathlib import Path

import jax
import pytest
import torch
import torchrec
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchrec.datasets.utils import Batch
from torchrec.distributed.planner import ParameterConstraints
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain

import tpurec
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.step.planning.examples import Example
from tpurec.step.program.cost import gradient_of

DLRM_V4 = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "dlrm_v4.py"))


def features(keys, lengths):
    lengths = torch.as_tensor(lengths)
    return torchrec.KeyedJaggedTensor(keys, torch.randint(100, (lengths.sum(),)), lengths=lengths)


def dlrm(samples, kind=DLRM, rows=100, device="cpu"):
    keys = [f"f{n}" for n in range(6)]
    configs = [torchrec.EmbeddingBagConfig(rows, 16, key, feature_names=[key]) for key in keys]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
    layers = [64, 16], [128, 64, 1], *((2, 32) if kind is DLRM_DCN else ())
    model = DLRMTrain(kind(tables, 13, *layers, dense_device=torch.device(device)))
    ids = features(keys, torch.arange(1, 7).repeat_interleave(samples))
    return model, Batch(torch.randn(samples, 13), ids, torch.randint(2, (samples,)))


def hstu(samples):
    tables = {"item": (100, 640), "user": (100, 1)}
    return DLRM_V4["Ranker"](tables, 128), DLRM_V4["draw"](tables, samples)


def tower_of(model, batch, topology="v5e-1", **options):
    return tpurec.plan(model, topology, example_batch=batch, **options).whole_step.tower


@pytest.mark.parametrize(
    ("case", "size"),
    [(dlrm, 2048), (lambda samples: dlrm(samples, DLRM_DCN), 2048), (hstu, 16)],
    ids=["DLRM", "DCNv2", "HSTU"],
)
@pytest.mark.filterwarnings("error:.*without that guess")
def test_activations_counted_on_a_small_example_are_near_xla_s(case, size):
    model, batch = case(size)
    example = Example(model, batch)
    function, *operands = gradient_of(example.tower, example.host, "cpu")
    compiled = jax.jit(function).lower(*operands).compile()
    tower = tower_of(model, case(4)[1], topology_of(make_mesh(jax.devices()[:1])), batch_size=size)
    expected = compiled.memory_analysis().temp_size_in_bytes
    assert tower.memory.activations == pytest.approx(expected, rel=0.2)


def test_weights_state_and_arithmetic_are_those_of_eager_pytorch():
    model, batch = dlrm(256, DLRM_DCN)
    tower = tower_of(
        model, dlrm(3)[1], "v5e-4", batch_size=1024, dense_optimizer=torch.optim.Adagrad
    )
    with FlopCounterMode(display=False) as counter:
        model(batch)[0].backward()
    dense = sum(x.nbytes for name, x in model.named_parameters() if "embedding_bags" not in name)
    assert tower.flops == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert (tower.memory.weights, tower.memory.gradients) == (dense, dense)
    assert tower.memory.optimizer_state == dense
    assert tower.all_reduce_ms > 0 == tower_of(model, batch).all_reduce_ms


def test_in_batch_negatives_grow_with_the_square_of_the_batch():
    def loss_fn(model, users, items):
        return (model["users"](users) @ model["ads"](items).T).logsumexp(1).mean()

    def count(samples):
        batch = tuple(torch.randint(100, (2, samples)))
        return tower_of(model, batch, "v5e-4", loss_fn=loss_fn, batch_size=4096)

    model = nn.ModuleDict({name: nn.Embedding(100, 8) for name in ("users", "ads")})
    assert count(16).flops == pytest.approx(3 * 2 * 1024 * 4096 * 8)
    assert count(16).memory.activations == pytest.approx(count(4096).memory.activations, rel=0.05)
    assert count(16).memory.activations >= 4 * 1024 * 4096


class Sequence(nn.Module):
    """A recurrent layer and a tied output layer, whose loss is linear."""

    def __init__(self):
        super().__init__()
        self.ads, self.gru = nn.Embedding(500, 32), nn.GRU(32, 32, batch_first=True)

    def forward(self, ids):
        return (self.gru(self.ads(ids))[0][:, -1] @ self.ads.weight.T).sum()


def test_the_size_of_the_example_makes_little_difference():
    small, large = (
        tower_of(Sequence(), torch.randint(500, (size, 20)), "v5e-4", batch_size=1024)
        for size in (4, 1024)
    )
    assert small.flops == pytest.approx(large.flops, rel=0.05)
    assert small.memory.activations == pytest.approx(large.memory.activations, rel=0.1)


def test_jagged_attention_counts_the_blocks_that_its_lengths_reach():
    def loss_fn(items, ids):
        history = items(ids)["ad"]
        x = history.to_padded_dense(2048)
        attended = torch.nn.functional.silu(x @ x.mT) @ x
        size = history.values().shape[0]
        return torch.ops.fbgemm.dense_to_jagged(attended, [history.offsets()], size)[0].sum()

    items = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(100, 8, "ad")])
    short, long = (
        tpurec.plan(items, "v5e-4", example_batch=features(["ad"], [n] * 4), loss_fn=loss_fn)
        for n in (500, 2000)
    )
    assert long.whole_step.tower.flops == pytest.approx(16 * short.whole_step.tower.flops)
    assert long.tables[0].table.pooling_factors == (2000,)
    assert long.whole_step.tower.gather_ms > 0


def test_the_example_gives_the_pooling_factors_unless_a_constraint_does():
    model, batch = dlrm(5, rows=10**9, device="meta")
    constraints = {
        "f0": ParameterConstraints(pooling_factors=[9]),
        "f1": ParameterConstraints(sharding_types=["row_wise"]),
    }
    plan = tpurec.plan(model, "v5p-16", constraints, example_batch=batch)
    assert [own.table.pooling_factors[0] for own in plan.tables] == [9, 2, 3, 4, 5, 6]
    assert plan.batch_size == 5 and "cannot share this batch evenly" in str(plan)
    assert all(x.is_meta and type(x) is nn.Parameter for x in model.parameters())


def test_bags_with_offsets_and_keywords_are_counted_and_nothing_changes(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.norm = nn.EmbeddingBag(100, 8), nn.BatchNorm1d(8)

        def forward(self, ids, offsets):
            return torch.dropout(self.norm(self.bag(ids, offsets)), 0.5, True)

    model, batch = Model().eval(), {"offsets": torch.arange(0, 12, 3), "ids": torch.arange(12)}
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = tpurec.plan(model, "v6e-4", example_batch=batch, batch_size=64)
    assert (plan.tables[0].table.pooling_factors, plan.tables[0].table.num_poolings) == ((3,), 1)
    assert type(model.bag) is nn.EmbeddingBag and not model.training
    torch.testing.assert_close((before, random_state), (model.state_dict(), torch.get_rng_state()))
    plan.save(tmp_path / "plan.json")
    assert tpurec.Plan.load(tmp_path / "plan.json") == plan


def test_a_plan_whose_tables_fit_is_refused_for_its_activations():
    model, batch = hstu(4)
    tpurec.plan(model, "v5e-1", batch_size=4096)
    with pytest.raises(ValueError, match=r"tower takes .* GiB are activations"):
        tpurec.plan(model, "v5e-1", batch_size=4096, example_batch=batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_batch": torch.ones(2, device="meta")}, "needs tensors with values"),
        ({"example_batch": torch.ones(2), "dense_optimizer": "adamant"}, "choose from"),
        ({"dense_optimizer": "adam"}, "give example_batch too"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tpurec.plan(nn.Embedding(9, 4), "v5e-1", **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_compiled_step_reserves_what_the_planner_does(device):
    model, batch = dlrm(64, device=device)
    planned = tpurec.plan(model, example_batch=batch, dense_optimizer="adagrad")
    tables = tpurec.shard(model).model.sparse_arch.embedding_bag_collection
    model.to_empty(device="cpu") if device == "meta" else None
    tpurec.compile(model, torch.optim.Adagrad(model.parameters())).lower(batch)
    assert tables.plan.memory.reserved == pytest.approx(planned.memory.reserved, rel=0.01)
    assert planned.memory.reserved > 0


def test_a_step_warns_of_a_given_plan_that_leaves_its_tower_no_room():
    model, batch = dlrm(4096)
    plan = tpurec.plan(model)
    tight = replace(plan, topology=replace(plan.topology, hbm_bytes=plan.hbm_bytes))
    step = tpurec.compile(tpurec.shard(model, tight), torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="tower is estimated to take .* the plan leaves"):
        step.lower(batch)


def _scores(kind, model, users, ads):
    queries, table = model["users"](users), model["ads"]
    if kind == "shared negatives":
        return queries @ table(torch.randint(100, (256,))).T
    if kind == "every row":
        return queries @ table(torch.arange(100)).T
    if kind == "in-batch":
        return queries @ table(ads).T
    return (queries[:, None] * table(ads)[None]).sum(-1)


@pytest.mark.parametrize("kind", ["shared negatives", "every row", "in-batch", "broadcast"])
def test_a_retrieval_model_is_counted_alike_from_four_samples_and_from_its_batch(kind):
    def loss_fn(model, users, ads):
        return nn.functional.cross_entropy(_scores(kind, model, users, ads), users * 0)

    def planned(samples):
        batch = list(torch.randint(100, (2, samples)))  # as a DataLoader gives it
        return tpurec.plan(model, "v5e-4", example_batch=batch, loss_fn=loss_fn, batch_size=512)

    model = nn.ModuleDict({name: nn.Embedding(100, 8) for name in ("users", "ads")})
    small, large = map(planned, (4, 512))
    ours, expected = small.whole_step.tower, large.whole_step.tower
    assert ours.flops == pytest.approx(expected.flops)
    assert ours.memory.activations == pytest.approx(expected.memory.activations, rel=0.05)
    assert [own.table for own in small.tables] == [own.table for own in large.tables]


def test_a_guess_at_what_grows_is_announced():
    model, ids = nn.Sequential(nn.Embedding(100, 8)), torch.randint(100, (4,))
    options = {"batch_size": 512, "loss_fn": lambda model, ids: model(ids).view(4, 8).sum()}
    with pytest.warns(UserWarning, match="rules of thumb"):
        tower_of(model, ids, **options)
    options["loss_fn"] = lambda model, ids, others: (model(ids) @ model(others).T).sum()
    with pytest.warns(UserWarning, match=r"shapes \[\(33,\)\] are taken not to grow"):
        tower_of(model, (ids, torch.randint(100, (33,))), **options)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_planning_leaves_our_own_collection_as_it_is(device):
    config = torchrec.EmbeddingBagConfig(
        10**9 if device == "meta" else 100, 64, "f", feature_names=["f"]
    )
    tables = tpurec.EmbeddingBagCollection([config], device=device).eval()
    batch, random = features(["f"], [1, 2, 3, 2]), torch.get_rng_state()
    made = tpurec.plan(
        tables, "v5p-32", example_batch=batch, loss_fn=lambda own, x: own(x).values().sum()
    )
    assert made.tables[0].table.pooling_factors == (2.0,)
    assert next(tables.parameters()).device.type == device
    assert not tables.training
    assert torch.equal(random, torch.get_rng_state())


def test_a_first_output_without_a_gradient_is_refused():
    model = nn.Sequential(nn.Embedding(100, 8))
    with pytest.raises(ValueError, match="first output has no gradient"):
        tower_of(model, torch.arange(4), loss_fn=lambda own, x: (own(x).argmax(1), own(x).sum()))
