"""Private fields of TorchRec's `KeyedJaggedTensor`."""

import torch
from torchrec import KeyedJaggedTensor


def stride_per_key_per_rank(features: KeyedJaggedTensor) -> torch.Tensor | None:
    """The batch sizes as the constructor takes them. The public method converts them to lists."""
    return features._stride_per_key_per_rank
