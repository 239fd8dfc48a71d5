"""TensorCore kernels for packed rows.

A packed shard and row numbers come in. Rows go out (`reading`), or are written back (`writing`).
"""
