"""The training loop.

A task and the settings come in. Steps, validations, logs and checkpoints go out.
"""
