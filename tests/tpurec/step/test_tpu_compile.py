"""Compiled by libtpu for a described slice. Nothing here runs on a TPU."""

import re

import pytest
import torch
from torchrec.optim import RowWiseAdagrad
from twins import dlrm, dlrm_batch, fuse, tables_of

import tpurec

pytest.importorskip("libtpu")

ROWS = (20_000_000, 8_000_000, 1000)


def lower_for_v5p(width):
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8")):
        model = dlrm(rows=ROWS, width=width, collection=tpurec.EmbeddingBagCollection)
    fuse(RowWiseAdagrad, tables_of(model), lr=0.05)
    step = tpurec.compile(model, torch.optim.Adam(model.parameters()))
    return step.lower(dlrm_batch(64)), tables_of(model).plan


@pytest.mark.parametrize("width", [16, 128])
def test_the_step_compiles_for_v5p_with_tables_updated_in_place(width):
    lowered, plan = lower_for_v5p(width)
    assert plan.topology.name == "v5p-8"
    assert {placement.sharding for placement in plan.tables} == {"row_wise", "table_wise"}
    compiled = lowered.compile()
    memory, per_device = compiled.memory_analysis(), sum(ROWS) * (width + 1) * 4 // 4
    assert per_device <= memory.alias_size_in_bytes < 1.01 * per_device
    assert memory.temp_size_in_bytes < 0.01 * per_device
    assert plan.devices[0].hbm_bytes == pytest.approx(memory.argument_size_in_bytes, rel=0.01)
    # Ids out, sums back, gradients out: three for the one stack, however many tables it has.
    assert len(re.findall(r" all-to-all\(", compiled.as_text())) == 3


@pytest.mark.parametrize(("setting", "precision"), [("highest", "HIGHEST"), ("medium", "DEFAULT")])
def test_matrix_products_follow_torchs_precision(setting, precision):
    torch.set_float32_matmul_precision(setting)
    try:
        program = lower_for_v5p(16)[0].as_text()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", program)) == {precision}
