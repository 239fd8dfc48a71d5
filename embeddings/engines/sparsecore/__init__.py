"""Tables in HBM that SparseCores look up and update, through jax-tpu-embedding."""
