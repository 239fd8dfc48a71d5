"""The engines' programs, lowered for TPU slices. This needs no libtpu, and compiles nothing."""

import math

import jax
import numpy as np
import pytest
from stablehlo import LOOKUP, PALLAS, RAGGED, UPDATE, Program, Type

import tpurec
from tpurec.embeddings.batches import query_of
from tpurec.embeddings.diagnostics.reference import random_batch
from tpurec.embeddings.diagnostics.verification import lower_tables
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime.mesh import lower, make_mesh, on_each_device
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table
from tpurec.planners.spec.topologies import slice_topology

pytestmark = pytest.mark.lowered

ROWS, WIDTH, BATCH = 2**22, 100, 4096
SLICES = {"v4-16": 8, "v5e-8": 8, "v5p-16": 8, "v6e-8": 8, "tpu7x-8": 8}
SPARSECORES = {"v5p-16": 4, "v6e-8": 2, "tpu7x-8": 2}
EVERY_OPTIMIZER = [Table(name, ROWS, WIDTH, (4.0,), optimizer=name) for name in OPTIMIZER_STATE]


def plan_on(name, engine, tables, **options):
    constraints = {table.name: Constraint(("row_wise",), engines=(engine,)) for table in tables}
    return search(tables, slice_topology(name), constraints, BATCH, **options)


def lowered(plan):
    devices = tpurec.describe_tpu(plan.topology.name, lower_only=True)
    return Program(lower_tables(plan, devices).as_text())


def extents(optimizer):
    return ["element", *OPTIMIZER_STATE[optimizer].values()]


def assert_donates(program, of_elements, of_rows):
    """Every table and all its state, and nothing else."""
    arrays = [own for name in OPTIMIZER_STATE for own in extents(name)]
    expected = [Type(of_elements if own == "element" else of_rows, "f32") for own in arrays]
    assert sorted(program.donated) == sorted(expected)


