"""The training loop.

A model, its rows and the settings come in. Steps, validations, logs and checkpoints go out.
"""
