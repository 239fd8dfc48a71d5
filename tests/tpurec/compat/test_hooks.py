"""What `compat.hooks` takes for granted."""

import torch
from torch.nn.modules import module
from torch.optim import SGD
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tpurec.compat import hooks


def test_global_hooks_are_in_the_named_dicts():
    registers = [
        *(module.register_module_forward_pre_hook, module.register_module_forward_hook),
        *(module.register_module_full_backward_pre_hook, module.register_module_full_backward_hook),
        *(register_optimizer_step_pre_hook, register_optimizer_step_post_hook),
    ]
    dicts = (*hooks.GLOBAL_FORWARD_HOOKS, *hooks.GLOBAL_BACKWARD_HOOKS, *hooks.GLOBAL_STEP_HOOKS)
    for register, own in zip(registers, dicts, strict=True):
        with register(print):
            assert print in own.values()


def test_a_tensor_and_an_optimizer_tell_their_hooks():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = SGD([weight])
    assert hooks.gradient_hooks(weight) == (None, None)
    weight.register_hook(min)
    weight.register_post_accumulate_grad_hook(max)
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    for dicts in (hooks.gradient_hooks(weight), hooks.step_hooks(optimizer)):
        assert [list(own.values()) for own in dicts] == [[min], [max]]


def test_a_scheduler_s_step_is_told_from_the_user_s():
    optimizer = SGD([torch.nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "step" in vars(optimizer) and not hooks.has_own_step(optimizer)
    optimizer.step = print
    assert hooks.has_own_step(optimizer)
