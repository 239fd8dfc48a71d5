"""What `compat.optimizers` takes for granted."""

import warnings

import torch
from torch.optim import SGD, Adagrad, Optimizer
from torchrec.optim import KeyedOptimizerWrapper, WarmupOptimizer, WarmupStage

from tpurec.compat import optimizers


def parameter(dtype=torch.float32):
    return torch.nn.Parameter(torch.ones(1, dtype=dtype))


def test_torch_records_an_optimizer_in_backward_and_can_be_kept_from_stepping_it():
    weight = parameter()
    optimizers.apply_optimizer_in_backward(SGD, [weight], {"lr": 0.25})
    assert vars(weight).keys() == set(optimizers.IN_BACKWARD_ATTRIBUTES)
    assert optimizers.in_backward_arguments(weight) == (SGD, {"lr": 0.25})
    weight.sum().backward()
    assert weight.item() == 0.75 and weight.grad is None
    optimizers.remove_torch_hook(weight)
    weight.sum().backward()
    assert weight.item() == 0.75 and weight.grad.item() == 1


def test_a_scheduler_takes_a_marked_optimizer_for_stepped():
    marked, stepped = SGD([parameter()]), SGD([parameter()])
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in (marked, stepped)]
    assert not optimizers.is_marked_stepped(stepped)
    stepped.step()
    optimizers.mark_stepped(marked)
    assert optimizers.is_marked_stepped(stepped)
    with warnings.catch_warnings(action="error"):
        schedulers[0].step()


def test_loaded_state_can_keep_its_dtype(monkeypatch):
    name = "_process_value_according_to_param_policy"
    monkeypatch.setattr(Optimizer, name, vars(Optimizer)[name])  # to be put back
    kept, cast = parameter(torch.float16), parameter(torch.float16)
    optimizers.keep_loaded_state(lambda param, value: param is kept)
    optimizer = Adagrad([kept, cast])
    optimizer.load_state_dict(Adagrad([parameter(), parameter()]).state_dict())
    assert [optimizer.state[p]["sum"].dtype for p in (kept, cast)] == [torch.float32, torch.float16]


def test_torchrec_wrappers_tell_what_is_inside():
    keyed = KeyedOptimizerWrapper({"weight": parameter()}, SGD)
    warmup = WarmupOptimizer(keyed, [WarmupStage(max_iters=5)])
    warmup.step()
    assert optimizers.wrapped(warmup) is keyed and type(optimizers.wrapped(keyed)) is SGD
    assert optimizers.wrapped(optimizers.wrapped(keyed)) is None
    assert warmup.state[optimizers.warmup_parameter(warmup)]["warmup"][0] == 1
