import copy

import pytest
import torch
from twins import assert_close, assert_same_weights, dlrm, dlrm_batch, plan_as, tables_of

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


@pytest.mark.parametrize("engine", ["sparsecore", "tensorcore"])
def test_the_tables_learn_one_step_late_and_lose_no_update(engine):
    if engine == "sparsecore":
        pytest.importorskip("jax_tpu_embedding")
    stock, batches = dlrm(), [dlrm_batch() for _ in range(5)]
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise", compute_kernels=[engine]))
    optimizer = torch.optim.SGD(ours.parameters(), lr=1.0)
    results = tpurec.compile(ours, optimizer).run(batches, stale_rows=True)

    tables, late = set(tables_of(stock).parameters()), {}
    for number, (loss, _) in zip(range(4), results, strict=False):
        expected, _ = stock(batches[number])
        assert_close(loss, expected.detach())
        rate, parameters = optimizer.param_groups[0]["lr"], list(stock.parameters())
        steps = dict(zip(parameters, torch.autograd.grad(rate * expected, parameters), strict=True))
        for parameter, change in steps.items():
            parameter.data -= late.get(parameter, 0) if parameter in tables else change
        late = steps
        optimizer.param_groups[0]["lr"] /= 2  # a late update keeps its own step's rate
    results.close()
    for parameter in tables:
        parameter.data -= late[parameter]
    assert_same_weights(ours, stock)


def test_stale_rows_refuse_accumulation():
    with pytest.raises(ValueError, match="does not go with accumulate"):
        tpurec.compile(dlrm(), accumulate=2).run([], stale_rows=True)
