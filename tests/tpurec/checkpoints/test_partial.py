"""`strict=False` keeps what matches, names the rest, and leaves the rest as it was."""

import copy
import functools

import dynamic_ids
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from checkpointed import Ranker, assert_equal_weights, batches
from torch import nn
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from twins import assert_same_weights, bags, eager_step, fuse, plan_as, sharded_copy, table

import tpurec
from tpurec.checkpoints.arrays import ChunkedArray

pytestmark = pytest.mark.usefixtures("quick_xla")

T = "tables.embedding_bags.t.weight"
ADAGRAD = functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.25)


def ranker(rows):
    return Ranker([table("t", rows), table("u", 11, features="g")])


def values_of(model):
    return {key: value[...].clone() for key, value in model.state_dict().items()}


def trained(make, model):
    optimizer = make(model.parameters())
    for batch in batches(3):
        eager_step(model, optimizer, batch)
    return model, optimizer


def grown_by_hand(old, old_optimizer, new, make):
    """The oracle: unsharded TorchRec, with the first rows and their state copied in."""
    optimizer = make(new.parameters())
    for before, after in zip(old.parameters(), new.parameters(), strict=True):
        after.data[: len(before)] = before.data
        for key, value in old_optimizer.state[before].items():
            fresh = torch.zeros_like(after) if value.dim() else value.clone()
            state = optimizer.state[after].setdefault(key, fresh)
            if value.dim():
                state[: len(value)] = value
            else:
                state.copy_(value)
    return optimizer


def save_as(kind, path, model, optimizer):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if kind == "tpurec":
        tpurec.save(path, model, optimizer)
    elif kind == "torch":
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*Torch will step the tables")
@pytest.mark.parametrize(
    ("kind", "sharding", "make", "is_large"),
    [
        ("tpurec", "row_wise", ADAGRAD, True),
        ("tpurec", "column_wise", torch.optim.Adam, False),
        ("tpurec", "table_wise", torch.optim.Adadelta, False),
        ("tpurec", None, ADAGRAD, False),
        ("torch", "data_parallel", torch.optim.Adam, True),
        ("dcp", "table_wise", ADAGRAD, True),
    ],
)
def test_a_grown_table_goes_on_with_its_rows_and_their_state(
    kind, sharding, make, is_large, request, tmp_path
):
    if is_large:
        request.getfixturevalue("large_tables")
    old, old_optimizer = trained(make, ranker(37))
    save_as(kind, tmp_path / "c", old, old_optimizer)
    stock = ranker(90)
    ours = sharded_copy(stock, sharding) if sharding else copy.deepcopy(stock)
    optimizer = make(ours.parameters())
    with pytest.raises(ValueError, match="Shapes differ"):
        tpurec.load(tmp_path / "c", ours, optimizer)
    tpurec.load(tmp_path / "c", ours, optimizer, strict=False)
    theirs = grown_by_hand(old, old_optimizer, stock, make)
    assert_equal_weights(ours, stock)
    batch = bags(f=[[1, 36, 37], [89, 5]], g=[[2], [10]])
    eager_step(ours, optimizer, batch), eager_step(stock, theirs, batch)
    assert_same_weights(ours, stock)


def test_new_rows_of_a_meta_table_are_drawn_and_no_table_is_read_whole(
    large_tables, monkeypatch, tmp_path
):
    def build(**rows):
        configs = [table(name, count, 4, [name]) for name, count in rows.items()]
        torch.manual_seed(seeds.pop())
        tables = tpurec.shard(torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")))
        fuse(torchrec.optim.RowWiseAdagrad, tables, initial_accumulator_value=0.5)
        return tables

    seeds = [1, 1, 0]
    old, new, fresh = build(t=100, gone=200), build(t=150), build(t=150)
    old(bags(t=[[3]], gone=[[4]])).values().sum().backward()
    tpurec.save(tmp_path, old)
    sizes, read = [], ChunkedArray.__getitem__
    monkeypatch.setattr(
        ChunkedArray, "__getitem__", lambda *args: (x := read(*args), sizes.append(x.numel()))[0]
    )
    with pytest.warns(UserWarning, match=r"has no embedding_bags\.gone\.weight\.$"):
        tpurec.load(tmp_path, new, strict=False)
    assert max(sizes) <= 64
    before, after, drawn = (values_of(x)["embedding_bags.t.weight"] for x in (old, new, fresh))
    assert after.equal(torch.cat([before, drawn[100:]]))
    (state,) = tpurec.fused_optimizer(new).state_dict()["state"].values()
    assert state["sum"][:, 0].tolist() == [0.5] * 3 + [1.5] + [0.5] * 146


@pytest.mark.parametrize("is_converted", [True, False])
def test_an_nn_embedding_grows_converted_or_with_a_tied_head(is_converted, tmp_path):
    def build(rows):
        model = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, rows))
        if is_converted:
            return tpurec.shard(model)
        model[1].weight = model[0].weight
        return model

    old, new = build(5), build(9)
    tpurec.save(tmp_path, old)
    saved, fresh = values_of(old), values_of(new)
    with pytest.warns(UserWarning, match=r"1\.bias \(saved \(5,\), here \(9,\)\)\.$"):
        tpurec.load(tmp_path, new, strict=False)
    grown = torch.cat([saved["0.weight"], fresh["0.weight"][5:]])
    tied = {} if is_converted else {"1.weight": grown}
    torch.testing.assert_close(values_of(new), fresh | tied | {"0.weight": grown})


