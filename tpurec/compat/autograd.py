"""What torch's autograd engine knows of the backward pass that is running."""

import contextlib
from collections.abc import Iterator

import torch

backward_pass_id = torch._C._current_graph_task_id
"""Gives a number that differs from pass to pass, and -1 outside any."""

will_run = torch._C._will_engine_execute_node
"""Tells whether this pass reaches a node. `autograd.grad` and `inputs=` leave some out."""

after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Has a function called when this pass ends."""


@contextlib.contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """`set_grad_enabled` for an operator's kernel, which otherwise runs beneath autograd."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch.set_grad_enabled(enabled):
        yield
