"""TorchRec's managed collision, in front of sharded tables.

Raw ids of any size come in, and rows of a table go out. A row that passes to another id is reset.
Start at `remap.Remapping`. Large mappings evict through `index.MappingIndex`.
"""
