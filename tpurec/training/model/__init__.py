"""The model of one job.

A model's name and an `Encoding` come in. A config goes out, and from it a sharded model with its
optimizer.
"""
