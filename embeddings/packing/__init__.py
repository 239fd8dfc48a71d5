"""Turns a batch's ids, on the host, into buffers of fixed size.

Jagged ids come in. Out go one flat list for each stack (`flattening`), and the sizes to which the
engines pad it, which only grow (`capacities`).
"""
