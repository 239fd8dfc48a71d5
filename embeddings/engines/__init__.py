"""The places where a stack of tables can live.

A stack's arrays and its buffers of ids come in. Pooled rows go out, or, given their gradient, the
updated arrays. Engines hold no state. `base.Engine` is what each of them provides.
"""
