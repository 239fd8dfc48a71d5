"""Takes the dense tower from PyTorch to JAX."""
