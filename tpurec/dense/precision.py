"""Follows `torch.set_float32_matmul_precision`. Left alone, a TPU multiplies in bfloat16."""

from contextlib import AbstractContextManager
from typing import Any

import jax

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def matmul_precision(setting: str) -> AbstractContextManager[Any]:
    return jax.default_matmul_precision(_PRECISIONS[setting])
