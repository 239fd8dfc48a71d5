"""Streams users' files as rows of numbers. Nothing here loads torch or JAX.

Paths and the user's choices of columns come in. `files/` reads their cells, `columns/` makes `Rows`
of those, and shuffled batches go out. For the planner, `samples` gives pooling factors and skew.
"""
