"""What a tensor without memory of its own needs of torch: a table's handle, or a fake tensor."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

make_wrapper = torch.Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass with a shape, strides, a dtype and a device, and nothing else."""

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves every call to `__torch_dispatch__`."""

UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
"""The operator with which `GradScaler` checks and unscales a list of gradients."""


_LIBRARY = torch.library.Library("aten", "IMPL")


def before_assigning_data(hook: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Call `hook(a, b)` in `a.data = b` if either is a subclass, since torch does not tell `b`.

    Unless the hook returns True, torch then checks that the two are of one kind.
    """
    check = aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, values: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return hook(target, values) or check.decompose(target, values)

    _LIBRARY.impl(check, kernel, "PythonTLSSnapshot")


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Compute ordinary tensors, even while a step is traced or in inference mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        yield


def is_under_mode() -> bool:
    """Whether a dispatch mode, such as a tracer's, sees the operators that run now."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_foreach(op: OpOverload) -> bool:
    """Whether it applies another operator to each tensor of a list."""
    return op.name().startswith("aten::_foreach_")


def one_by_one(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run torch's slow path of a `foreach` operator, which dispatches once for each tensor."""
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def new_dynamic_size() -> int:
    """A size that depends on data. The public method would break the graph unless `fullgraph`."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)
