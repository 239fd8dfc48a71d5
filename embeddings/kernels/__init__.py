"""One device's part of a lookup and of an update, by platform.

A shard and the ids that it owns come in (`operands`). Pooled rows or the updated shard go out.
`xla` is the reference, and `cpu` and `pallas` compute the same.
"""
