"""Streams users' files as rows of numbers. Nothing here loads torch or jax."""