@pytest.mark.parametrize("name", SPARSECORES)
def test_sparsecore_has_one_lookup_and_one_update_for_each_optimizer(name):
    program = lowered(plan_on(name, "sparsecore", EVERY_OPTIMIZER))
    assert program.counts == {LOOKUP: len(OPTIMIZER_STATE), UPDATE: len(OPTIMIZER_STATE)}
    cores, rows, stored = SPARSECORES[name], ROWS // 8, 104
    assert_donates(program, (ROWS * stored // 128, 128), (ROWS,))
    table, pooled = Type((rows, stored), "f32"), Type((BATCH // 8, stored), "f32")
    states = []
    for call in program.named(LOOKUP) + program.named(UPDATE):
        pointers, ids, bags, per_sample_weights, *rest = call.operands
        assert pointers == Type((cores * cores * 8,), "i32")
        assert (ids.dtype, bags, per_sample_weights) == ("i32", ids, Type(ids.shape, "f32"))
        assert ids.shape[0] >= 4 * BATCH // 8 and ids.shape[0] % (8 * cores) == 0
        options = call.config["sparse_dense_matmul_config"]
        assert (options["pad_value"], options["sharding_strategy"]) == (2**31 - 1, 1)
        assert options["max_ids_per_partition"] >= options["max_unique_ids_per_partition"] > 0
        if call.name == LOOKUP:
            assert (rest, call.results) == ([table, pooled], [pooled])
            continue
        arrays = rest[1 : 2 + options["num_slot_variables"]]
        assert rest == [pooled, *arrays, *[Type((), "f32")] * options["num_hyperparameters"]]
        assert call.results == arrays
        states.append([{table: "element", Type((rows,), "f32"): "row"}[own] for own in arrays])
    assert sorted(states) == sorted(map(extents, OPTIMIZER_STATE))
    assert not program.precisions  # no row passes through a matrix product, which would round it


@pytest.mark.parametrize("name", SLICES)
def test_tensorcore_pools_gathers_and_writes_in_place_for_each_optimizer(name):
    program = lowered(plan_on(name, "tensorcore", EVERY_OPTIMIZER))
    lines = Type((ROWS // 8 * WIDTH // 128, 128), "f32")
    assert_donates(program, (8 * lines.shape[0], 128), (ROWS,))
    packed = sum(extents(own).count("element") for own in OPTIMIZER_STATE)
    kernels = [call.kernel for call in program.named(PALLAS)]
    expected = {"pool": len(OPTIMIZER_STATE), "gather": packed, "update": packed}
    assert {own: kernels.count(f"tpurec_{own}") for own in expected} == expected
    assert program.counts == {PALLAS: len(kernels), RAGGED: 3 * len(OPTIMIZER_STATE)}
    for call in program.named(PALLAS):
        assert call.operands[2] == lines
        if call.kernel == "tpurec_update":
            assert call.results == [lines] and "operand_index = 2" in call.text
    for call in program.named(RAGGED):
        sent, received, *counts = call.operands
        assert (received, call.results, counts) == (sent, [sent], [Type((8,), "i32")] * 4)
    assert not program.precisions


@pytest.mark.parametrize("name", SLICES)
def test_host_tables_stay_in_pinned_memory_for_each_optimizer(name):
    program = lowered(plan_on(name, "host", EVERY_OPTIMIZER))
    assert_donates(program, (ROWS + 8, WIDTH), (ROWS + 8,))
    assert program.on_host == program.donated
    assert set(program.counts) == {RAGGED, "annotate_device_placement"}
    to_device = [call for call in program.calls if '_xla_buffer_placement = "device"' in call.text]
    assert 0 < max(math.prod(call.results[0].shape) for call in to_device) < ROWS * WIDTH / 8 / 16


def test_half_rows_are_packed_and_travel_as_bfloat16():
    table = Table("t", ROWS, 64, dtype="float16", optimizer="rowwise_adagrad")
    program = lowered(plan_on("v5e-4", "tensorcore", [table], exchange_dtype="bfloat16"))
    assert sorted(program.donated) == [Type((ROWS // 4, 128), "ui32"), Type((ROWS,), "f32")]
    assert [call.results[0].dtype for call in program.named(RAGGED)] == ["i32", "bf16", "bf16"]


@pytest.mark.parametrize(
    ("name", "switch", "is_ragged"),
    [
        ("v5e-16", "auto", True),
        ("v5e-32", "auto", False),
        ("v6e-64", "auto", True),
        ("v5e-64", "ragged", True),
        ("v5p-8", "padded", False),
    ],
)
def test_large_v5e_slices_and_the_switch_pad_the_exchange(name, switch, is_ragged, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", switch)
    program = lowered(plan_on(name, "tensorcore", EVERY_OPTIMIZER[:1]))
    assert (program.counts[RAGGED], program.padded_exchanges) == ((3, 1) if is_ragged else (0, 3))


def test_the_switches_leave_no_such_call(monkeypatch):
    tables, topology = EVERY_OPTIMIZER[:1], slice_topology("v5p-8")
    on_sparsecore = search(tables, topology)
    assert LOOKUP in lowered(on_sparsecore).counts
    monkeypatch.setenv("TPUREC_SPARSECORE", "0")
    assert set(lowered(search(tables, topology)).counts) == {PALLAS, RAGGED}
    with pytest.raises(ValueError, match="TPUREC_SPARSECORE is 0"):
        lowered(on_sparsecore)
    monkeypatch.setenv("TPUREC_KERNELS", "xla")
    monkeypatch.setenv("TPUREC_EXCHANGE", "padded")
    assert not lowered(search(tables, topology)).counts
    for name in ("TPUREC_EXCHANGE", "TPUREC_KERNELS", "TPUREC_SPARSECORE"):
        monkeypatch.setenv(name, "off")
        with pytest.raises(ValueError, match=f"{name} is 'off'; set it to"):
            lowered(search(tables, topology))
        monkeypatch.delenv(name)


@pytest.mark.parametrize(("kernels", "pallas_calls"), [("auto", 2), ("xla", 0)])
def test_sparsecores_rare_programs_lower_too(kernels, pallas_calls, monkeypatch):
    """Two lookups, tables with different settings, the weights' gradients, and row access."""
    monkeypatch.setenv("TPUREC_KERNELS", kernels)
    tables = [Table(name, ROWS, 16, (3.0,), optimizer="partial_rowwise_adam") for name in "ab"]
    mesh = make_mesh(tpurec.describe_tpu("v6e-4", lower_only=True))
    layout = TableLayout(plan_on("v6e-4", "sparsecore", tables), tables, mesh)
    router, arrays = layout.router(query_of(tables)), layout.describe()
    packed = router.pack(random_batch(tables, 64, np.random.default_rng(0)), with_positions=True)
    gradient, storage = np.zeros((64, 32), np.float32), layout.engines[0].storages["weight"]
    lookups = [(packed.buffers, packed.dist_input, gradient)] * 2
    update, settings = layout.plan_update({"a": Settings(1, lr=0.1), "b": Settings(1, lr=0.2)})

    def counts(*program):
        return Program(lower(program[0], mesh, *program[1:]).as_text()).counts

    def rewrite(array, rows):
        return storage.put(array, rows, storage.take(array, rows) + 1)

    both = (router, router)
    assert counts(layout._run_update, both, update, arrays, lookups, settings) == {UPDATE: 2}
    assert counts(layout._run_weight_gradients, router, arrays, packed.buffers, gradient) == {
        LOOKUP: 1
    }
    program, rows = jax.jit(on_each_device(rewrite, mesh)), np.zeros(1024, np.int32)
    assert counts(program, storage.describe(), rows)[PALLAS] == pallas_calls
