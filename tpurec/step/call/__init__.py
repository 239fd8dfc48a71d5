"""The host's work for each batch.

A batch and its tower come in, and become a `PreparedBatch`. With the `Trainees` and their settings,
a `Launch` runs the program on it. The model's result goes out.
"""
