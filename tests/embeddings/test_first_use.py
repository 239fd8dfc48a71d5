"""The checks before a TPU's own calls train a model, on CPU devices that emulate a v6e."""

import copy
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import torchrec
from jax.sharding import Mesh
from parity import ADAPTIVE
from twins import assert_close, assert_same_weights, fuse, loss_of, random_bags, table

import tpurec
from tpurec.embeddings.diagnostics import calls, first_use
from tpurec.embeddings.diagnostics.reference import TOLERANCE, largest_error
from tpurec.embeddings.engines.sparsecore import emulation
from tpurec.embeddings.engines.tensorcore import exchange
from tpurec.embeddings.runtime import mesh
from tpurec.embeddings.runtime.targets import Backend
from tpurec.embeddings.storage import packed
from tpurec.planners.spec.tables import OPTIMIZER_STATE

pytestmark = pytest.mark.usefixtures("quick_xla")

ROWS = 40_000  # too many to replicate


@pytest.fixture(autouse=True)
def v6e(monkeypatch, tmp_path):
    monkeypatch.setenv("TPUREC_EMULATE", "v6e")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    jax.clear_caches()  # of programs with a broken call


def train(make=tpurec.shard):
    """Two steps beside TorchRec's. Returns the stack's engine, its backend, and the warnings."""
    stock = torchrec.EmbeddingBagCollection([table(rows=ROWS, width=8)])
    ours = make(copy.deepcopy(stock))
    tables = getattr(ours, "module", ours)
    fuse(torchrec.optim.RowWiseAdagrad, stock, tables, **ADAPTIVE)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            features = random_bags(size=8, rows=ROWS)
            losses = [loss_of(module, features) for module in (ours, stock)]
            assert_close(*losses)
            sum(losses).backward()
    assert_same_weights(tables, stock)
    (engine,) = tables.store.layout().engines
    assert ours.plan.tables[0].engine == engine.stack.kind.engine
    texts = [str(own.message) for own in warned if own.category is UserWarning]
    return engine.stack.kind.engine, engine.backend, texts


def with_own_plan(model):
    return tpurec.shard(model, tpurec.plan(model))


def break_sparsecore(monkeypatch):
    """As if the hardware left a slot with one value a row as it was."""
    update = emulation.update

    def broken(call, arrays, *rest):
        return [
            new if new.ndim > 1 else old
            for new, old in zip(update(call, arrays, *rest), arrays, strict=True)
        ]

    monkeypatch.setattr(emulation, "update", broken)


@pytest.mark.slow
def test_sound_calls_are_checked_once_for_a_chip_and_its_versions(log, monkeypatch, tmp_path):
    def checked():
        log.clear()
        ours = tpurec.EmbeddingBagCollection([table(rows=ROWS, width=8)])
        ours.store.layout()
        return len([line for line in log if line.startswith("Checking")])

    assert train() == ("sparsecore", Backend("pallas", True), [])
    assert [line.split(" against")[0] for line in log] == [
        "Checking SparseCore's calls for rowwise_adagrad at width 8",
        "Checking the Pallas kernels for float32 at width 8",
    ]
    monkeypatch.setattr(first_use, "_run", lambda *_: "")
    assert [checked(), checked()] == [1, 0]  # SGD is another call
    for file in tmp_path.rglob("*.json"):
        file.write_text("{")
    assert [checked(), checked()] == [2, 0]
    monkeypatch.setenv("TPUREC_EMULATE", "v5p")
    assert checked() == 2
    monkeypatch.setattr(first_use, "_installed", lambda: {"libtpu": "newer"})
    assert checked() == 2


def test_an_automatic_plan_moves_tables_that_are_laid_out_as_they_are_sharded(monkeypatch):
    monkeypatch.setattr("tpurec.embeddings.store.SMALL_ELEMENTS", 0)
    monkeypatch.setattr(emulation, "lookup", refuse_to_compile)
    with pytest.warns(UserWarning, match="move to the tensorcore engine"):
        assert train(tpurec.DistributedModelParallel)[0] == "tensorcore"


@pytest.mark.slow
def test_a_wrong_sparsecore_call_moves_an_automatic_plan_and_refuses_a_given_one(monkeypatch):
    break_sparsecore(monkeypatch)
    for make in (tpurec.shard, tpurec.DistributedModelParallel):
        engine, backend, (warning,) = train(make)
        assert (engine, backend) == ("tensorcore", Backend("pallas", True))
        assert "rowwise_adagrad at width 8 failed: the results differ from plain XLA's" in warning
    with pytest.raises(NotImplementedError, match="set TPUREC_SPARSECORE=0, and plan again"):
        train(with_own_plan)
    monkeypatch.setenv("TPUREC_SPARSECORE", "0")
    assert train(with_own_plan) == ("tensorcore", Backend("pallas", True), [])


