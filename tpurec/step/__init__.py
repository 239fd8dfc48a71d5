"""The whole training step as one XLA program."""
