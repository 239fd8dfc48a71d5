"""Turns a model into towers, and knows when one holds no longer.

A model and a batch come in. A `Tower` goes out: a graph for the devices, the host's part of the
work (`prelude`, `host`), and `guards` on the Python values that were baked in. Start at `towers`.
"""
