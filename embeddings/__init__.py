"""Holds, looks up, exchanges and updates sharded tables, in JAX and without torch.

A plan and batches of ids (`batches`) come in. Pooled rows go out, and their gradients come back to
update the tables. Start at `store.TableStore`, which holds one collection.
"""
