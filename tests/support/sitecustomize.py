"""Python runs this as it starts each process of a test's cluster, and conftest.py in its own."""

import gc

gc.set_threshold(100_000)  # at the default, collecting takes a tenth of importing and tracing