def test_what_does_not_match_is_named_and_keeps_its_values(tmp_path):
    def build(*shapes):
        configs = [table(name, rows, width, name) for name, rows, width in shapes]
        tables = tpurec.EmbeddingBagCollection(configs)
        model = nn.ModuleDict({"tables": tables, "a": nn.Linear(len(shapes), 2)})
        return model

    old = build(("t", 8, 4), ("s", 9, 4), ("w", 8, 4), ("x", 8, 4))
    new = build(("t", 8, 4), ("s", 5, 4), ("w", 9, 8), *((f"n{i}", 8, 4) for i in range(7)))
    fuse(torch.optim.Adagrad, old.tables), fuse(torch.optim.Adam, new.tables)
    tpurec.save(tmp_path, old)
    fresh = values_of(new)
    with pytest.warns(UserWarning, match="only what matches") as caught:
        tpurec.load(tmp_path, new, torch.optim.Adam(new.a.parameters()), strict=False)
    (message,) = (str(one.message).replace("tables.embedding_bags.", "") for one in caught)
    for part in (
        "fewer rows than were saved: s.weight (saved (9, 4), here (5, 4)).",
        "another width: w.weight (saved (8, 4), here (9, 8)).",
        "The model has no x.weight.",
        "Shapes differ: a.weight (saved (2, 4), here (2, 10)).",
        f"It lacks {', '.join(f'n{i}.weight' for i in range(7))}.",
        "t.weight (saved by torch.Adagrad, here torch.Adam), a.bias (none that fits was saved).",
    ):
        assert part in message
    loaded = {key: values_of(old)[key] for key in (T, "a.bias")}
    torch.testing.assert_close(values_of(new), fresh | loaded, rtol=0, atol=0)


def test_numbered_state_is_not_given_to_another_parameter(tmp_path):
    old, new = (nn.ModuleDict({n: nn.Linear(2, 2) for n in names}) for names in ("ab", "bc"))
    optimizer = torch.optim.Adagrad(old.parameters(), initial_accumulator_value=3)
    save_as("torch", tmp_path / "c", old, optimizer)
    optimizer = torch.optim.Adagrad(new.parameters())
    with pytest.warns(UserWarning, match="state for parameter 0, .* was not loaded"):
        tpurec.load(tmp_path / "c", new, optimizer, strict=False)
    assert new.b.weight.equal(old.b.weight) and not optimizer.state[new.b.weight]["sum"].any()


@pytest.mark.parametrize("changed", [["new", "a"], ["new"], []])
def test_numbered_state_is_not_given_to_another_optimizer(changed, tmp_path):
    def build(*groups):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for names in groups for name in names})
        held = ([p for name in names for p in model[name].parameters()] for names in groups)
        return model, [torch.optim.Adagrad(own) for own in held if own]

    old, optimizers = build("a", "b")
    for number, name in enumerate("ab"):
        optimizers[number].state[old[name].weight]["sum"].fill_(1 + number)
    torch.save([old.state_dict(), *(own.state_dict() for own in optimizers)], tmp_path / "c")
    new, optimizers = build(changed, "b")
    with pytest.warns(UserWarning, match="state for parameter 0, .* was not loaded"):
        tpurec.load(tmp_path / "c", new, optimizers, strict=False)
    assert optimizers[-1].state[new.b.weight]["sum"].eq(2 if changed else 0).all()


@pytest.mark.parametrize(("kind", "strict"), [("torch", True), ("torch", False), ("tpurec", False)])
def test_an_entry_that_a_hook_resizes_gets_no_state_of_the_old_shape(kind, strict, tmp_path):
    old, new = nn.Linear(2, 2, bias=False), nn.Linear(2, 4, bias=False)
    save_as(kind, tmp_path / "c", old, ADAGRAD(old.parameters()))
    new.register_load_state_dict_pre_hook(
        lambda _, state, *args: state.update(weight=state["weight"].repeat(2, 1))
    )
    optimizer = ADAGRAD(new.parameters())
    with pytest.warns(UserWarning, match="state .*for weight"):
        tpurec.load(tmp_path / "c", new, optimizer, strict=strict)
    assert new.weight[2:].equal(old.weight) and optimizer.state[new.weight]["sum"].shape == (4, 2)


def test_new_rows_start_from_the_saved_settings(tmp_path):
    old, new = nn.Embedding(2, 1), nn.Embedding(3, 1)
    tpurec.save(tmp_path, old, ADAGRAD(old.parameters()))
    optimizer = torch.optim.Adagrad(new.parameters())
    tpurec.load(tmp_path, new, optimizer, strict=False)
    assert optimizer.state[new.weight]["sum"].ravel().tolist() == [0.25] * 3


