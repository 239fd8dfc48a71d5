"""Private parts of torch's optimizers, and of TorchRec's wrappers around them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import optim
from torch.optim import Optimizer

apply_optimizer_in_backward = optim._apply_optimizer_in_backward

IN_BACKWARD_ATTRIBUTES = ("_in_backward_optimizers", "_optimizer_classes", "_optimizer_kwargs")
"""The lists on a parameter in which torch records what `apply_optimizer_in_backward` attached."""


def in_backward_arguments(parameter: Tensor) -> tuple[type, dict[str, Any]]:
    """The class and the options of the optimizer that was last attached to a fused parameter."""
    return vars(parameter)["_optimizer_classes"][-1], vars(parameter)["_optimizer_kwargs"][-1]


def remove_torch_hook(parameter: Tensor) -> None:
    """Keep torch from stepping the in-backward optimizer, and from holding the old weights."""
    for hook in optim.apply_optimizer_in_backward.param_to_optim_hook_handle_map.pop(parameter, ()):
        hook.remove()
    optim.apply_optimizer_in_backward.param_to_acc_grad_map.pop(parameter, None)


def is_marked_stepped(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_opt_called", False)


def mark_stepped(optimizer: Optimizer) -> None:
    """Without the mark, a scheduler warns that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def keep_loaded_state(is_kept: Callable[[Tensor, Tensor], bool]) -> None:
    """From now on, no optimizer casts a value that it loads if `is_kept(parameter, value)`.

    `load_state_dict` casts state to its parameter's dtype, and has no global hook to stop it.
    """
    cast = Optimizer._process_value_according_to_param_policy

    def cast_unless_kept(param: Tensor, value: Tensor, *args: Any) -> Tensor:
        return value if is_kept(param, value) else cast(param, value, *args)

    Optimizer._process_value_according_to_param_policy = staticmethod(cast_unless_kept)  # type: ignore[assignment]


def wrapped(optimizer: object) -> Optimizer | None:
    """The optimizer inside one of TorchRec's wrappers. Any other has none."""
    return getattr(optimizer, "_optimizer", None)


def warmup_parameter(optimizer: Optimizer) -> Tensor:
    """The dummy parameter under which TorchRec's `WarmupOptimizer` keeps its state."""
    return vars(optimizer)["_warmup_param"]
