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
    sharded_copy,
    table,
    twins,
    weight_of,
)

import tpurec


def raw(values=(1, 2, 3, 4), keys="fg", **parts):
    tensors = {k: torch.tensor(v) if k in ("lengths", "offsets") else v for k, v in parts.items()}
    return KeyedJaggedTensor(list(keys), torch.tensor(values), **tensors)


UNEVEN = {"lengths": [1, 1, 2], "stride_per_key_per_rank": [[1], [2]]}
BAD_BATCHES = [
    *(
        (bags(f=[[1], [bad]], g=[[1], [2]]), IndexError, f"'f' has id {bad}, but table 'a'")
        for bad in (8, -1, 2**32 + 5, -(2**63))
    ),
    (bags(f=[[1]]), KeyError, "lacks feature 'g', which table 'b' reads"),
    (raw(lengths=[1, 1, 1, 2]), ValueError, "has 4 values"),
    (raw(lengths=[1, 1, 1, 0]), ValueError, "has 4 values"),
    (raw(lengths=[3, -1, 1, 1]), ValueError, "Bag 1 .* length -1"),
    (raw(lengths=[2**62] * 3 + [2**62 + 4]), ValueError, "length"),
    (raw(lengths=[2, 1, 1]), ValueError, "3 lengths"),
    (raw(offsets=[1, 2, 4]), ValueError, "values 1 to 4"),
    (raw(lengths=[2, 2], offsets=[0, 1, 4]), ValueError, "disagree"),
    (raw(), ValueError, "neither lengths nor offsets"),
    (raw((1.0, 2.5), lengths=[1, 1]), TypeError, "integers"),
    (raw(keys="fgf", lengths=[1, 1, 2]), ValueError, "'f' twice"),
    (raw(**UNEVEN), ValueError, "inverse_indices"),
    (
        raw(**UNEVEN, inverse_indices=(["f", "g"], torch.tensor([[0, 1], [0, 1]]))),
        IndexError,
        "feature 'f' name sample 1",
    ),
]


@pytest.mark.parametrize("compiled", [False, True])
def test_bad_batches_are_named_and_change_nothing(compiled):
    stock, ours = twins([table("a"), table("b", features="g")])
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1, lr_decay=0.5)
    step = (
        tpurec.compile(ours, loss_fn=loss_of) if compiled else lambda x: loss_of(ours, x).backward()
    )
    good = bags(f=[[1], [2]], g=[[3], [4]])
    for _ in range(2):  # before the first capture, and after it
        for features, error, message in BAD_BATCHES:
            with pytest.raises(error, match=message):
                step(features)
        step(good)
        loss_of(stock, good).backward()
        assert_same_weights(ours, stock)


def test_weights_must_be_there_and_fit():
    _, ours = twins(is_weighted=True)
    with pytest.raises(ValueError, match="have none"):
        ours(bags(f=[[1, 2]]))
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        ours(bags(torch.ones(1), f=[[1, 2]]))
    _, ours = twins([table(pooling=PoolingType.MEAN)], is_weighted=True)
    with pytest.raises(NotImplementedError, match="SUM"):
        ours(bags(torch.ones(1), f=[[1]]))


@pytest.mark.parametrize("mode", ["fused", "ordinary", "compiled"])
@pytest.mark.parametrize(
    ("policy", "small", "skipped"),
    [("wrap", [[1, 7, 2], [5], [0]], {}), ("skip", [[1], [], []], {"f@small": 4, "f@large": 2})],
)
def test_policies_apply_to_each_table_by_its_own_size(policy, small, skipped, mode):
    mean = {"pooling": PoolingType.MEAN}
    stock = torchrec.EmbeddingBagCollection(
        [table("small", **mean), table("large", 16, features="g")]
    )
    ours = tpurec.EmbeddingBagCollection(
        [table("small", **mean), table("large", 16)], out_of_range=policy
    )
    ours.load_state_dict(stock.state_dict())
    large = [[1, 15, 10], [5], [8]] if policy == "wrap" else [[1, 10], [], [8]]
    features = bags(f=[[1, -1, 10], [2**32 + 5], [8]])
    fuse(torch.optim.SGD, stock, *([] if mode == "ordinary" else [ours]), lr=0.1)
    expected = loss_of(stock, bags(f=small, g=large))
    expected.backward()
    if mode == "compiled":
        loss = tpurec.compile(ours, loss_fn=loss_of)(features)
    else:
        loss = loss_of(ours, features)
        loss.backward()
        torch.optim.SGD(ours.parameters(), lr=0.1).step()
    assert_close(loss, expected)
    assert_same_weights(ours, stock)
    assert ours.skipped_ids == skipped


def test_a_skipped_id_keeps_its_place_in_a_sequence():
    stock = torchrec.EmbeddingCollection([table(config=EmbeddingConfig, init_fn=numbered)])
    ours = sharded_copy(stock, out_of_range="skip")
    assert ours(bags(f=[[3, 99], [5]]))["f"].values()[:, 0].tolist() == [3, 0, 5]
    assert ours.skipped_ids == {"f": 1}


@pytest.mark.parametrize(
    ("configs", "options", "error", "message"),
    [
        ([table(), table()], {}, ValueError, "Duplicate table name"),
        ([], {}, ValueError, "at least one table"),
        ([table(width=0)], {}, ValueError, "embedding_dim=0"),
        ([table(data_type=DataType.INT8)], {}, TypeError, "INT8"),
        ([table(use_virtual_table=True)], {}, NotImplementedError, "use_virtual_table"),
        ([table()], {"out_of_range": "clamp"}, ValueError, "'wrap'"),
        ([table()], {"device": "cuda"}, ValueError, "Leave device out"),
        ([table()], {"plan": "plan.json"}, TypeError, "Plan.load"),
    ],
)
def test_bad_constructor_arguments(configs, options, error, message):
    with pytest.raises(error, match=message):
        tpurec.EmbeddingBagCollection(configs, **options)


def test_a_plan_for_other_tables_or_devices_is_refused():
    with pytest.raises(ValueError, match="no entry for table 'other'"):
        tpurec.EmbeddingBagCollection([table("other")], plan=tpurec.plan([table()]))
    with pytest.raises(ValueError, match=r"\(9, 4\), but \(8, 4\)"):
        tpurec.EmbeddingBagCollection([table(rows=9)], plan=tpurec.plan([table()]))
    ours = tpurec.EmbeddingBagCollection([table()], plan=tpurec.plan([table()], "v5p-32"))
    with pytest.raises(ValueError, match=r"16 devices .* has 2"):
        ours(bags(f=[[1]]))


def test_tables_too_large_for_the_devices_are_refused_before_allocation():
    ours = tpurec.EmbeddingBagCollection([table(rows=10**12, width=128)])
    assert weight_of(ours).shape == (10**12, 128)
    with pytest.raises(ValueError, match="Table 't' would put"):
        ours(bags(f=[[1]]))


def test_tracing_and_scripting_point_to_unshard():
    _, ours = twins()
    for convert in (torchrec.fx.symbolic_trace, torch.jit.script):
        with pytest.raises(TypeError, match="unshard"):
            convert(ours)
        assert convert(tpurec.unshard(ours))(bags(f=[[1]])).keys() == ["f"]
