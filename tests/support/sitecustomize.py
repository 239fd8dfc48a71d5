"""Python runs this as it starts each process of a test's cluster."""

import gc

gc.set_threshold(100_000)  # as in conftest.py
