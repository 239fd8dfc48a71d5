"""Gives each column its role, and turns its cells into numbers.

A `Dataset` and the user's choices come in. An `Encoding` goes out, which makes `Rows` of cells.
"""
