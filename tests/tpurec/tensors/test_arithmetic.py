"""Arithmetic between tables gives torch's result, and no table passes through the host."""

import contextlib
import copy
import io
from unittest import mock

import jax
import pytest
import torch
import torchrec
from parity import placement
from stablehlo import Program
from torch.optim import swa_utils
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    fuse,
    loss_of,
    plan_as,
    sharded_copy,
    table,
    twins,
    weight_of,
)

import tpurec
from tpurec.embeddings.engines import combining
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.runtime.mesh import lower, make_mesh
from tpurec.embeddings.store import TableStore
from tpurec.tensors.parameter import TableParameter

pytestmark = pytest.mark.usefixtures("quick_xla")

CONFIGS = [table(name, rows, 6) for name, rows in (("before", 5), ("t", 45), ("u", 45))]
BATCH = bags(f=[[1, 2], [4]])


@pytest.fixture(autouse=True)
def in_small_blocks(monkeypatch):
    monkeypatch.setattr("tpurec.tensors.arithmetic.PLAIN_ELEMENTS", 0)
    monkeypatch.setattr("tpurec.embeddings.kernels.xla.BLOCK_ELEMENTS", 96)


@contextlib.contextmanager
def on_devices_only():
    refuse = mock.Mock(side_effect=AssertionError("Rows went through the host."))
    with mock.patch.multiple(TableStore, read=refuse, write=refuse), torch.no_grad():
        yield


def allocated(sharding="row_wise"):
    stock, ours = twins(CONFIGS, sharding)
    ours.store.materialize()
    return stock, ours


def test_each_form_gives_torchs_result():
    (stock, ours), (stock_average, average) = allocated(), allocated()
    for form in [
        "p.lerp_(w, 0.1)",
        "p.lerp_(w, torch.tensor(0.7))",
        "p.mul_(0.9).add_(w, alpha=0.1)",
        "p.addcmul_(w, sibling, value=3)",
        "p.addcdiv_(w, w.abs().sqrt() + 1, value=0.5)",
        "p.sub_((p - w).mul_(0.1))",
        "p.copy_(torch.tensor(0.9) * p + (1 - 0.9) * w)",
        "p.data = torch.maximum(p.data, -w.data / 2)",
        "p.data = torch.minimum(p, 1 - w)",
        "torch._foreach_lerp_([p, dense], [w, dense], 0.1)",
        "torch._foreach_add_([p], torch._foreach_mul([w], [0.5]), alpha=2)",
        "torch._foreach_maximum_([p], [w]); torch._foreach_minimum_([p], [sibling])",
        "torch._foreach_copy_([p], [w])",
        "p.copy_(sibling)",
    ]:
        for own, model in ((stock_average, stock), (average, ours)):
            names = {"p": weight_of(own), "w": weight_of(model), "sibling": weight_of(own, "u")}
            with on_devices_only():
                exec(form, names | {"torch": torch, "dense": torch.ones(2)})
        torch.testing.assert_close(average.state_dict(), stock_average.state_dict(), msg=form)
    assert_same_weights(ours, stock, atol=0)


EVERYWHERE = [range(4)] * 2
LAYOUTS = {
    "rows": ("row_wise", 6, EVERYWHERE),
    "one device": ("table_wise", 6, [range(2, 3)]),
    "columns": ("column_wise", 4, [range(3, 4), range(1)]),
    "grid": ("grid_shard", 3, [range(3), range(1, 3)]),
    "copies": ("data_parallel", 6, EVERYWHERE),
    "host": ("row_wise", 6, EVERYWHERE, "host"),
    "sparsecore": ("row_wise", 6, EVERYWHERE, "sparsecore"),
    "sparsecore grid": ("grid_shard", 4, EVERYWHERE, "sparsecore"),
}


def laid_out(name, dtype):
    stock = torchrec.EmbeddingBagCollection(CONFIGS).to(dtype)
    placed = tuple(placement(config, *LAYOUTS[name]) for config in CONFIGS)
    plan = tpurec.Plan(tpurec.Topology("test", 4, 2**30, sparsecores=2), placed)
    with tpurec.use_devices(4):
        ours = tpurec.shard(copy.deepcopy(stock), plan)
    ours.store.materialize()
    return stock, ours


