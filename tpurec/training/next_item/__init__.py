"""The next-item task of `tpurec train`, and `tpurec recommend`.

Files of events come in, and are sorted into `histories`, whose items have rows in a `catalogue`.
`packing` makes batches of them. Only `model`, `retrieval` and `task` load torch.
"""
