"""What a refactoring must leave as it is: loss curves, and the programs lowered for TPU.

These guard against change, and the parity suite against error. After a change that is meant, run
them with TPUREC_PIN=1 to write pinned.json anew, and say in the commit why it differs.
"""

import base64
import hashlib
import json
import os
import re
import runpy
from pathlib import Path

import jax
import pytest
import torch
from cluster import run_cluster
from jax._src.lib import tpu
from jax.extend.mlir import ir
from torchrec.optim import RowWiseAdagrad
from twins import dlrm, dlrm_batch, fuse, tables_of

import tpurec
from tpurec.embeddings.diagnostics.verification import lower_tables
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import slice_topology

CURVES, PINNED = Path(__file__).with_name("curves.py"), Path(__file__).with_name("pinned.json")

losses = runpy.run_path(str(CURVES))["losses"]


def pinned(name, value):
    known = json.loads(PINNED.read_text())
    if os.environ.get("TPUREC_PIN"):
        PINNED.write_text(json.dumps(known := known | {name: value}, indent=1) + "\n")
    return known[name]


@pytest.mark.parametrize("mode", ["eager", "compiled", "two processes"])
def test_the_loss_curve(mode):
    if mode == "two processes":
        curve, other = map(json.loads, run_cluster(CURVES, "compiled", devices=1))
        assert curve == other
    else:
        curve = losses(mode)
    # Not exactly, since another CPU sums in another order.
    assert curve == pytest.approx(pinned(mode, curve), rel=1e-5)
    assert curve == pytest.approx(losses("torchrec"), rel=1e-4)


def digest(lowered):
    """Of the program without its names, which are those of Python's functions and fields."""

    def kernel(found):
        with ir.Context() as context:
            context.allow_unregistered_dialects = True
            tpu.register_dialect(context)
            module = ir.Module.parse(base64.b64decode(found[1]))
            return module.operation.get_asm(enable_debug_info=False)

    text = re.sub(r"\\22body\\22: \\22([\w+/=]+)\\22", kernel, lowered.as_text())
    text = re.sub(r"debug_locations\\22: \\22[\w+/=]+", "", text)
    text = re.sub(r'(jax.result_info|kernel_name|sym_name) = "[^"]*"', "", text)
    numbers = {}
    for name in re.findall(r"(?:module|func.func \w+) (@[\w.]+)", text):
        numbers[name] = f"@{len(numbers)}"
    text = re.sub(r"@[\w.]+", lambda found: numbers.get(found[0], found[0]), text)
    return f"jax {jax.__version__}: {hashlib.sha256(text.encode()).hexdigest()[:16]}"


@pytest.mark.lowered
@pytest.mark.parametrize(
    ("name", "engine", "sharding"),
    [
        ("v5p-16", "sparsecore", "row_wise"),
        ("v5e-8", "tensorcore", "row_wise"),
        ("v5e-64", "tensorcore", "table_wise"),
        ("v4-16", "tensorcore", "column_wise"),
        ("tpu7x-8", "tensorcore", "data_parallel"),
        ("v6e-4", "host", "row_wise"),
    ],
)
def test_the_tables_program(name, engine, sharding):
    tables = [
        Table("long bags", 2**20, 256, (20.0,), optimizer="rowwise_adagrad"),
        Table("short bags", 2**18, 16, (1.0, 2.0), optimizer="adam"),
    ]
    constraints = {table.name: Constraint((sharding,), engines=(engine,)) for table in tables}
    plan = search(tables, slice_topology(name), constraints, 4096)
    found = digest(lower_tables(plan, tpurec.describe_tpu(name, lower_only=True)))
    assert found == pinned(f"{name} {engine} {sharding}", found)


@pytest.mark.lowered
@pytest.mark.parametrize("name", ["v5p-8", "v5e-4"])
def test_the_whole_step(name):
    with tpurec.use_devices(tpurec.describe_tpu(name, lower_only=True)):
        model = dlrm(True, (2**22, 800, 100), 16, tpurec.EmbeddingBagCollection)
    fuse(RowWiseAdagrad, tables_of(model), lr=0.05)
    step = tpurec.compile(model, torch.optim.Adam(model.parameters()), max_grad_norm=1.0)
    found = digest(step.lower(dlrm_batch(64)))
    assert found == pinned(f"{name} step", found)
