"""Finds and reads Parquet and delimited text.

Paths, globs and URIs come in. A `Dataset` goes out, which gives any range of rows as cells.
"""
