"""`plan`, `shard` and `unshard`.

A model with TorchRec's collections comes in. Out goes its plan, or the same model with ours.
"""
