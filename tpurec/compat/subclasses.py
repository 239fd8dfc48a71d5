"""What a tensor without memory of its own needs of torch: a table's handle, or a fake tensor."""

from collections.abc import Callable

import torch

aten = torch.ops.aten

make_wrapper = torch.Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass with a shape, strides, a dtype and a device, and nothing else."""

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves every call to `__torch_dispatch__`."""

UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
"""The operator with which `GradScaler` checks and unscales a list of gradients."""

FOREACH: dict[object, Callable[..., torch.Tensor]] = {
    aten._foreach_norm.Scalar: torch.linalg.vector_norm,
    aten._foreach_mul_.Tensor: torch.Tensor.mul_,
    aten._foreach_mul_.Scalar: torch.Tensor.mul_,
    aten._foreach_div_.Scalar: torch.Tensor.div_,
    aten._foreach_clamp_min_.Scalar: torch.Tensor.clamp_min_,
    aten._foreach_clamp_max_.Scalar: torch.Tensor.clamp_max_,
    aten._foreach_zero_.default: torch.Tensor.zero_,
}
"""The operators with which torch clips and zeroes lists of gradients, and what each does to one."""


def new_dynamic_size() -> int:
    """A size that depends on data. The public method would break the graph unless `fullgraph`."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)
