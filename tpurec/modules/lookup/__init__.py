"""A collection's forward and backward, in eager mode and under `torch.compile`.

A `KeyedJaggedTensor` comes in, and a tensor of rows goes out that autograd can follow.
"""
