"""Reads torch and TorchRec optimizers, and applies them to tables."""
