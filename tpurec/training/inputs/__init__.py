"""Streams users' files as rows of numbers. Nothing here loads torch or JAX.

Paths and the user's choices of columns come in. `files/` reads their cells, `columns/` makes `Rows`
of those, and shuffled batches go out. For the planner, `samples` gives pooling factors and skew.
"""

import sys

from tpurec.training.inputs.columns import choices as _choices

sys.modules[f"{__name__}.choices"] = _choices  # as the pickled settings of release 0.1 name it