def refuse_to_compile(*_, **__):
    raise jax.errors.JaxRuntimeError("INTERNAL: it does not compile")


def test_sparsecore_trains_without_pallas_kernels_that_do_not_compile(monkeypatch):
    monkeypatch.setattr(packed, "gather_rows", refuse_to_compile)
    engine, backend, (warning,) = train()
    assert (engine, backend.kernels) == ("sparsecore", "xla")
    assert "it does not compile" in warning and "TPUREC_KERNELS=xla" in warning
    with pytest.raises(NotImplementedError, match=r"does not compile.* set TPUREC_KERNELS=xla\.$"):
        train(with_own_plan)
    monkeypatch.setenv("TPUREC_KERNELS", "pallas")
    with pytest.raises(NotImplementedError, match="set TPUREC_KERNELS=xla"):
        train()


def test_plain_xla_is_left_when_every_call_fails(monkeypatch):
    monkeypatch.setattr(emulation, "lookup", refuse_to_compile)
    monkeypatch.setattr(packed, "update_rows", lambda lines, table, rows, words: table)
    monkeypatch.setattr(exchange, "_emulated_ragged", lambda operand, *_, **__: operand)
    engine, backend, warned = train()
    assert (engine, backend, len(warned)) == ("tensorcore", Backend("xla", False), 3)


@pytest.mark.slow
def test_an_exception_is_not_remembered(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(NotImplementedError, match="not compile"):
        patch.setattr(emulation, "lookup", refuse_to_compile)
        train(with_own_plan)
    assert not list(tmp_path.rglob("*.json"))
    assert train(with_own_plan)[0] == "sparsecore"


def test_a_ragged_exchange_that_loses_the_padding_fails(monkeypatch):
    sound = exchange._emulated_ragged
    monkeypatch.setattr(
        exchange, "_emulated_ragged", lambda x, out, *rest, **axis: sound(x, 0 * out, *rest, **axis)
    )
    assert largest_error(calls.ragged_exchange(mesh.make_mesh(), "float32")) > 0.5


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        *[
            (calls.pallas_kernels, own)
            for own in [(1, "float32"), (5, "bfloat16"), (200, "float16")]
        ],
        (calls.ragged_exchange, ("bfloat16",)),
        (calls.sparsecore_calls, (104, list(OPTIMIZER_STATE)[-1], 4)),
    ],
)
def test_a_sound_call_passes_with_room_to_spare(case, sizes):
    pairs = case(mesh.make_mesh(), *sizes)
    assert all(np.abs(expected).max() > 0 for _, expected in pairs)
    assert largest_error(pairs) < TOLERANCE / 30


def chips(kind, slices=(0, 0)):
    class Chip(SimpleNamespace):
        __hash__ = object.__hash__

    stats = {"bytes_limit": 2**35}
    own = {"platform": "tpu", "device_kind": kind, "process_index": 0, "memory_stats": stats.copy}
    return [
        Chip(id=at, slice_index=index, client=jax.devices()[0].client, **own)
        for at, index in enumerate(slices)
    ]


@pytest.mark.parametrize("kind", ["TPU v3", "TPU8t"])
def test_an_unlisted_tpu_is_planned_as_one_with_a_warning(kind):
    with pytest.warns(UserWarning, match=f"no figures for '{kind}'"):
        topology = mesh.topology_of(Mesh(np.array(chips(kind)), (mesh.AXIS,)))
    assert topology.is_tpu and not topology.sparsecores
    assert topology.usable_bytes == pytest.approx(0.9 * 2**35)


def test_several_slices_are_refused():
    with pytest.raises(NotImplementedError, match="spans 2 TPU slices"):
        mesh.make_mesh(chips("TPU v5", slices=(0, 1)))


def test_host_tables_get_no_more_than_this_machine_has(monkeypatch):
    monkeypatch.setattr(mesh, "host_memory_bytes", lambda: 2**33)
    assert tpurec.plan([table()]).topology.host_bytes == 0.75 * 2**33 / 2
    assert tpurec.plan([table()], "v6e-4").topology.host_bytes == 0.75 * 720e9 / 4


def test_the_default_precision_is_named_once(log):
    model = torch.nn.Linear(2, 1)
    step = tpurec.compile(model.eval())
    for size in (2, 4):
        step(torch.ones(size, 2))
    assert len([line for line in log if 'precision "highest"' in line]) == 1
