"""What XLA runs: lookups, the tower, its gradient, clipping and all updates.

A tower, the tables' layouts and the optimizers' formulas come in, and a jitted function goes out.
Start at `program.Program`.
"""
