"""What `compat.jagged` takes for granted."""

import torch
from torchrec import KeyedJaggedTensor

from tpurec.compat.jagged import stride_per_key_per_rank


def test_variable_batch_sizes_are_kept_as_a_tensor():
    ids, lengths = torch.arange(3), torch.ones(3, dtype=torch.int64)
    uneven = KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, stride_per_key_per_rank=[[1], [2]])
    assert stride_per_key_per_rank(uneven).tolist() == [[1], [2]]
    assert stride_per_key_per_rank(KeyedJaggedTensor(["a"], ids, lengths=lengths)) is None
