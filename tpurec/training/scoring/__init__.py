"""Runs a model over rows without training it.

A model and a `Dataset` come in. Logits go out, or AUC, log loss and calibration.
"""
