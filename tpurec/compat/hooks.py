"""The dicts in which torch keeps hooks."""

from operator import attrgetter

import torch
from torch.nn.modules import module
from torch.optim import optimizer

GLOBAL_FORWARD_HOOKS = (module._global_forward_pre_hooks, module._global_forward_hooks)
GLOBAL_BACKWARD_HOOKS = (module._global_backward_pre_hooks, module._global_backward_hooks)
GLOBAL_STEP_HOOKS = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)

STATE_DICT_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
"""A module's attributes that `step.run` changes, and that no forward pass depends on."""

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor's attributes. Each is None until its first hook is registered."""

gradient_hooks = attrgetter(*TENSOR_HOOKS)


def step_hooks(owner: torch.optim.Optimizer) -> tuple[dict, dict]:
    """Those before a step and those after it. TorchRec's wrappers may have neither dict."""
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    before, after = (vars(owner).get(name, {}) for name in names)
    return before, after


def has_own_step(owner: torch.optim.Optimizer) -> bool:
    """Whether `step` was replaced on the instance, other than by a scheduler."""
    step = vars(owner).get("step")
    return step is not None and not getattr(step, "_wrapped_by_lr_sched", False)
