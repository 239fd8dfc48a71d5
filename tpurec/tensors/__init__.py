"""Torch tensors that stand for data held by JAX.

A `TableStore` or a JAX array comes in, and a torch tensor goes out whose operations reach it.
There are two kinds:

- A handle (`handle`) stands for a table's weights (`parameter`), its gradient (`gradient`) or its
  optimizer state. Its `Source` (`sources`, `stored`) reads and writes the values.
  `arithmetic` keeps elementwise operations between tables on their devices.
- A tensor on the "tpu" device is an ordinary one, whose storage holds a JAX array (`memory`,
  `strides`). `staging` and `conversion` bring values to the CPU and back.
"""