@pytest.mark.parametrize(
    ("target", "operand", "dtype"),
    [
        ("rows", "one device", torch.float32),
        ("columns", "grid", torch.bfloat16),
        ("copies", "host", torch.float16),
        pytest.param("sparsecore", "rows", torch.float32, marks=pytest.mark.slow),
        pytest.param("sparsecore grid", "copies", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_any_two_layouts_meet(target, operand, dtype, emulated_tpu):
    pairs = laid_out(target, dtype), laid_out(operand, dtype)
    for a, b in zip(*pairs, strict=True):
        with on_devices_only():
            weight_of(a).lerp_(weight_of(b, "u"), 0.25)
            weight_of(b, "u").div_(weight_of(a, "u"))
    for stock, ours in pairs:
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
        every_row = bags(f=[[row] for row in range(5)] * 4)  # which each copy serves some of
        torch.testing.assert_close(ours(every_row).values(), stock.float()(every_row).values())


def test_tables_on_other_devices_go_in_blocks(large_tables, monkeypatch):
    stock, ours = allocated()
    with tpurec.use_devices(3):
        stock_average, average = allocated()
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr("tpurec.tensors.stored.StoredRows.read", None)
        for p, w in map(lambda *x: map(weight_of, x), (stock_average, average), (stock, ours)):
            p.copy_(0.9 * p + 0.1 * w)
    assert_same_weights(average, stock_average, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    ],
)
def test_an_averaged_model_follows_training(options, compilations):
    stock, ours = twins([table()])
    fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
    averages = [swa_utils.AveragedModel(model, **options) for model in (stock, ours)]
    averages[1].module.store.materialize()
    for number in range(5):
        if number == 3:
            compilations.clear()
        for model, average in zip((stock, ours), averages, strict=True):
            loss_of(model, BATCH).backward()
            with on_devices_only():
                average.update_parameters(model)
    assert not compilations
    assert_same_weights(*reversed(averages))


@pytest.mark.parametrize(
    "change",
    [
        "w.data.mul_(3)",
        "w.data[1] = 0",
        "w.data.fill_(1)",
        "w.data.copy_(result)",
        "w.data.copy_(result + 1)",
        "w.data.sub_(result)",
        "w.data.copy_(result); w.data.zero_()",
        "model.half()",
        "loss_of(model, BATCH).backward()",
    ],
)
def test_a_result_keeps_its_value_when_its_table_changes(change):
    stock, model = twins([table()])
    fuse(torch.optim.SGD, model, lr=0.5)
    model(BATCH)
    w, expected = weight_of(model), weight_of(stock).detach() * 2 + 1
    result = w.detach() * 2 + 1
    exec(change, globals() | {"w": w, "model": model, "result": result})
    assert not torch.equal(w.float(), weight_of(stock))
    assert_close(result, expected)


def test_a_result_keeps_its_value_between_compiled_steps():
    model = twins([table()])[1]
    fuse(torch.optim.SGD, model, lr=0.1)
    step, w = tpurec.compile(model, loss_fn=loss_of), weight_of(model).detach()
    kept = [(w * 2, w.clone() * 2) for _ in step.run([BATCH] * 3)]
    assert_close(*zip(*kept, strict=True))
    assert not torch.equal(kept[0][1], kept[1][1])


def test_a_result_works_as_any_tensor():
    stock, ours = allocated()
    results = [weight_of(model).detach() * 2 for model in (stock, ours)]
    step = tpurec.compile(torch.nn.Identity().eval(), loss_fn=lambda _, x: x + 1)
    assert_close(step(results[1]), results[0] + 1)
    for result in results:
        result[3] = 7
        result.mul_(2).add_(weight_of(ours).detach())
    assert_close(*results)
    assert_same_weights(ours, stock, atol=0)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def trained(module):
    module(torch.tensor([1, 1])).square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    return module.weight.detach()


@pytest.mark.parametrize(
    "use",
    [
        "x.numpy()[0] = 7; y = x",
        "y = torch.from_dlpack(x); x += 1",
        "y = x[2:4]; x.mul_(3)",
        "y = x.detach(); x.add_(w)",
        "y = x.t_()",
        "y = torch.tensor([x.data_ptr() > 0, x.untyped_storage().nbytes()])",
        "y = reloaded(x)",
        "y = copy.deepcopy(x); x.zero_()",
        "y = torch.tensor(x)",
        "y = torch.cat([x, x])",
        "y = x.mul_(torch.arange(6.0))",
        "y = torch.add(w, w, out=x)",
        "y = x.half(); x.data = torch.ones(2); y = y * x.sum()",
        "layer.weight.data = x; y = trained(layer) + x",
        "layer.weight = torch.nn.Parameter(x); y = trained(layer) + x",
        "y = trained(torch.nn.Embedding.from_pretrained(x, freeze=False))",
        "y = trained(shard(torch.nn.Embedding.from_pretrained(x, freeze=False)))",
        "x.requires_grad_().square().sum().backward(); y = x.grad",
        "x.mul_(scale).sum().backward(); y = scale.grad",
        "with torch.inference_mode(): x.sum()\ny = x.add_(1)",
        "y = compiled(lambda _, ids: x[ids] + 1)(torch.tensor([1]))",
        "y = compiled(lambda _, ids: (x * 2 + 1)[ids] + x.shape[1])(torch.tensor([1]))",
    ],
)
def test_a_result_is_a_plain_tensor_to_any_other_use(use):
    def run(model, **names):
        w, scale = weight_of(model).detach(), torch.tensor(2.0, requires_grad=True)
        names |= {"x": w * 2, "w": w, "scale": scale, "layer": torch.nn.Embedding(45, 6)}
        exec(use, names := globals() | names)
        return names["y"]

    stock, ours = allocated()
    expected = run(stock, shard=lambda x: x, compiled=lambda f: lambda x: f(None, x))
    nothing = torch.nn.Identity().eval()
    result = run(ours, shard=tpurec.shard, compiled=lambda f: tpurec.compile(nothing, loss_fn=f))
    assert_close(result, expected)
    assert_same_weights(ours, stock, atol=0)


def test_a_parameter_made_from_a_result_can_be_sharded_or_compiled():
    stock, ours = allocated()
    models = [torchrec.EmbeddingBagCollection(CONFIGS[1:2]) for _ in range(2)]
    for model, origin in zip(models, (stock, ours), strict=True):
        model.embedding_bags["t"].weight = torch.nn.Parameter(weight_of(origin).detach() * 2)
    tpurec.shard(models[1])
    for model in models:
        loss_of(model, BATCH).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_weights(models[1], models[0])
    layer = torch.nn.Linear(6, 45, bias=False)
    layer.weight = torch.nn.Parameter(weight_of(ours).detach() * 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    tpurec.compile(layer, optimizer, loss_fn=lambda f, x: f(x).sum())(torch.ones(1, 6))
    assert_close(layer.weight.detach(), weight_of(stock).detach() * 2 - 1)
    table_module = tpurec.shard(torch.nn.Embedding.from_pretrained(weight_of(ours).data * 2))
    assert isinstance(table_module.weight, TableParameter)


def test_a_plain_tensor_refuses_a_table_for_its_data():
    with pytest.raises(TypeError, match="clone"):
        torch.ones(45, 6).data = weight_of(allocated()[1]).data


def test_arithmetic_on_the_device(emulated_tpu):
    (stock, ours), results = allocated(), []
    for model in (stock, ours.to("tpu")):
        t, u = weight_of(model).detach(), weight_of(model, "u").detach()
        with on_devices_only():
            t.copy_(0.9 * t + 0.1 * u)
        results.append((t * 2).add_(u).mul_(torch.ones_like(u[0].clone()) * 3))
    assert results[1].device.type == "tpu"
    assert_close(results[1].cpu(), results[0])
    (plain := torch.zeros(1, device="tpu")).data = result = t * 2
    result += 1
    assert_close(plain.cpu(), weight_of(stock).detach() * 2 + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_operator_rounds_as_in_torch(dtype):
    jax.config.update("jax_disable_most_optimizations", False)
    stock = torchrec.EmbeddingBagCollection(CONFIGS).to(dtype)
    ours = sharded_copy(stock)
    ours.store.materialize()
    for model in (stock, ours):
        t, u = weight_of(model).detach(), weight_of(model, "u").detach()
        t.copy_((t + 64) - 64 + u * 0.9)
        u.mul_(1e6)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_gradients_pass_through_arithmetic():
    stock, ours = allocated()
    for model in (stock, ours):
        t, u = weight_of(model), weight_of(model, "u")
        (t.norm() + (2 * t - u).square().sum() + loss_of(model, BATCH)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_weights(ours, stock)


def test_small_tables_keep_their_plan_for_the_first_batch():
    (stock, trained), fresh = allocated(), tpurec.EmbeddingBagCollection(CONFIGS)
    fresh.load_state_dict(trained.state_dict())
    weight_of(fresh).data.mul_(2), weight_of(stock).data.mul_(2)
    assert fresh.store.current_layout is None
    assert_same_weights(fresh, stock, atol=0)


def test_torchs_errors_are_raised():
    ours, half = allocated()[1], sharded_copy(torchrec.EmbeddingBagCollection(CONFIGS).half())
    with pytest.raises(RuntimeError, match="dtype"):
        weight_of(ours).data.lerp_(weight_of(half).data, 0.5)
    with pytest.raises(RuntimeError, match="must match"):
        weight_of(ours).data.add_(weight_of(ours, "before").data)


def average_of(blocks, numbers):
    return blocks[0] + blocks[1] * numbers[0] + blocks[2]


def lowered_passes(engine, sharding):
    """For a large table, with one operand in its own stack, and one that is placed otherwise."""
    configs, operands, arrays = [table(name, 2**22, 32) for name in "tu"], [], []
    for own, names in ((("row_wise", engine), "tu"), ((sharding, "tensorcore"), "t")):
        plan = plan_as(configs, own[0], compute_kernels=[own[1]])
        layout = TableLayout(plan, [one.table for one in plan.tables], make_mesh())
        stack, storage = layout.engines[0].stack, layout.engines[0].storages["weight"]
        operands += [combining.Operand(stack, storage, name, len(arrays)) for name in names]
        arrays.append(storage.describe())
    for program, data in combining.passes(operands[0], 2**22, average_of, operands, [0.5]):
        data = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), data)
        yield lower(program, storage.mesh, arrays[0], arrays[1:], data)


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_no_temporary_is_table_sized(sharding):
    jax.config.update("jax_disable_most_optimizations", False)
    (lowered,) = lowered_passes("tensorcore", sharding)
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2**29 > 100 * memory.temp_size_in_bytes
    assert ("all_gather" in lowered.as_text()) == (sharding != "row_wise")


@pytest.mark.lowered
@pytest.mark.parametrize("engine", ["sparsecore", "tensorcore", "host"])
def test_it_lowers_for_tpu_in_place(engine):
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        lowered = next(lowered_passes(engine, "table_wise"))
    assert len(Program(lowered.as_text()).donated) == 1
