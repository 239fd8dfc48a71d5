"""Holds, looks up, exchanges and updates sharded tables, in JAX."""
