"""TensorCore kernels for packed rows."""
