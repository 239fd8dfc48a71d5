"""The model of one job.

A run's config and rows of arrays come in. A sharded model and its batches of tensors go out.
"""
