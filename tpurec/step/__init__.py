"""The whole training step as one XLA program.

A model, its optimizer and a batch come in, and the model's result goes out. `compiled` takes the
call, `towers` finds or captures its graph, `request` packs its ids, `invocation` gathers its
operands, and `program` is what XLA runs.
"""
