"""Living beside Google's TorchTPU, which has its own "tpu" device and its own TPU runtime."""

import sys

import jax
import torch


def check_chips_are_free() -> None:
    """Only one runtime can hold the chips. JAX would fail obscurely, or settle for the CPU."""
    device_module = getattr(torch, "tpu", None)
    if "torch_tpu" not in sys.modules or device_module is None:
        return
    if device_module.is_initialized() and jax.config.values["jax_platforms"] != "cpu":
        raise RuntimeError(
            "TorchTPU has started its runtime and holds the TPU, so JAX, on which tpurec runs, "
            'cannot. It starts at the first tensor on "tpu", and at torch.manual_seed. Keep the '
            "model and batches on the CPU and seed with torch.default_generator.manual_seed, or "
            "use an environment without torch-tpu."
        )
