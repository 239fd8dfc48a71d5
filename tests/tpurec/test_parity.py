"""Draws tables, plans, batches and optimizers, and compares with unsharded TorchRec.

`TPUREC_EXAMPLES=500` makes the run longer, and `TPUREC_SEED` draws other cases.
"""

import os

import jax
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from parity import ADAPTIVE, FEATURES, FUSED, ORDINARY, Case, check, placement
from torchrec import DataType, EmbeddingConfig, PoolingType, optim
from twins import table

from tpurec.planners.spec.placements import ENGINES, SHARDINGS


@st.composite
def placements(draw, config, devices, engines, optimizer_class):
    engine, shardings = draw(engines), SHARDINGS
    if engine == "sparsecore":
        sums_over_row = any(word in str(optimizer_class) for word in ("RowWise", "LAMB"))
        shardings = ["row_wise"] if sums_over_row else ["row_wise", "grid_shard"]
    sharding, width = draw(st.sampled_from(shardings)), config.embedding_dim
    if sharding in ("column_wise", "grid_shard"):
        width = draw(st.integers(-(-width // 3), width))
    ranges = []
    for _ in range(3):
        first = draw(st.integers(0, devices - 1))
        if sharding in ("row_wise", "data_parallel") or engine == "sparsecore":
            ranges.append(range(devices))
        elif sharding in ("table_wise", "column_wise"):
            ranges.append(range(first, first + 1))
        else:
            ranges.append(range(first, draw(st.integers(first + 1, devices))))
    return placement(config, sharding, width, ranges, engine)


@st.composite
def cases(draw):
    devices, pooled = (
        draw(st.sampled_from([n for n in (4, 2, 3, 1) if n <= jax.device_count()])),
        draw(st.sampled_from([True, True, False])),
    )
    weighted = pooled and draw(st.booleans())
    widths = st.sampled_from([4, 1, 3, 10, 85])
    common_width, configs = draw(widths), []
    for index in range(draw(st.integers(1, 3))):
        features = draw(st.lists(st.sampled_from(FEATURES), min_size=1, max_size=2, unique=True))
        rows = draw(st.sampled_from([9, 1, 2, 30, 5000]))
        if pooled:
            is_mean = not weighted and draw(st.booleans())
            pooling = PoolingType.MEAN if is_mean else PoolingType.SUM
            width = draw(st.just(common_width) | widths)
            configs.append(table(f"t{index}", rows, width, features, pooling=pooling))
        else:
            configs.append(table(f"t{index}", rows, common_width, features, EmbeddingConfig))
    optimizers = st.sampled_from(
        [("fused", *one) for one in FUSED]
        + [("ordinary", *one) for one in ORDINARY]
        + [("frozen", None, None)] * 2
    )
    common_optimizer = draw(optimizers)
    chosen = [draw(st.just(common_optimizer) | optimizers) for _ in configs]
    engines = st.sampled_from([name for name in ENGINES if name != "sparsecore" or devices != 3])
    engines = st.just(draw(engines)) | engines
    placed_all = [
        draw(placements(c, devices, engines, o[1])) for c, o in zip(configs, chosen, strict=True)
    ]
    for config, placed, (mode, *_) in zip(configs, placed_all, chosen, strict=True):
        if pooled and mode != "ordinary" and placed.engine != "sparsecore":
            config.data_type = draw(st.sampled_from([DataType.FP32, DataType.FP16, DataType.BF16]))
    return Case(
        devices,
        configs,
        placed_all,
        chosen,
        weighted,
        kernels=draw(st.sampled_from(["auto", "auto", "xla", "pallas"])),
        batch_size=draw(st.sampled_from([5, 1, 8, 13])),
        longest=draw(st.sampled_from([3, 1, 7])),
        lookups=draw(st.integers(1, 2)),
        seed=draw(st.integers(0, 2**16)),
        sparsecores=draw(st.sampled_from([2, 4])),
        out_of_range=draw(st.sampled_from(["raise", "wrap", "skip"][: 2 + pooled])),
        exchange=draw(st.sampled_from(["padded", "auto"])),
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_drawn_cases_match_torchrec(compiled):
    @seed(2 * int(os.environ.get("TPUREC_SEED", 0)) + compiled)
    @settings(
        max_examples=int(os.environ.get("TPUREC_EXAMPLES", 16)),
        deadline=None,
        database=None,
        phases=[Phase.generate],  # each case compiles, so shrinking would take hours
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def matches(case):
        check(case, compiled)

    matches()


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_rmsprop_on_every_engine(momentum, quick_xla):
    configs = [table(engine, 9, 10, "ab") for engine in ENGINES]
    placed = [placement(config, "row_wise", 10, [range(2)], config.name) for config in configs]
    optimizers = [("fused", torch.optim.RMSprop, ADAPTIVE | {"momentum": momentum})] * len(configs)
    check(Case(2, configs, placed, optimizers, kernels="pallas", sparsecores=2), compiled=False)


@pytest.mark.parametrize(("kind", "options"), FUSED, ids=lambda x: getattr(x, "__name__", ""))
def test_each_fused_optimizer_on_whole_and_split_rows(kind, options):
    configs = [table("whole", 9, 85, "ab"), table("split", 30, 10, "bc")]
    placed = [
        placement(configs[0], "row_wise", 85, [range(3)]),
        placement(configs[1], "grid_shard", 4, [range(2), range(2, 3), range(3)]),
    ]
    check(Case(3, configs, placed, [("fused", kind, options)] * 2), compiled=False)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("devices", [3, 4])
def test_all_shardings_in_one_collection(devices, compiled):
    configs = [table(f"t{n}", rows, 6, FEATURES[n % 3]) for n, rows in enumerate([9, 2, 30] * 2)]
    everywhere, first, last = range(devices), range(1), range(devices - 1, devices)
    layouts = [
        ("table_wise", 6, [last]),
        ("row_wise", 6, [everywhere]),
        ("table_row_wise", 6, [range(1, 3)]),
        ("column_wise", 4, [last, first]),
        ("grid_shard", 4, [range(2), range(2, devices)]),
        ("data_parallel", 6, [everywhere]),
    ]
    placed = [placement(config, *layout) for config, layout in zip(configs, layouts, strict=True)]
    optimizers = [("fused", optim.RowWiseAdagrad, ADAPTIVE)] * 6
    check(Case(devices, configs, placed, optimizers, weighted=True, lookups=2), compiled)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.slow
def test_all_engines_in_one_collection(devices, compiled, quick_xla):
    engines = ["sparsecore", "sparsecore", "tensorcore", "host"]
    configs = [
        table(f"t{n}", 9 + 7 * n, 10, FEATURES[n % 2 :], pooling=pooling)
        for n, pooling in enumerate([PoolingType.SUM, PoolingType.MEAN] * 2)
    ]
    placed = [
        placement(config, "row_wise", 10, [range(devices)], engine)
        for config, engine in zip(configs, engines, strict=True)
    ]
    optimizers = [("fused", optim.RowWiseAdagrad, ADAPTIVE)] * 4
    check(Case(devices, configs, placed, optimizers, kernels="pallas"), compiled)
