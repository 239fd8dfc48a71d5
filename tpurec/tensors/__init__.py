"""Torch tensors that stand for data held elsewhere."""