def test_hooks_see_entries_first_and_meta_parameters_need_values(tmp_path):
    old = nn.ModuleDict({"before": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    tpurec.save(tmp_path, old, ADAGRAD(old.parameters()))
    new = nn.ModuleDict({"after": nn.Linear(2, 2, bias=False), "head": nn.Linear(3, 1)})
    new.register_load_state_dict_pre_hook(
        lambda _, state, *args: (
            state.update({"after.weight": state.pop("before.weight", None)})
            if "before.weight" in state
            else None
        )
    )
    named = r"differ: head\.weight.* has no before\.bias\. .* for after\.weight \([^,]*\)\.$"
    with pytest.warns(UserWarning, match=named):
        tpurec.load(tmp_path, new, ADAGRAD(new.parameters()), strict=False)
    assert new.after.weight.equal(old.before.weight) and new.head.bias.equal(old.head.bias)
    blank = nn.ModuleDict({"head": nn.Linear(3, 1, device="meta")})
    with pytest.raises(ValueError, match=r"nothing for head\.weight on the meta device"):
        tpurec.load(tmp_path, blank, strict=False)
    assert blank.head.bias.is_meta


def managed(rows=12, width=4, policy=mc_modules.DistanceLFU_EvictionPolicy):
    """Only the first table varies."""
    tables = [table("t", rows, width, "ab"), table("u", 12, 4, "c")]
    mappings = dynamic_ids.collisions(tables, policy)
    mappings._managed_collision_modules["u"] = dynamic_ids.collisions(
        tables
    )._managed_collision_modules["u"]
    bags = torchrec.EmbeddingBagCollection(tables)
    return ManagedCollisionEmbeddingBagCollection(bags, mappings, True)


def saved_managed(path, steps):
    old, stream = tpurec.shard(managed()), dynamic_ids.stream(8)
    for batch in stream[:steps]:
        old(batch)
    tpurec.save(path, old)
    return old, stream


@pytest.mark.parametrize("kind", ["small", "large", "unsharded"])
def test_a_grown_mapping_gives_every_id_what_it_had_and_new_ids_the_free_rows(
    kind, both_mappings, request, tmp_path
):
    if kind == "large":
        request.getfixturevalue("large_tables")
    old, stream = saved_managed(tmp_path, 6)
    new = managed(rows=40)
    new = new if kind == "unsharded" else tpurec.shard(new, plan_as(new, "row_wise"))
    tpurec.load(tmp_path, new, strict=False)
    for batch in stream:
        torch.testing.assert_close(new.eval()(batch)[0].values(), old.eval()(batch)[0].values())
    assert new._managed_collision_collection.open_slots()["t"] == 28
    for third in torch.arange(28).chunk(3):
        new.train()(bags(a=[third.tolist()], b=[[]], c=[[]]))
    rows = new.eval()(bags(a=[list(range(28))], b=[[]], c=[[]]))[1].values()
    assert sorted(rows.tolist()) == list(range(11, 39))


@pytest.mark.parametrize(
    "options", [{"rows": 9}, {"width": 8}, {"rows": 20, "policy": mc_modules.LFU_EvictionPolicy}]
)
def test_a_table_and_its_mapping_are_left_out_together(options, tmp_path):
    old, _ = saved_managed(tmp_path, 7)
    new = tpurec.shard(managed(**options))
    fresh = values_of(new)
    with pytest.warns(UserWarning, match=r"not both fit for \S+\.t\.weight\.$"):
        tpurec.load(tmp_path, new, strict=False)
    loaded = {key: value for key, value in values_of(old).items() if ".u." in key}
    torch.testing.assert_close(values_of(new), fresh | loaded, rtol=0, atol=0)
    hidden = new._managed_collision_collection.checkpoint_state()
    assert "u.history" in hidden and "t.history" not in hidden


@pytest.mark.parametrize("order", [list, reversed])
def test_a_managed_table_with_a_second_name_follows_its_mapping(order, tmp_path):
    def build(**options):
        wrapper = tpurec.shard(managed(**options))
        fuse(torch.optim.Adagrad, wrapper)
        return nn.ModuleDict(order([("bags", wrapper._embedding_module), ("sparse", wrapper)]))

    def table_and_sums(model):
        weight = model.bags.embedding_bags["t"].weight
        state = tpurec.fused_optimizer(model.bags).state_dict()["state"]
        return torch.cat([weight.detach()[:], state["embedding_bags.t.weight"]["sum"][:]], dim=1)

    old, grown, other = build(), build(rows=20), build(policy=mc_modules.LFU_EvictionPolicy)
    old.sparse(dynamic_ids.stream(1)[0])[0].values().sum().backward()
    tpurec.save(tmp_path, old)
    tpurec.load(tmp_path, grown, strict=False)
    assert table_and_sums(grown)[-1].equal(table_and_sums(old)[-1])
    fresh = table_and_sums(other)
    with pytest.warns(UserWarning, match="not both fit"):
        tpurec.load(tmp_path, other, strict=False)
    assert table_and_sums(other).equal(fresh)
