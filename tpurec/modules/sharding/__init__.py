"""`shard` and `unshard`, and the listing of tables for `plan`.

A model with TorchRec's collections comes in. Out goes its plan, or the same model with ours.
"""
