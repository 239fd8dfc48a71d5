"""tpurec behind the signatures of `torchrec.distributed`, so that its scripts keep their calls.

A model comes in with TorchRec's sharders, constraints and plans. Out go our plan (`planner`), the
sharded model (`model_parallel`) and a compiled step (`pipeline`).
"""
