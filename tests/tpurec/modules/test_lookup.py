import gc
import tracemalloc

import jax
import pytest
import torch
import torchrec
from torchrec import DataType, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    fuse,
    loss_of,
    numbered,
    random_bags,
    sharded_copy,
    table,
    twins,
)

import tpurec


def test_mean_of_a_bag_that_spans_shards():
    _, ours = twins([table(pooling=PoolingType.MEAN, init_fn=numbered)])
    assert ours(bags(f=[[1, 2, 6]])).values().tolist() == [[3.0] * 4]


@pytest.mark.parametrize("pooling", [PoolingType.SUM, PoolingType.MEAN])
def test_tiny_batches_and_empty_bags(pooling):
    stock, ours = twins([table(features="fg", pooling=pooling)])
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    for features in (bags(f=[[3]], g=[[]]), bags(f=[[], [], []], g=[[], [], []])):
        assert_close(ours(features).values(), stock(features).values())
        loss_of(stock, features).backward()
        loss_of(ours, features).backward()
    nothing = ours(bags(f=[], g=[])).values()
    assert nothing.shape == (0, 8)
    nothing.sum().backward()
    assert_same_weights(ours, stock)


def test_keys_order_and_odd_widths_are_torchrecs():
    configs = [
        table("a", width=1),
        table("b", width=10, features="gf"),
        table("c", width=3, features="h"),
    ]
    stock, ours = twins(configs, ["row_wise", "column_wise", "table_wise"])
    features = random_bags(["unused", "h", "f", "g"])
    result, expected = ours(features), stock(features)
    assert result.keys() == expected.keys() == ["f@a", "g", "f@b", "h"]
    assert result.length_per_key() == expected.length_per_key()
    assert_close(result.values(), expected.values())
    assert_same_weights(tpurec.unshard(ours), stock)


def test_many_tables_of_alternating_widths():
    configs = [table(f"t{n}", width=3 + n % 2) for n in range(140)]
    stock, ours = twins(configs, "column_wise")
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    for module in (stock, ours):
        (module(bags(f=[[1, 2], [7]])).values() * torch.arange(490)).sum().backward()
    assert_close(ours(bags(f=[[1]])).values(), stock(bags(f=[[1]])).values())


def test_offsets_and_int32_ids():
    stock, ours = twins()
    as_int32 = {"dtype": torch.int32}
    features = KeyedJaggedTensor(
        ["f"], torch.tensor([1, 7, 2], **as_int32), offsets=torch.tensor([0, 2, 2, 3], **as_int32)
    )
    assert_close(ours(features).values(), stock(features).values())


@pytest.mark.parametrize("weighted", [False, True])
def test_a_batch_size_for_each_feature(weighted):
    stock, ours = twins([table("a"), table("b", features="gf")], is_weighted=weighted)
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    results = []
    for module in (stock, ours):
        weights = torch.linspace(1, 2, 7).requires_grad_()
        features = KeyedJaggedTensor(
            ["f", "g"],
            torch.tensor([1, 2, 3, 4, 5, 6, 7]),
            weights,
            torch.tensor([2, 1, 0, 3, 1]),
            stride_per_key_per_rank=[[2], [3]],
            inverse_indices=(["g", "f"], torch.tensor([[2, 0, 1, 1], [0, 1, 1, 0]])),
        )
        values = module(features).values()
        values.square().sum().backward()
        results.append((values, weights.grad))
    assert_close(results[1], results[0])
    assert_same_weights(ours, stock)


def test_sequences_keep_lengths_and_indices():
    configs = [
        table("a", features="fg", config=EmbeddingConfig),
        table("b", config=EmbeddingConfig),
    ]
    stock = torchrec.EmbeddingCollection(configs, need_indices=True)
    ours = sharded_copy(stock, ["column_wise", "row_wise"])
    features = bags(f=[[1, 1, 7], []], g=[[], []])
    result, expected = ours(features), stock(features)
    assert list(result) == list(expected)
    for key, theirs in expected.items():
        for part in ("values", "lengths", "weights"):
            assert_close(getattr(result[key], part)(), getattr(theirs, part)())


def test_outputs_can_be_changed_in_place():
    stock, ours = twins()
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    for module in (stock, ours):
        module(bags(f=[[1], [2, 3], [4]])).values().relu_().sum().backward()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_first_use_without_gradients_does_not_stop_training(mode):
    stock, ours = twins()
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    with mode():
        result = ours(bags(f=[[1, 2]])).values()
        assert not result.requires_grad
        assert_close(result, stock(bags(f=[[1, 2]])).values())
        assert_same_weights(ours, stock)
    for module in (stock, ours):
        loss_of(module, bags(f=[[1, 2]])).backward()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("data_type", [DataType.FP16, DataType.BF16])
def test_half_precision_tables_pool_in_float32(data_type, kernels, monkeypatch):
    monkeypatch.setenv("TPUREC_KERNELS", kernels)
    ours = tpurec.EmbeddingBagCollection([table(width=85, data_type=data_type)])
    dtype = torch.float16 if data_type == DataType.FP16 else torch.bfloat16
    assert ours.embedding_bags["t"].weight.dtype == dtype
    stock = torchrec.EmbeddingBagCollection([table(width=85)])
    stock.load_state_dict(ours.state_dict())
    features = random_bags()
    assert_close(ours(features).values(), stock(features).values())


@pytest.mark.parametrize(("devices", "exchange"), [(1, "auto"), (2, "auto"), (2, "padded")])
def test_a_batch_large_enough_to_run_in_parts(devices, exchange, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", exchange)
    monkeypatch.setattr("tpurec.embeddings.kernels.cpu.threads.ELEMENTS_PER_PART", 2**14)
    with tpurec.use_devices(devices):
        stock, ours = twins([table(rows=5000, width=64, features="fg")], is_weighted=True)
    fuse(torchrec.optim.RowWiseAdagrad, stock, ours, lr=0.1)
    for _ in range(2):
        features = random_bags("fg", size=1500, rows=5000, longest=20, weighted=True)
        assert_close(ours(features).values(), stock(features).values())
        loss_of(stock, features).backward()
        loss_of(ours, features).backward()
    assert_same_weights(ours, stock)


def test_a_batch_that_outgrows_its_buffers_on_one_device_loses_no_id(monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")
    _, ours = twins([table(init_fn=numbered)])
    ours(bags(f=[[1], [2]]))
    assert ours(bags(f=[[3] * 5000, [2]])).values()[:, 0].tolist() == [15000, 2]


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.slow
def test_varying_lengths_compile_a_few_times_in_flat_memory(pooled, compilations, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")
    if pooled:
        ours = tpurec.EmbeddingBagCollection([table("a", 100), table("b", 100, 8, "g")])
    else:
        ours = tpurec.EmbeddingCollection([table("a", 100, features="fg", config=EmbeddingConfig)])
    fuse(torch.optim.SGD, ours, lr=1e-5)

    def train(steps):
        for step in steps:
            longest = int(torch.randint(1, min(2 + step, 60), ()))
            result = ours(random_bags("fg", 32, 100, longest))
            (result.values() if pooled else result["f"].values()).sum().backward()
        gc.collect()
        return len(jax.live_arrays())

    arrays = train(range(800))
    tracemalloc.start()
    assert train(range(800, 1000)) <= arrays
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 200_000
    assert 2 <= len(compilations) <= 8
