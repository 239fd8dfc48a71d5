import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchrec
from dynamic_ids import (
    ROWS,
    Model,
    assert_same_results,
    assert_same_state,
    collisions,
    configs,
    managed,
    mappings_of,
    reset_as_sharded_torchrec,
    stream,
    weights_of,
)
from safetensors.torch import load_file
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from twins import bags, eager_step, fuse, plan_as, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla", "both_mappings")

LFU, LRU = mc_modules.LFU_EvictionPolicy, mc_modules.LRU_EvictionPolicy
FILTERED_LRU = functools.partial(LRU, 2.0, mc_modules.average_threshold_filter)


def fused_step(model, batch):
    result = model(batch)
    result[0].backward()
    return result


@pytest.mark.parametrize(
    ("on_eviction", "options"),
    [
        ("keep", {}),
        ("reset", {"policy": LFU, "input_hash_func": torch.remainder, "input_hash_size": 1009}),
        ("reset", {"policy": FILTERED_LRU, "weighted": True}),
        ("reset", {"pooled": False}),
    ],
    ids=["untouched torchrec", "lfu, hashed", "lru, filtered, weighted", "sequences"],
)
def test_a_stream_of_ten_times_more_ids_than_rows_gives_torchrecs_results(options, on_eviction):
    stock = Model(**options)
    ours = sharded_copy(stock, on_eviction=on_eviction)
    fuse(RowWiseAdagrad, stock, ours, lr=0.1)
    evicted = reset_as_sharded_torchrec(stock) if on_eviction == "reset" else None
    batches = stream(30, weighted="weighted" in options)
    for batch in batches:
        assert_same_results(fused_step(ours, batch), fused_step(stock, batch))
    assert_same_state(ours, stock)
    assert len(torch.cat([batch["c"].values() for batch in batches]).unique()) >= 10 * ROWS
    assert evicted is None or len(evicted) > 2 * ROWS


@pytest.mark.filterwarnings("ignore:.*Torch will step the tables")
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.Adam, lr=0.1),
        functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.3),
        torch.optim.Adadelta,
    ],
    ids=["adam", "adagrad", "stepped by torch"],
)
def test_an_ordinary_optimizers_state_is_reset_even_if_just_loaded(make):
    stock = Model()
    ours = sharded_copy(stock)
    theirs, optimizer = make(stock.parameters()), make(ours.parameters())
    reset_as_sharded_torchrec(stock, theirs)
    for number, batch in enumerate(stream(9)):
        if number == 5:  # both tables evict before the new optimizer's first step
            optimizer = make(ours.parameters())
            optimizer.load_state_dict(copy.deepcopy(theirs.state_dict()))
        assert_same_results(eager_step(ours, optimizer, batch), eager_step(stock, theirs, batch))
    assert_same_state(ours, stock)


def test_new_rows_follow_the_init_range_and_the_seed_but_not_the_plan(compilations):
    lottery = functools.partial(mc_modules.probabilistic_threshold_filter, per_id_probability=0.5)
    stock = Model(init_fn=None, policy=functools.partial(LRU, 1.0, lottery))
    for weight in stock.parameters():
        weight.data.fill_(9)
    models = [sharded_copy(stock, sharding) for sharding in ("row_wise", "column_wise")]
    torch.manual_seed(1)
    models.append(sharded_copy(stock))
    batches, generator = stream(18), torch.get_rng_state()
    for number, batch in enumerate(batches):
        for model in models:
            mappings_of(model)(batch)
        if number == 2:
            compilations.clear()
    assert not compilations
    assert torch.get_rng_state().equal(generator)
    assert_same_state(models[0], models[1])
    first, _, other = (weights_of(model)["t"].detach().clone()[:-1] for model in models)
    assert first.abs().max() <= ROWS**-0.5
    assert len(first.unique()) == first.numel()
    assert not torch.isin(first, other).any()


@pytest.mark.parametrize("way", ["wrapped", "meta", "to_empty"])
def test_other_ways_to_build_it(way):
    stock = Model()
    reset_as_sharded_torchrec(stock)
    fuse(torch.optim.SGD, stock, lr=0.1)
    batches = stream(12)
    ours = Model(library=tpurec if way == "wrapped" else torchrec, device="meta")
    if way == "meta":
        plan = plan_as(ours, "row_wise")
        assert all(buffer.is_meta for buffer in ours.buffers())
        tpurec.shard(ours, plan)
    elif way == "to_empty":
        for _ in range(6):  # to the end of both tables' intervals
            fused_step(stock, batches.pop(0))
        tpurec.shard(ours.to_empty(device="cpu")).load_state_dict(stock.state_dict())
    fuse(torch.optim.SGD, ours, lr=0.1)
    for batch in batches:
        assert_same_results(fused_step(ours, batch), fused_step(stock, batch))
    assert_same_state(ours, stock)


def test_copies_go_on_alone_from_mid_interval():
    stock = Model()
    ours, batches = sharded_copy(stock), stream(9)
    for batch in batches[:5]:
        ours(batch), stock(batch)
    plain, twin = tpurec.unshard(ours), copy.deepcopy(ours)
    assert list(map(type, plain.modules())) == list(map(type, stock.modules()))
    assert vars(mappings_of(plain)).keys() == vars(mappings_of(stock)).keys()
    for batch in batches[5:]:
        expected = stock(batch)
        for model in (ours, plain, twin):
            assert_same_results(model(batch), expected)


