"""Scores requests with a trained model, in Python or behind the Open Inference Protocol.

A run or its export, and raw columns, come in. Probabilities, or the next items, go out.
"""
