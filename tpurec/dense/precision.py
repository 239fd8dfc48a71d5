"""Follows `torch.set_float32_matmul_precision`. Left alone, a TPU multiplies in bfloat16."""

import contextlib
from collections.abc import Iterator

import jax
import torch

from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.targets import target_of

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def matmul_precision(setting: str) -> contextlib.AbstractContextManager[object]:
    return jax.default_matmul_precision(_PRECISIONS[setting])


@contextlib.contextmanager
def commands_precision(setting: str | None) -> Iterator[None]:
    """Torch's setting under --precision, whose default is "medium" on a TPU."""
    before = torch.get_float32_matmul_precision()
    usual = "medium" if target_of(make_mesh()).tpu_kind else before
    torch.set_float32_matmul_precision(setting or usual)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
