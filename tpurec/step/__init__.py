"""The whole training step as one XLA program.

A model, its optimizer and a batch come in, and the model's result goes out. `compiled` takes each
call through this sequence:

1. `arguments` takes the batch apart into tensors.
2. `capture` finds a tower whose guards hold for them, or traces the model for a new one.
3. `call` checks and packs the ids, has the processes agree, and reads the optimizers' settings.
4. `program` finds or traces the XLA program for that tower, those buffers and those optimizers.
5. `call` launches it, and gives the model its new state at once. Later it reads the result, or
   takes the step back if one of the program's checks failed.

`program` imports only `capture`, and `call` imports both.
"""
