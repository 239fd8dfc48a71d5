"""The only code that touches private names of torch, TorchRec and JAX.

Their objects come in, and plain values or behaviour go out. Ruff refuses a private name anywhere
else. Each module here has a contract test in tests/tpurec/compat, so after an upgrade those tests
say what has changed.
"""