def test_an_export_loads_strictly_into_torchrec(tmp_path):
    ours, stock, batches = tpurec.shard(Model()), Model(), stream(6)
    for batch in batches:
        ours(batch)
    tpurec.save_pretrained(ours, tmp_path)
    stock.load_state_dict(load_file(tmp_path / "model.safetensors"))
    expected = ours.eval()(batches[-1])
    assert_same_results(stock.eval()(batches[-1]), expected)
    assert len(expected[2].unique()) > ROWS // 2


def test_features_may_come_in_any_order_and_with_sizes_of_their_own():
    stock = Model()
    ours = sharded_copy(stock)
    inverse = (["a", "b", "c"], torch.tensor([[0, 1, 0], [0, 0, 0], [2, 1, 0]]))
    for number in range(4):
        batch = torchrec.KeyedJaggedTensor(
            ["a", "b", "c"],
            torch.arange(7) % 5 + number + 2**40,
            lengths=torch.tensor([1, 2, 1, 0, 2, 1]),
            stride_per_key_per_rank=[[2], [1], [3]],
            inverse_indices=inverse,
        )
        shuffled = batch.permute([2, 0, 1]) if number % 2 else batch
        shuffled._inverse_indices = inverse
        assert_same_results(ours(shuffled), stock(batch))


def test_evaluation_and_refused_batches_change_nothing():
    stock = Model(weighted=True)
    ours = sharded_copy(stock)
    for batch in stream(7, weighted=True):
        with pytest.raises(ValueError, match="needs a weight"):
            ours(stream(1)[0])
        with pytest.raises(KeyError, match="lacks feature 'c'"):
            ours(batch.permute([0, 1]))
        with torch.inference_mode():
            assert_same_results(ours.eval()(batch), stock.eval()(batch))
        assert_same_results(ours.train()(batch), stock.train()(batch))
    assert_same_state(ours, stock)


def test_an_init_fn_that_fits_only_the_whole_table_is_named():
    model = tpurec.shard(Model(init_fn=lambda weight: weight.data.copy_(torch.ones(ROWS, 4))))
    first, second = stream(2)
    model(first)
    before = tpurec.unshard(model)
    with pytest.raises(ValueError, match="init_fn of table 'u'"):
        model(second)
    assert_same_state(model, before)


def test_a_history_that_overflows_is_announced():
    stock = Model()
    ours = sharded_copy(stock)
    small = bags(a=[[1]], b=[[2]], c=[[3]])
    ours(small), stock(small)
    with pytest.warns(UserWarning, match="history of table '[tu]' is full"):
        results = [(ours(batch), stock(batch)) for batch in stream(5)]
    for pair in results:
        assert_same_results(*pair)


def test_autograd_objects_to_a_reset_unless_it_is_allowed():
    for allowed in (True, False):
        model = Model(weighted=True)
        model.sparse._allow_in_place_embed_weight_update = allowed
        tpurec.shard(model)
        first, second = stream(2, weighted=True)
        first.weights().requires_grad_()
        loss = model(first)[0] + model(second)[0]
        if allowed:
            assert torch.autograd.grad(loss, first.weights())[0].abs().min() > 0
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_the_mapping_stays_on_the_host_of_a_model_on_the_device(emulated_tpu):
    stock = Model()
    ours = sharded_copy(stock).to("tpu")
    for batch in stream(3):
        assert_same_results([x.cpu() for x in ours(batch.to("tpu"))], stock(batch))
    assert {buffer.device.type for buffer in ours.buffers()} == {"cpu"}


def wrap(tables, mappings, library=torchrec):
    return ManagedCollisionEmbeddingBagCollection(library.EmbeddingBagCollection(tables), mappings)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("library", [torchrec, tpurec])
def test_what_would_go_wrong_is_refused_by_name(library):
    tables, shared = configs(), [table("t", ROWS), table("u", ROWS)]
    modules = collisions(tables)._managed_collision_modules
    hashed = HashZchManagedCollisionModule(ROWS, torch.device("cpu"), 2)
    for message, own, by_table in [
        ("table 'u' with a HashZch", tables, {"t": modules["t"], "u": hashed}),
        ("pairs by position", tables, {"u": modules["u"], "t": modules["t"]}),
        ("Give each table its own", tables, {"t": modules["t"], "u": modules["t"]}),
        ("feature 'f' in several tables", shared, dict(modules.items())),
    ]:
        with pytest.raises((NotImplementedError, ValueError), match=message):
            tpurec.shard(wrap(own, mc_modules.ManagedCollisionCollection(by_table, own), library))
    one = collisions(tables)
    with pytest.raises(NotImplementedError, match="Give each its own"):
        tpurec.shard(torch.nn.Sequential(wrap(tables, one, library), wrap(tables, one, library)))
    with pytest.raises(NotImplementedError, match="1 is a ManagedCollisionCollection on its own"):
        tpurec.shard(torch.nn.Sequential(managed(), collisions(tables)))
    with pytest.raises(ValueError, match="on_eviction is 'zero'"):
        tpurec.shard(managed(), on_eviction="zero")


def test_threads_take_turns_at_the_mappings():
    def slow_hash(ids, size):
        time.sleep(0.002)  # so that the others catch up
        return ids % size

    stock = Model(input_hash_func=slow_hash, input_hash_size=1009)
    ours, (batch,), seed = sharded_copy(stock, on_eviction="keep"), stream(1), torch.initial_seed()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ours, [batch] * 30))
    for _ in range(30):
        stock(batch)
    assert_same_state(ours, stock)
    assert torch.initial_seed() == seed
