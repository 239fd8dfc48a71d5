"""Tables in HBM that SparseCores look up and update, through jax-tpu-embedding.

One stack's ids come in, and `packer` sorts them by SparseCore on the host. Pooled rows go out, from
the calls in `hardware` or, without a TPU, from those in `emulation`.
"""
