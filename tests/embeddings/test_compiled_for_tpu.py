"""The engines' programs, compiled by libtpu for described slices. Nothing here runs on a TPU."""

import re

import numpy as np
import pytest

import tpurec
from tpurec.embeddings.batches import query_of
from tpurec.embeddings.diagnostics.reference import random_batch
from tpurec.embeddings.diagnostics.verification import device_bytes, lower_tables, verify
from tpurec.embeddings.engines import row_access
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.planners.files.table_lists import read_table_list
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import slice_topology

pytestmark = pytest.mark.libtpu

ROWS = 2**24


def plan_on(name, engine, tables, batch_size=1024, **options):
    constraints = {table.name: Constraint(("row_wise",), engines=(engine,)) for table in tables}
    return search(tables, slice_topology(name), constraints, batch_size, **options)


def compile_tables(plan):
    return lower_tables(plan, tpurec.describe_tpu(plan.topology.name)).compile()


def test_narrow_and_half_rows_are_neither_padded_nor_copied():
    tables = [Table(f"t{width}", ROWS, width, (4.0,), optimizer="adagrad") for width in (5, 100)]
    tables.append(Table("half", ROWS, 64, dtype="float16", optimizer="rowwise_adagrad"))
    plan = plan_on("v5e-4", "tensorcore", tables, exchange_dtype="bfloat16")
    compiled = compile_tables(plan)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(table.nbytes for table in tables) / 4
    assert memory.temp_size_in_bytes < 4 * ROWS / 4
    assert re.search(r"= bf16\S* ragged-all-to-all", compiled.as_text())


def test_host_tables_stay_on_the_host():
    table = Table("t", 2**28, 100, (4.0,), optimizer="rowwise_adagrad")
    plan = plan_on("v6e-4", "host", [table])
    compiled = compile_tables(plan)
    memory = compiled.memory_analysis()
    assert memory.host_alias_size_in_bytes == pytest.approx(table.nbytes / 4, rel=1e-4)
    assert memory.host_alias_size_in_bytes == pytest.approx(plan.devices[0].host_bytes, rel=1e-4)
    assert device_bytes(compiled) + memory.host_temp_size_in_bytes < 2**26


@pytest.mark.parametrize("engine", ["sparsecore", "host"])
def test_rare_updates_and_row_access_work_in_place_too(engine):
    """Two lookups, tables with different settings, and writes from the user."""
    tables = [Table(name, ROWS, 16, (3.0,), optimizer="partial_rowwise_adam") for name in "ab"]
    mesh = make_mesh(tpurec.describe_tpu("v6e-4"))
    layout = TableLayout(plan_on("v6e-4", engine, tables), tables, mesh)
    router, arrays = layout.router(query_of(tables)), layout.describe()
    packed = router.pack(random_batch(tables, 64, np.random.default_rng(0)), with_positions=True)
    gradient = np.zeros((64, 32), np.float32)
    lookups = [(packed.buffers, packed.dist_input, gradient)] * 2
    update, settings = layout.plan_update({"a": Settings(1, lr=0.1), "b": Settings(1, lr=0.2)})
    storage, runs = layout.engines[0].storages["weight"], layout.engines[0].runs
    fills = row_access._RunFill(*[np.ones_like(runs.starts)] * 7)
    rows, values = np.zeros((4, 256), np.int32), np.zeros((4, 256, 16), np.float32)
    for lowered in (
        layout._run_update.lower((router, router), update, arrays, lookups, settings),
        layout._run_weight_gradients.lower(router, arrays, packed.buffers, gradient),
        row_access._program(row_access._fill, storage, None).lower(storage.describe(), runs, fills),
        row_access._program(row_access._scatter, storage).lower(storage.describe(), rows, values),
    ):
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.host_temp_size_in_bytes < ROWS * 16 * 4 / 16
    if engine == "host":
        with pytest.raises(NotImplementedError, match="whole table into HBM"):
            layout.plan_update({"a": Settings(active=1, every_row=1)})


@pytest.mark.parametrize(
    ("listed", "name"), [("nvidia_tiny", "v6e-16"), ("mlperf_dlrm_dcnv2", "v5p-16")]
)
def test_the_estimate_is_within_five_percent_of_the_compilers_figure(listed, name, shared_data):
    tables = read_table_list(shared_data / "tables" / f"{listed}.json").tables
    plan = verify(search(tables, slice_topology(name), None, 65_536))
    assert plan.hbm_bytes == pytest.approx(plan.verified_bytes, rel=0.05)
    assert plan.to_dict()["verified"] == {"hbm_bytes": plan.verified_bytes}
