"""What a tensor without memory of its own needs of torch: a table's handle, or a fake tensor."""

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

make_wrapper = torch.Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass with a shape, strides, a dtype and a device, and nothing else."""

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves every call to `__torch_dispatch__`."""

UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
"""The operator with which `GradScaler` checks and unscales a list of gradients."""


def is_foreach(op: OpOverload) -> bool:
    """Whether it applies another operator to each tensor of a list."""
    return op.name().startswith("aten::_foreach_")


def one_by_one(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run torch's slow path of a `foreach` operator, which dispatches once for each tensor."""
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def new_dynamic_size() -> int:
    """A size that depends on data. The public method would break the graph unless `fullgraph`."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)
