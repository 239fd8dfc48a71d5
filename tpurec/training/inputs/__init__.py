"""Streams users' files as rows of numbers. Nothing here loads torch or JAX.

Paths and the user's choices of columns come in, and shuffled batches of arrays go out.
"""
