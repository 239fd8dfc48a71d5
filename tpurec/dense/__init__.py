"""Takes the dense tower from PyTorch to JAX.

A function of tensors comes in, and `capture` traces it as a graph of Core ATen operators. A `Graph`
goes out: a JAX function that runs each operator by its entry in `lowerings`.
"""
