"""The devices and processes that everything else runs on. It knows nothing of tables' rows.

JAX's devices and the environment's switches come in. Out go a mesh, its topology, the choice of
kernels, and messages between hosts.
"""
