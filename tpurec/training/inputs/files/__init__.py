"""Finds and reads Parquet, delimited text and libsvm lines.

Paths, globs and URIs come in. A `Dataset` goes out, which gives any range of rows as cells.
"""
