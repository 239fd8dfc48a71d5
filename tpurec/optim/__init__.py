"""Applies torch's and TorchRec's optimizers to sharded tables.

An optimizer and the gradients of a backward pass come in. Out go updates of a `TableStore`, by one
of our formulas (`rules`), and handles to the state in `optimizer.state` (`binding`). A table is
either fused, and updated when backward ends (`fused`), or updated by `optimizer.step()`
(`ordinary`). `wrappers` and `trainers` read other libraries' optimizer wrappers for a compiled
step, `fused_state` puts fused optimizers into trainers' checkpoints, and `ddp` deals with their
`DistributedDataParallel`.
"""
