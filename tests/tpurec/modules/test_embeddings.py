"""Converted `nn.Embedding` and `nn.EmbeddingBag`, eager and compiled, against torch's own."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchrec
from torch import nn
from torchrec.distributed.planner import ParameterConstraints
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    eager_step,
    fuse,
    plan_as,
    sharded_copy,
    table,
    twins,
    weight_of,
)

import tpurec
from tpurec.step.program import tied

pytestmark = pytest.mark.usefixtures("quick_xla")

compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def stepper(model, optimizer, compiled):
    if compiled:
        return tpurec.compile(model, optimizer)
    return functools.partial(eager_step, model, optimizer)


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.items = nn.Embedding(20, 4, padding_idx=0, sparse=sparse)
        self.again = nn.Sequential(self.items)
        self.users, self.idle = (nn.Embedding(9, 4, sparse=sparse) for _ in range(2))
        self.tags = nn.EmbeddingBag(11, 4, mode="mean", padding_idx=-1, sparse=sparse)
        self.words = nn.EmbeddingBag(13, 2, mode="sum", include_last_offset=True, sparse=sparse)
        nn.init.ones_(self.items.weight[0])

    def forward(self, history, users, tags, words, offsets, weights):
        x = self.items(history).sum(1) * self.users(users) + self.again(history[:, 0])
        x += self.tags(tags) + self.idle(users).detach()
        return (x[:, :2] * self.words(words, offsets, weights) - x[:, 2:]).square().mean()


def draw(size=5):
    offsets = F.pad(torch.randint(4, (size,)).cumsum(0), (1, 0))
    words = torch.randint(13, (int(offsets[-1]),))
    history, tags = torch.randint(6, (size, 3)), torch.randint(8, 11, (size, 2))
    return history, torch.randint(9, (size,)).int(), tags, words, offsets, torch.rand(len(words))


def follow(stock, theirs, step, steps=3):
    for _ in range(steps):
        batch = draw()
        assert_close(step(*batch), eager_step(stock, theirs, *batch), atol=1e-5)


@compiled
@pytest.mark.parametrize(
    ("sharding", "engine"),
    [
        ("row_wise", "tensorcore"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                *(("table_wise", "tensorcore"), ("column_wise", "tensorcore")),
                *(("data_parallel", "tensorcore"), ("row_wise", "host")),
            ]
        ),
    ],
)
def test_embeddings_train_as_torchs_do(sharding, engine, compiled):
    stock = Model()
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, sharding, compute_kernels=[engine]))
    theirs, optimizer = (torch.optim.Adam(m.parameters(), 0.1, eps=1e-3) for m in (stock, ours))
    follow(stock, theirs, stepper(ours, optimizer, compiled))
    assert_same_weights(ours, stock, atol=1e-5)
    assert isinstance(ours.items, nn.Embedding) and ours.again[0] is ours.items
    assert isinstance(ours.tags, nn.EmbeddingBag) and ours.idle.weight not in optimizer.state


@compiled
@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_embeddings_move_only_the_rows_that_were_looked_up(kind, compiled):
    stock = Model(sparse=True)
    ours = copy.deepcopy(stock) if compiled else sharded_copy(stock)
    theirs, optimizer = (kind(m.parameters(), 0.1, eps=1e-3) for m in (stock, ours))
    follow(stock, theirs, stepper(ours, optimizer, compiled))
    assert_same_weights(ours, stock, atol=1e-5)
    assert type(ours.users) is not nn.Embedding


def test_sparse_adam_is_refused_for_a_dense_parameter():
    model = nn.Linear(1, 1)
    with pytest.raises(NotImplementedError, match="SparseAdam trains only tables"):
        tpurec.compile(model, torch.optim.SparseAdam(model.parameters()))(torch.ones(1))


@compiled
def test_a_fused_optimizer_and_learned_weights_of_bags(compiled):
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags, self.scale = nn.EmbeddingBag(9, 4, mode="sum"), nn.Linear(1, 1)
            self.bags.padding_idx = 2

        def forward(self, ids, offsets, x):
            return self.bags(ids, offsets, self.scale(x[:, None])[:, 0]).square().sum()

    stock = Weighted()
    ours = sharded_copy(stock)
    fuse(torch.optim.Adagrad, stock.bags, ours.bags, lr=0.1, eps=1e-3)
    theirs, optimizer = (torch.optim.SGD(m.scale.parameters(), 0.01) for m in (stock, ours))
    step = stepper(ours, optimizer, compiled)
    for count in (6, 8, 7):
        batch = torch.randint(9, (count,)), torch.tensor([0, 2, 2, 5]), torch.rand(count)
        assert_close(step(*batch), eager_step(stock, theirs, *batch), atol=1e-5)
    assert_same_weights(ours, stock, atol=1e-5)
    assert list(tpurec.fused_optimizer(ours).state_dict()["state"]) == ["bags.weight"]


@pytest.mark.parametrize("embeddings", ["all", "none"])
@pytest.mark.slow
def test_bags_of_varying_length_compile_a_few_times(embeddings, log):
    stock = Model()
    ours = tpurec.shard(copy.deepcopy(stock)) if embeddings == "all" else copy.deepcopy(stock)
    theirs, optimizer = (torch.optim.SGD(m.parameters(), 0.01) for m in (stock, ours))
    follow(stock, theirs, tpurec.compile(ours, optimizer), steps=40)
    assert_same_weights(ours, stock, atol=1e-5)
    assert len(log) <= 4


def test_the_lookups_of_many_modules_are_one_call():
    def calls(count):
        model = tpurec.shard(nn.ModuleList(nn.Embedding(50, 8) for _ in range(count)))
        step = tpurec.compile(
            model,
            torch.optim.SGD(model.parameters()),
            loss_fn=lambda m, x: sum(own(ids).sum() for own, ids in zip(m, x.T, strict=True)),
        )
        return step.lower(torch.zeros(4, count, dtype=torch.int64)).as_text().count("custom_call")

    assert calls(6) == calls(1) > 0


USES = {
    "rows": lambda weight, _, ids: weight[-ids].square().sum() + weight.index_select(0, ids).sum(),
    "slices": lambda w, _, ids: (w[1:4] * w[3] * w[ids, :] * w.detach()[ids]).sum(),
    "embedding": lambda weight, _, ids: F.embedding(ids[None], weight, 1).square().sum(),
    "tied softmax": lambda weight, queries, ids: F.cross_entropy(queries @ weight.T, ids),
    "ids from weights": lambda weight, queries, _: weight[(queries @ weight.T).argmax(1)].sum(),
    "penalty": lambda weight, *_: weight.norm(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_compiled_step_takes_a_tables_weight(use):
    def loss_fn(model, features, *others):
        return model(features).values().square().sum() + use(weight_of(model), *others)

    stock, ours = twins()
    theirs, optimizer = (torch.optim.Adagrad(m.parameters(), 0.1, eps=1e-3) for m in (stock, ours))
    step = tpurec.compile(ours, optimizer, loss_fn=loss_fn, max_grad_norm=1e6)
    for _ in range(2):
        batch = bags(f=[[1], [2, 3]]), torch.randn(3, 4), torch.tensor([1, 1, 7])
        assert_close(step(*batch), eager_step(functools.partial(loss_fn, stock), theirs, *batch))
        assert_close(step.grad_norm, weight_of(stock).grad.norm())
    assert_same_weights(ours, stock, atol=1e-5)


def test_a_table_that_is_too_large_to_use_whole_or_is_changed_in_place_is_refused(monkeypatch):
    model = sharded_copy(nn.Embedding(8, 4), "table_wise").eval()
    with pytest.raises(NotImplementedError, match=r"in place.*clamp_"):
        tpurec.compile(model, loss_fn=lambda m: m.weight.data.clamp_(0, 1))()
    monkeypatch.setattr(tied, "MAX_EXCHANGED_ELEMENTS", 31)
    assert tpurec.compile(model, loss_fn=lambda m: torch.ones(len(m.weight)).sum())() == 8
    with pytest.raises(NotImplementedError, match=r"all of table 'weight'.*weight.sum.*row_wise"):
        tpurec.compile(model, loss_fn=lambda m: m.weight.sum())()


@compiled
def test_bad_ids_and_offsets_are_named(compiled):
    model = tpurec.shard(nn.ModuleDict({"tags": nn.EmbeddingBag(5, 2)})).eval()
    look_up = tpurec.compile(model.tags) if compiled else model.tags
    ids, offsets = torch.tensor([0, 4]), torch.tensor([0, 1])
    with pytest.raises(IndexError, match="id 5, but table 'tags' has rows 0 to 4"):
        look_up(ids + 1, offsets)
    with pytest.raises(ValueError, match=r"must rise from 0.*\[0, 3"):
        look_up(ids, 3 * offsets)
    with pytest.raises(TypeError, match="int32 or int64"):
        look_up(ids.to(torch.uint8), offsets)
    tpurec.shard(model, out_of_range="skip")
    assert not look_up(ids + 1, offsets)[1].any() and model.tags.skipped_ids == 1


def test_which_modules_are_converted_and_what_is_said_of_the_rest():
    def build():
        tables = {"ads": nn.Embedding(2**20, 4), "best": nn.EmbeddingBag(3, 4, mode="max")}
        return nn.ModuleDict(tables | {"tied": nn.Embedding(3, 4), "head": nn.Linear(4, 3)})

    with torch.device("meta"):
        model, mixed = build(), build()
    model.head.weight = model.tied.weight
    only = {"ads": ParameterConstraints(sharding_types=["table_wise"])}
    (placement,) = tpurec.plan(model, "v5e-4", only).tables
    assert (placement.table.path, placement.sharding) == ("ads", "table_wise")
    with pytest.raises(NotImplementedError, match=r"best cannot be sharded.*not by max"):
        tpurec.shard(model, embeddings=["ads", "best"])
    with pytest.raises(ValueError, match=r"'head', which is no nn.Embedding"):
        tpurec.shard(model, embeddings=["head"])
    assert type(model["ads"]) is nn.Embedding
    with pytest.warns(UserWarning, match="is not sharded") as seen:
        tpurec.shard(model)
    assert [str(one.message).split()[0] for one in seen] == ["best", "tied"]
    assert 0.8 < model["ads"](torch.arange(1000)).std() < 1.2

    mixed["tables"] = torchrec.EmbeddingBagCollection([table()])
    with pytest.warns(UserWarning, match="not sharded.*: ads. Pass embeddings="):
        tpurec.shard(mixed)
    tpurec.shard(mixed, tpurec.plan(mixed, embeddings=["ads"]))
    assert [one.table.path for one in mixed.tables.plan.tables] == ["tables.t", "ads"]


def test_a_converted_model_is_copied_saved_exported_and_unsharded(tmp_path):
    stock = Model()
    ours = tpurec.DistributedModelParallel(copy.deepcopy(stock))
    theirs, optimizer = (torch.optim.Adagrad(m.parameters(), 0.1, eps=1e-3) for m in (stock, ours))
    follow(stock, theirs, stepper(ours, optimizer, False), steps=1)
    tpurec.save(tmp_path / "saved", ours, optimizer)
    tpurec.save_pretrained(ours, tmp_path / "exported")
    exported = tpurec.from_pretrained(tmp_path / "exported", Model())
    plain, batch = tpurec.unshard(ours.module), draw()
    assert (
        type(plain.items) is nn.Embedding and vars(plain.items).keys() == vars(stock.items).keys()
    )
    for twin in (plain, exported, ours.copy(torch.device("cpu")), pickle.loads(pickle.dumps(ours))):
        assert_close(twin(*batch), stock(*batch), atol=1e-5)
    resumed = sharded_copy(Model(), "table_wise")
    optimizer = torch.optim.Adagrad(resumed.parameters())
    tpurec.load(tmp_path / "saved", resumed, optimizer)
    follow(stock, theirs, stepper(resumed, optimizer, False), steps=2)


@pytest.mark.parametrize("embeddings", ["all", "none"])
def test_long_bags_in_bfloat16_are_summed_in_float32(embeddings):
    model = nn.EmbeddingBag.from_pretrained(torch.ones(1, 2).bfloat16(), mode="sum")
    model = tpurec.shard(model) if embeddings == "all" else model
    step = tpurec.compile(model.eval())
    for count in (608, 400):
        assert step(torch.zeros(count).long(), torch.tensor([0])).tolist() == [[count] * 2]


def test_an_optimizer_that_must_know_the_rows_is_refused_ids_that_the_devices_draw():
    model = nn.Embedding(9, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    step = tpurec.compile(model, optimizer, loss_fn=lambda m: m(m.weight[:2].argmax(1)).sum())
    with pytest.raises(NotImplementedError, match=r"depend on weights.*argmax"):
        step()


def test_compile_converts_only_the_sparse_embeddings_that_it_trains_and_was_not_told_to_leave():
    model = nn.ModuleDict({name: nn.Embedding(3, 2, sparse=True) for name in "abc"})
    tpurec.shard(model, embeddings=["a"])
    model["d"], model["e"] = (nn.Embedding(3, 2, sparse=True) for _ in range(2))
    tpurec.compile(model, torch.optim.SGD([*model.parameters()][:-1]))
    assert [name for name, own in model.items() if type(own) is nn.Embedding] == ["b", "c", "e"]
    with pytest.raises(TypeError, match="unshard"):
        torch.jit.trace(model["d"], torch.arange(2))


def test_a_module_may_be_replaced_and_a_sharded_part_goes_by_its_new_paths():
    part = tpurec.shard(nn.ModuleDict({name: nn.Embedding(3, 2) for name in "ab"}))
    model = nn.ModuleDict({"part": part})
    assert [one.table.path for one in tpurec.plan(model).tables] == ["part.a", "part.b"]
    part["b"] = nn.Embedding.from_pretrained(weight := torch.randn(5, 2))
    assert_close(tpurec.shard(part)["b"](torch.arange(5)), weight)


def test_a_copy_of_a_module_within_its_model_is_a_table_of_its_own():
    model = tpurec.shard(nn.ModuleDict({"online": nn.Embedding(5, 2)}))
    model["target"], ids = copy.deepcopy(model.online).requires_grad_(False), torch.arange(5)
    optimizer = torch.optim.SGD(model.online.parameters(), 1.0)
    step = tpurec.compile(model, optimizer, loss_fn=lambda m, x: (m.online(x) - m.target(x)).sum())
    assert_close([float(step(ids)) for _ in range(2)], [0.0, -10.0])


@pytest.mark.lowered
def test_a_step_with_embeddings_lowers_for_sparsecore():
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        model = Model()
        tpurec.shard(model, plan_as(model, "row_wise", compute_kernels=["sparsecore"]))
    text = tpurec.compile(model, torch.optim.Adagrad(model.parameters())).lower(*draw(8)).as_text()
    assert "SparseDenseMatmul" in text


def test_unsigned_ids_beyond_int64_and_repeated_sequences_are_refused():
    tables = tpurec.EmbeddingCollection(
        [table(config=torchrec.EmbeddingConfig)], out_of_range="wrap"
    )
    ids, lengths = torch.tensor([9, 2**64 - 1], dtype=torch.uint64), torch.tensor([1, 1])
    first = tables(torchrec.KeyedJaggedTensor(["f"], ids[:1], lengths=lengths[:1]))["f"].values()
    assert_close(first, tables.embeddings["t"].weight[torch.tensor([1])])
    with pytest.raises(ValueError, match=f"uint64 id {2**64 - 1}"):
        tables(torchrec.KeyedJaggedTensor(["f"], ids, lengths=lengths))
    options = {
        "stride_per_key_per_rank": [[2]],
        "inverse_indices": (["f"], torch.tensor([[0, 0, 1]])),
    }
    with pytest.raises(NotImplementedError, match="'f' has inverse_indices"):
        tables(torchrec.KeyedJaggedTensor(["f"], lengths, lengths=lengths, **options))


@pytest.mark.lowered
def test_a_small_table_is_drawn_as_in_torch_without_being_allocated():
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        table = tpurec.shard(nn.Embedding(10, 4, device="meta"))
    torch.manual_seed(1)
    nn.init.normal_(table.weight, std=0.1)
    torch.manual_seed(1)
    assert torch.equal(table.weight.detach().clone(), torch.empty(10, 4).normal_(std=0.1))
